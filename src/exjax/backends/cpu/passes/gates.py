"""Make two layers of one whose result is cut in half, such as a joined gate and up projection, to fuse as a pair."""

from collections.abc import Sequence
from typing import Any

from exjax.backends.cpu.fusion.groups import EXPERTS, LINEAR, NARROW_EXPERTS, NARROW_LINEAR
from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.xla.quantized.narrow import ARRAYS

rules = Rules()


def split_gated_layers(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


def _halves_columns(node: Node) -> bool:
    type = node.args["self"].tensor
    return len(node.types) == 2 and node.types[0] == node.types[1] and node.args["dim"] in (-1, type.rank - 1)


_LAYER = op(*LINEAR.kinds, *NARROW_LINEAR.kinds, *EXPERTS.kinds, *NARROW_EXPERTS.kinds).used_once().named("layer")
_ROUNDED = op(Trait.CAST, self=_LAYER).used_once().if_any()
_HALVES = op("aten.chunk.default", "aten.split.Tensor", "aten.split_with_sizes.default", self=_ROUNDED)


@rules.on(_HALVES.where(_halves_columns))
def _split(b: Rewriter, node: Node, layer: Node) -> Sequence[Value] | None:
    arrays = {name: layer.args[name] for name in (*ARRAYS, "bias") if layer.args.get(name)}
    weight, type = layer.args["weight"].tensor, node.outputs[0].tensor
    has_matrix = weight.rank == 2 + EXPERTS.matches(layer) and weight.is_static and 0 not in weight.shape
    has_bias_by_column = "bias" not in arrays or arrays["bias"].tensor.shape == weight.shape[:1]
    if not has_matrix or not has_bias_by_column or not b.is_constant(*arrays.values()):
        return None
    b.source = layer.source
    halves = {name: _halves(b, layer, array, type.shape[-1]) for name, array in arrays.items()}
    sums = layer.output.tensor.with_shape(type.shape)
    pair = (b.add(layer.op, sums, **{**layer.args, **dict(zip(halves, own))}) for own in zip(*halves.values()))
    return [b.cast(result, type.dtype) for result in pair]


def _halves(b: Rewriter, layer: Node, array: Value, columns: Any) -> Sequence[Value]:
    """Of a weight, a table or a bias, which has a row for each of twice as many `columns`, or of each expert's."""
    if not NARROW_EXPERTS.matches(layer):
        return _chunks(b, array, int(EXPERTS.matches(layer)))
    rows, width = array.tensor.shape
    stack = b.reshape(array, (rows // (2 * columns), 2 * columns, width))
    return [b.reshape(half, (rows // 2, width)) for half in _chunks(b, stack, 1)]


def _chunks(b: Rewriter, array: Value, dim: int) -> Sequence[Value]:
    type = array.tensor
    half = type.with_shape((*type.shape[:dim], type.shape[dim] // 2, *type.shape[dim + 1 :]))
    return b.add_node("aten.chunk.default", {"self": array, "chunks": 2, "dim": dim}, [half, half]).outputs
