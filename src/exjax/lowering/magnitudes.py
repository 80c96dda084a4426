"""An estimate of how large a graph's values grow on ordinary inputs, such as token ids.

It is no bound, since an input may hold anything. It tells a hash, which leaves 32 bits by design, from a position.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from exjax.lowering.widths import REARRANGES
from exjax_ir.graph import CHECKPOINT, SCAN, Graph, Node, Value
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_kernels.dtypes import is_inexact

# The largest whose square fits in 32 bits, which is about the size of a vocabulary.
_ORDINARY_INTEGER = math.isqrt(2**31)
_ORDINARY_SIZE = 1024
_ORDINARY_FLOAT = 16


class Magnitude(NamedTuple):
    """The largest absolute value, and the node that last made it grow. An integer argument `may_be_mask` until then."""

    size: float
    cause: Node | None = None
    may_be_mask: bool = False


def estimate_magnitudes(
    graph: Graph, constants: Mapping[Value, np.ndarray], arguments: Collection[Value]
) -> list[Magnitude]:
    """One for each output."""

    def of_input(value: Value) -> Magnitude:
        if value in constants:
            return Magnitude(_largest(constants[value]))
        is_integer = isinstance(value.type, TensorType) and value.type.dtype.kind in "iu"
        return Magnitude(_ordinary(value.type), may_be_mask=is_integer and value in arguments)

    with np.errstate(all="ignore"):
        return _of_outputs(graph, [*map(of_input, graph.inputs)])


def _of_outputs(graph: Graph, inputs: list[Magnitude]) -> list[Magnitude]:
    known = dict(zip(graph.inputs, inputs))

    def magnitude(argument: Any) -> Magnitude:
        if isinstance(argument, tuple):
            return max(map(magnitude, argument), key=lambda item: item.size, default=Magnitude(0))
        if isinstance(argument, Value):
            return known[argument]
        return Magnitude(_largest(argument) if isinstance(argument, int | float) else 0)

    for node in graph.nodes:
        if node.op in (CHECKPOINT, SCAN):  # one turn stands for a scan
            inputs = [*map(magnitude, (*node.args["operands"], *node.args.get("numbers", ())))]
            known.update(zip(node.outputs, _of_outputs(node.args["graph"], inputs)))
            continue
        operands = [magnitude(argument) for argument in node.args.values()]
        largest = magnitude(tuple(node.tensors))
        if _may_apply_mask(node, operands):
            known[node.output] = largest
            continue
        for value in node.outputs:
            size = _size_of(value, node, [np.float64(operand.size) for operand in operands], largest.size)
            known[value] = Magnitude(size, node) if size > largest.size else largest._replace(size=size)
    return [magnitude(output) for output in graph.outputs]


def _may_apply_mask(node: Node, operands: list[Magnitude]) -> bool:
    """Whether it multiplies an argument by another, or by what has grown, as `positions * mask` does."""
    if not node.has(Trait.MULTIPLIES) or is_inexact(node.output.tensor.dtype):
        return False
    return any(a.may_be_mask and (b.may_be_mask or b.cause) for a, b in (operands[:2], operands[1::-1]))


def _size_of(result: Value, node: Node, arguments: list[np.float64], largest_tensor: float) -> Any:
    if not isinstance(result.type, TensorType) or result.type.dtype == np.bool_:
        return _ordinary(result.type)
    is_float = is_inexact(result.type.dtype)
    if node.has(Trait.FINDS_POSITIONS) and result is node.outputs[-1]:
        return _ORDINARY_SIZE
    if node.has(Trait.MULTIPLIES):
        return arguments[0] * arguments[1]
    if node.has(Trait.POWER) and not is_float:
        return arguments[0] ** arguments[1]
    if node.has(Trait.SHIFTS_LEFT):
        return arguments[0] * 2 ** arguments[1]
    if node.has(Trait.SHIFTS_RIGHT, Trait.DIVIDES):
        if isinstance(node.args["other"], Value):  # only its largest element is known, and the smallest would count
            return min(arguments[0], _ordinary(result.type))
        return arguments[0] / (2 ** arguments[1] if node.has(Trait.SHIFTS_RIGHT) else arguments[1])
    if node.has(Trait.REMAINDER):
        return min(arguments[0], max(arguments[1] - 1, 1))
    if node.has(Trait.MASKS_BITS):
        return min(arguments[:2])
    if node.has(Trait.MULTIPLIES_ALONG) and not is_float:
        return arguments[0] ** _elements_along_dim(node)
    if node.has(Trait.COUNTS, Trait.FILLS):
        return max(_numbers(node), default=1)
    if node.has(Trait.POINTWISE, Trait.ELEMENTWISE, Trait.COPY):
        return max([largest_tensor, *_numbers(node)])
    return _ORDINARY_FLOAT if is_float and not node.has(*REARRANGES) else largest_tensor


def _numbers(node: Node) -> list[float]:
    return [_largest(argument) for argument in node.args.values() if isinstance(argument, int | float)]


def _elements_along_dim(node: Node) -> int:
    """Two stand for a size that is dynamic."""
    shape, dim = node.args["self"].tensor.shape, node.args.get("dim")
    return math.prod(size if isinstance(size, int) else 2 for size in (shape if dim is None else shape[dim:][:1]))


def _largest(values: Any) -> float:
    """Infinity and NaN fit any float."""
    sizes = np.abs(np.asarray(values, np.complex128 if np.iscomplexobj(values) else np.float64))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _ordinary(type: Type) -> float:
    if not isinstance(type, TensorType):
        return _ORDINARY_SIZE
    if type.dtype.kind in "iu":
        return min(_ORDINARY_INTEGER, np.iinfo(type.dtype).max)
    return 1 if type.dtype == np.bool_ else _ORDINARY_FLOAT
