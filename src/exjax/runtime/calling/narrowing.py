"""With x64 off, a pure function computes in 64 bits, but takes and gives 32. Nothing may be lost at either end."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax._support.weights import owned
from exjax.lowering.magnitudes import Magnitude, estimate_magnitudes
from exjax.lowering.widths import REARRANGES, is_wide, narrowed_if_exact
from exjax.lowering.x64 import with_x64
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import CHECKPOINT, Graph, Node, Value
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, is_inexact

_REMEDY = "turn on jax_enable_x64, or use exjax.compile"


def held_weight(program: Program, name: str, dtype: np.dtype | None = None) -> np.ndarray:
    """A copy of the weight. With x64 off it is narrowed, unless that would lose digits, now or when it is written."""
    weight = owned(program.weights[name], dtype)
    is_written_float = is_inexact(weight.dtype) and name in program.written_buffers
    return weight if is_written_float else narrowed_if_exact(weight)


def wide_weights(program: Program) -> set[str]:
    """The weights that keep their 64 bits with x64 off."""
    with jax.enable_x64(False):
        names = [name for name, weight in program.weights.items() if canonical(weight.dtype) != weight.dtype]
        return {name for name in names if held_weight(program, name).dtype == program.weights[name].dtype}


class Narrowing:
    """`exact` has the weights that must come in 64 bits, and `constants` those that no call replaces."""

    def __init__(self, program: Program, exact: Collection[str], constants: Mapping[str, np.ndarray]) -> None:
        self._program, self._exact, self._constants = program, exact, constants

    def inputs(self, arrays: Sequence[Any], names: Iterable[str]) -> list[Any]:
        """Refuses what JAX may have narrowed on the way here. For integer arguments that cannot be told."""
        specs, graph = self._program.graph_signature.input_specs, self._program.graph
        for spec, value, array, name in zip(specs, graph.inputs, arrays, names):
            if not is_wide(value.type) or not isinstance(array, jax.Array) or array.dtype == value.tensor.dtype:
                continue
            is_float = is_inexact(array.dtype)
            needs_digits = is_float if spec.kind is InputKind.USER_INPUT else spec.name in self._exact
            if needs_digits and (node := _reader_of_digits(graph, {value})):
                dtype = value.tensor.dtype
                other_remedy = ". To compute in float32, pass dtype='float32'" if is_float else ""
                raise UnsupportedError(
                    f"{node!r} computes on {name} in {dtype}, but it comes as {array.dtype}: with x64 off, JAX narrows "
                    f"what passes through jit, grad or jnp.asarray; {_REMEDY}{other_remedy}"
                )
        return [_narrowed_integers(array) for array in arrays]

    def outputs(self, arrays: Sequence[Any], inputs: Sequence[Any], ctx: Context) -> list[Any]:
        """The outputs in 32 bits. What is written keeps the width that it came in, so that `scan` can carry it."""
        signature, results = self._program.graph_signature, list(arrays)
        given = {
            (spec.kind is InputKind.USER_INPUT, spec.name): array for spec, array in zip(signature.input_specs, inputs)
        }
        for index, (spec, value) in enumerate(zip(signature.output_specs, self._program.graph.outputs)):
            if not isinstance(value, Value) or not is_wide(value.type):
                continue
            old = given.get((spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target or ""))
            dtype = canonical(value.tensor.dtype) if old is None else old.dtype
            results[index] = self._converted(index, arrays[index], dtype, ctx)
        return results

    def _converted(self, index: int, array: Any, dtype: np.dtype, ctx: Context) -> Any:
        if array.dtype == dtype and isinstance(array, jax.Array):
            return array
        result, fits = with_x64(partial(_convert, array, dtype))
        if isinstance(fits, jax.core.Tracer):
            size, cause, _ = self._magnitudes[index]
            if size > _largest(dtype):
                subject = repr(cause) if cause else "a constant"
                raise UnsupportedError(f"{subject} makes a result grow so that it does not fit in {dtype}; {_REMEDY}")
            ctx.check(fits, f"a result does not fit in {dtype}; {_REMEDY}")
        elif not fits:
            value: Any = self._program.graph.outputs[index]
            subject = f"the result of {value.node!r}" if value.node else f"`{value.name}`, which the model returns,"
            raise UnsupportedError(f"{subject} does not fit in {dtype}; {_REMEDY}")
        return result

    @cached_property
    def _magnitudes(self) -> list[Magnitude]:
        weights = self._program.weight_inputs
        constants = {weights[name]: array for name, array in self._constants.items() if name in weights}
        return estimate_magnitudes(self._program.graph, constants, set(self._program.user_inputs.values()))


def _narrowed_integers(array: Any) -> Any:
    return narrowed_if_exact(array) if isinstance(array, np.ndarray) and array.dtype.kind in "iu" else array


def _convert(array: Any, dtype: np.dtype) -> tuple[jax.Array, Any]:
    """The array as `dtype`, and whether it fits. A float may be rounded, but must not turn infinite."""
    array = jnp.asarray(array)
    result = array.astype(dtype)
    if dtype.itemsize >= array.dtype.itemsize:
        return result, True
    return result, (jnp.isfinite(result) == jnp.isfinite(array) if is_inexact(dtype) else result == array).all()


def _largest(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).max if is_inexact(dtype) else np.iinfo(dtype).max)


def _reader_of_digits(graph: Graph, holders: set[Value]) -> Node | None:
    """The first node that does more with the `holders` than move them or round them. Their copies are added."""
    for node in graph.nodes:
        if holders.isdisjoint(node.inputs) or node.has(Trait.SIZE, Trait.FILLS):
            continue
        if node.op == CHECKPOINT:
            inner = node.args["graph"]
            holders.update(value for value, outer in zip(inner.inputs, node.args["operands"]) if outer in holders)
            if reader := _reader_of_digits(inner, holders):
                return reader
            holders.update(outer for value, outer in zip(inner.outputs, node.outputs) if value in holders)
        elif node.has(*REARRANGES, Trait.COPY, Trait.VIEW) and _gives_floats(node) and not node.has(Trait.READS_BITS):
            holders.update(value for value in node.outputs if is_wide(value.type))
        else:
            return node
    return None


def _gives_floats(node: Node) -> bool:
    return all(isinstance(type, TensorType) and is_inexact(type.dtype) for type in node.types)
