"""Pointwise ops that a kernel applies to its sums, before it stores them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.quantization import Quantization
from exjax_ir.types import TensorType
from exjax_kernels.native.gemm import byte_steps
from exjax_kernels.native.language.functions import clamp, erf, exp, fma, sigmoid, tanh, times_sigmoid, where
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.values import Floats, Index, Mask, Pointer, Vector


def _gelu(self: Vector, approximate: str = "none") -> Vector:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        scale = 2 * math.sqrt(2 / math.pi)
        return times_sigmoid(self, self * fma(self * self, 0.044715 * scale, scale))
    return self * fma(erf(self * math.sqrt(0.5)), 0.5, 0.5)


def _add(self: Vector, other: Floats, alpha: float = 1) -> Vector:
    return self + (other if alpha == 1 else Vector.of(other) * alpha)


def _sub(self: Vector, other: Floats, alpha: float = 1) -> Vector:
    return self - (other if alpha == 1 else Vector.of(other) * alpha)


def _rsub(self: Vector, other: Floats, alpha: float = 1) -> Vector:
    return _sub(Vector.of(other), self, alpha)


_BINARY: dict[str, Callable[..., Vector]] = {
    "add": _add,
    "sub": _sub,
    "rsub": _rsub,
    "mul": lambda self, other: self * other,
    "div": lambda self, other: self / other,
}

_CAST = "aten._to_copy.default"
_FLOAT32 = np.dtype(np.float32)
HALVES = np.dtype(jnp.bfloat16), np.dtype(np.float16)

# Each takes its op's arguments by schema name: `self` as a vector, and the rest as vectors or constants.
FORMULAS: dict[str, Callable[..., Vector]] = {
    **{f"aten.{name}.{overload}": formula for name, formula in _BINARY.items() for overload in ("Tensor", "Scalar")},
    "aten.neg.default": lambda self: -self,
    "aten.relu.default": lambda self: clamp(self, 0.0),
    "aten.relu6.default": lambda self: clamp(self, 0.0, 6.0),
    "aten.hardtanh.default": lambda self, min_val=-1.0, max_val=1.0: clamp(self, min_val, max_val),
    "aten.clamp.default": lambda self, min=None, max=None: clamp(self, min, max),
    "aten.clamp_min.default": lambda self, min: clamp(self, low=min),
    "aten.clamp_max.default": lambda self, max: clamp(self, high=max),
    "aten.leaky_relu.default": lambda self, negative_slope=0.01: where(self > 0.0, self, self * negative_slope),
    "aten.gelu.default": _gelu,
    "aten.silu.default": lambda self: times_sigmoid(self, self),
    "aten.sigmoid.default": lambda self: sigmoid(self),
    "aten.tanh.default": lambda self: tanh(self),
    "aten.erf.default": lambda self: erf(self),
    "aten.exp.default": lambda self: exp(self),
    "aten.hardswish.default": lambda self: self * clamp(self + 3.0, 0.0, 6.0) * (1 / 6),
    "aten.hardsigmoid.default": lambda self: clamp(self + 3.0, 0.0, 6.0) * (1 / 6),
    "aten.square.default": lambda self: self * self,
    "aten.pow.Tensor_Scalar": lambda self, exponent: self * self if exponent == 2 else self * self * self,
    _CAST: lambda self, dtype=_FLOAT32, **_: self.rounded_to(dtype),
}
_LONG_FORMULAS = {f"aten.{name}.default" for name in ("gelu", "silu", "sigmoid", "tanh", "erf", "exp")}


def supports(node: Node) -> bool:
    """Whether the node has a formula, with float32 tensors and constants for arguments. A cast may round to halves."""
    if node.op == _CAST:
        dtypes = {value.tensor.dtype for value in (*node.tensors, node.output)}
        return node.args["dtype"] == node.output.tensor.dtype and any(dtypes == {_FLOAT32, half} for half in HALVES)
    return (
        node.op in FORMULAS
        and all(_is_float32(value) for value in node.outputs)
        and all(_supports_argument(name, argument) for name, argument in node.args.items())
    )


def _supports_argument(name: str, argument: Any) -> bool:
    if isinstance(argument, Value):
        return name in ("self", "other") and _is_float32(argument)
    if name in ("exponent", "approximate"):
        return argument in (2, 3, "none", "tanh")
    return argument is None or (isinstance(argument, int | float) and not math.isnan(argument))


def _is_float32(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype == np.float32


@dataclass(frozen=True)
class Step:
    """`values` has the arguments that are inputs or earlier steps, by number. `constants` has the others."""

    op: str
    values: tuple[tuple[str, int], ...]
    constants: tuple[tuple[str, Any], ...] = ()

    def __eq__(self, other: object) -> bool:
        """By their text, so that `x / -0.0` and `x / 0.0` are different kernels."""
        return repr(self) == repr(other)


@dataclass(frozen=True)
class Epilogue:
    """A function of a kernel's sums, and then of extra operands. The default is the identity.

    Values are numbered: the inputs, then the steps. Bytes are `Ints`.
    """

    inputs: int = 1
    steps: tuple[Step, ...] = ()
    output: int = 0
    dtype: np.dtype = _FLOAT32

    @staticmethod
    def of(graph: Graph) -> Epilogue:
        values = [*graph.inputs, *(node.output for node in graph.nodes)]
        numbers, steps = {value: number for number, value in enumerate(values)}, []
        for node in graph.nodes:
            if not supports(node) and not byte_steps.supports(node):
                raise ValueError(f"{node!r} cannot be part of an epilogue")
            arguments = sorted(node.args.items())
            used = tuple((name, numbers[value]) for name, value in arguments if isinstance(value, Value))
            constants = tuple((name, _as_float(value)) for name, value in arguments if not isinstance(value, Value))
            steps.append(Step(node.op, used, constants))
        (output,) = values_in(graph.outputs)
        return Epilogue(len(graph.inputs), tuple(steps), numbers[output], output.tensor.dtype)

    def after_requantizing(self, quantization: Quantization) -> Epilogue:
        """This epilogue, of a layer that first rounds its own result to bytes."""
        first = Step(byte_steps.REQUANTIZE, (("input", 0),), (("quantization", quantization),))
        # The new step takes the place of the first input, and the other steps move up by one.
        numbers = [self.inputs, *range(1, self.inputs), *range(self.inputs + 1, self.inputs + 1 + len(self.steps))]
        steps = [replace(step, values=tuple((name, numbers[old]) for name, old in step.values)) for step in self.steps]
        return Epilogue(self.inputs, (first, *steps), numbers[self.output], self.dtype if steps else quantization.dtype)

    @property
    def last_step(self) -> Step | None:
        """The one that gives the output, if no other follows it."""
        return self.steps[-1] if self.steps and self.output == self.inputs + len(self.steps) - 1 else None

    @property
    def is_light(self) -> bool:
        """Whether each step is only a few instructions."""
        return not any(step.op in _LONG_FORMULAS for step in self.steps)

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != self.inputs:
            raise TypeError(f"This epilogue takes {self.inputs} inputs, not {len(inputs)}")
        values = list(inputs)
        for step in self.steps:
            arguments = dict(step.constants) | {name: values[number] for name, number in step.values}
            if step.op in byte_steps.ON_BYTES:
                values.append(byte_steps.ON_BYTES[step.op](**arguments))
            else:
                values.append(FORMULAS[step.op](**arguments | {"self": Vector.of(arguments["self"])}))
        return values[self.output]


IDENTITY = Epilogue()


def _as_float(constant: Any) -> Any:
    return float(constant) if isinstance(constant, int | float) else constant


def can_read(operand: Sequence[Any], result: Sequence[Any]) -> bool:
    """Whether an extra operand of this shape can be broadcast to the result. Both are in the arrays' axis order.

    Leaving aside the last axis, those along which it varies must be next to each other. That covers a residual, one
    value per channel, one per batch item and channel, a table of positions, and a single value.
    """
    if len(operand) > len(result):
        return False
    pairs = list(zip(_aligned(operand, result), result))
    varies = "".join(" " if size == 1 else "x" for size, whole in pairs[:-1] if whole != 1)
    return all(size in (1, whole) for size, whole in pairs) and " " not in varies.strip()


def read_extra(array: Pointer, shape: Shape, result: Shape, row: Index, column: Index, mask: Mask | None) -> Any:
    """An extra operand's values for a vector of the result. `row` counts along all the result's axes but the last."""
    if not can_read(shape, result):
        raise ValueError(f"An epilogue cannot broadcast {shape} to {result}")
    *leading, columns = _aligned(shape, result)
    rows = math.prod(leading)
    if rows == 1:
        row = 0
    elif rows != math.prod(result[:-1]):
        last = max(axis for axis, size in enumerate(leading) if size != 1)
        row = row // math.prod(result[last + 1 : -1]) % rows
    if columns == 1:
        return array.splat_ints(row) if array.dtype in byte_steps.BYTES else array.splat(row)
    return read_input(array, row * columns + column, mask)


def read_input(array: Pointer, offset: Index, mask: Mask | None) -> Any:
    return array.load_ints(offset, mask) if array.dtype in byte_steps.BYTES else array.load(offset, mask)


def _aligned(operand: Sequence[Any], result: Sequence[Any]) -> tuple[Any, ...]:
    return (1,) * (len(result) - len(operand)) + tuple(operand)
