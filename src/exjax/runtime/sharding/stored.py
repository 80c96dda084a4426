"""The arrays behind a weight that the graph computes: by a cast, a transposition or a stack, or from integers."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait
from exjax_kernels.xla.shape.views import permutation

# Inputs of the graph, each with one of its dims.
Dims = list[tuple[Value, int]]
_TABLES = "scales", "zero_points", "offsets"
# How `quantize` and the reader of GGUF name the integers of a weight, or of one of its parts.
_INTEGERS = re.compile(r"((.+?)(_\d+)?)_int(_\d+)?")


def from_weights(program: Program) -> set[Value]:
    """The weights, and the tensors that are computed from them alone."""
    found = set(program.weight_inputs.values())
    for node in program.graph.nodes:
        if node.tensors and found.issuperset(node.tensors):
            found.update(node.outputs)
    return found


def stored_dims(weight: Value, dim: int, count: int, in_whole_blocks: bool = True) -> Dims:
    """What to split, so that this dim of the weight falls into `count` parts. Nothing, if it cannot.

    A part that ends within a block of a quantized weight would have XLA gather the integers.
    """
    size, node = weight.tensor.shape[dim], weight.node
    if not isinstance(size, int) or size % count or size < 2:
        return []
    if node is None:
        return [(weight, dim)]
    if node.op == DEQUANTIZE:
        return _quantized_dims(node, dim, count, in_whole_blocks)
    sources = _sources(node, weight, dim)
    return [found for source, at in sources for found in stored_dims(source, at, count, in_whole_blocks)]


def _sources(node: Node, weight: Value, dim: int) -> Dims:
    rank = weight.tensor.rank
    if node.has(Trait.PERMUTE):
        return [(node.args["self"], permutation(node)[dim])]
    if node.has(Trait.RESHAPE):
        return _reshaped(node.args["self"], weight.tensor.shape, dim)
    if node.has(Trait.STACKS):
        new = node.args["dim"] % rank
        return [] if dim == new else [(part, dim - (dim > new)) for part in node.tensors]
    if node.has(Trait.PRODUCT):
        return []
    broadcasts = node.has(Trait.POINTWISE, Trait.ELEMENTWISE, Trait.EXPAND)
    sources = [value for value in node.tensors if broadcasts or value.tensor.rank == rank]
    return [(value, at) for value in sources if (at := dim + value.tensor.rank - rank) >= 0]


def _reshaped(source: Value, shape: Sequence[Any], dim: int) -> Dims:
    """The dim of `source` that starts where this one of its other shape does."""
    if not source.tensor.is_static or not all(isinstance(size, int) for size in shape):
        return []
    sizes: Any = source.tensor.shape
    before = math.prod(shape[:dim])
    return [(source, at) for at, size in enumerate(sizes) if size > 1 and math.prod(sizes[:at]) == before]


def _quantized_dims(node: Node, dim: int, count: int, in_whole_blocks: bool) -> Dims:
    counts = node.args["quantization"].counts(node.output.tensor.shape)
    if in_whole_blocks and counts[dim] % count and count % counts[dim]:
        return []
    found = stored_dims(node.args["input"], dim, count)
    for table in filter(None, map(node.args.get, _TABLES)) if found and counts[dim] > 1 else ():
        for source, at in _reshaped(table, counts, dim) if counts[dim] % count == 0 else ():
            found += stored_dims(source, at, count, in_whole_blocks=False)
    return found


def quantized_weights(program: Program) -> Iterator[tuple[list[str], Value]]:
    """Each weight that is stored as integers: the names that it had as floats, and the value that stands for it."""
    users = program.graph.users()
    names = {value: name for name, value in program.weight_inputs.items()}
    for node in program.graph.nodes:
        found = node.op == DEQUANTIZE and _INTEGERS.fullmatch(names.get(node.args["input"], ""))
        if not found or any(user and user.op == DEQUANTIZE for user in users[node.output]):
            continue
        weight = node.output
        for trait in Trait.RESHAPE, Trait.PERMUTE:  # integers lie as a matrix, with a row for each output
            if len(users[weight]) == 1 and (user := users[weight][0]) and user.has(trait):
                weight = user.output
        # A tied weight keeps only its first name. The others are those of the modules that read it.
        tied = [f"{user.source.module}.weight" for user in users[weight] if user and found[1].endswith(".weight")]
        yield [found[1], found[2], *tied], weight
