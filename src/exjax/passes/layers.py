"""Patterns that several passes and the quantizer share: layers, and the light ops between them."""

import math
from typing import NamedTuple

from exjax.passes.patterns import Pattern, Var, op
from exjax_ir.graph import Node, Value
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait
from exjax_kernels.xla.shape.views import permutation


def _adds_like_tensors(node: Node) -> bool:
    return [value.tensor.dtype for value in node.tensors] == [node.output.tensor.dtype] * 2


def _swaps_first_two(node: Node) -> bool:
    return permutation(node) == (1, 0, *range(2, node.output.tensor.rank))


TRANSPOSE = op(Trait.PERMUTE, self=Var("matrix")).where(lambda node: permutation(node) == (1, 0))
TRANSPOSED_STACK = op(Trait.PERMUTE, self=Var("stack")).where(lambda node: permutation(node) == (0, 2, 1))
# A transposed convolution's filter is (inputs, outputs, *window), which this swap makes of an ordinary one.
TRANSPOSED_CONVOLUTION = op("aten.convolution.default", transposed=True, groups=1)
SWAP = op(Trait.PERMUTE, self=Var("filter")).where(_swaps_first_two)
# These move elements without changing them.
MOVE = op(Trait.RESHAPE, Trait.PERMUTE, self=Var("input"))
CAST = op(Trait.CAST, self=Var("input"))
DEQUANTIZED = op(DEQUANTIZE).named("source")
PLAIN_SUM = op("aten.add.Tensor", alpha=1).where(_adds_like_tensors)

_FLOAT_LAYERS = (
    op("aten.convolution.default", transposed=False),
    op("aten.addmm.default", alpha=1, beta=1),
    op("aten.linear.default", "aten.mm.default", "aten.matmul.default"),
)
_CLAMPS: tuple[tuple[Pattern, dict[str, float]], ...] = (
    (op("aten.relu.default"), {"low": 0}),
    (op("aten.relu6.default"), {"low": 0, "high": 6}),
    (op("aten.hardtanh.default", min_val=Var("low"), max_val=Var("high")), {}),
    (op("aten.clamp.default", min=Var("low"), max=Var("high")), {}),
)
_CONSTANT_PADS = (op("aten.constant_pad_nd.default"), op("aten.pad.default", mode="constant"))


class LayerOperands(NamedTuple):
    """Of a linear layer or a convolution. `axis` is that of the weight's output channels: 1 for a K × N matrix."""

    input: Value
    weight: Value
    bias: Value | None
    axis: int = 0


def as_layer(node: Node) -> LayerOperands | None:
    roles = node.definition.roles
    if roles is None or not any(pattern.matches(node) for pattern in _FLOAT_LAYERS):
        return None
    layer = LayerOperands(
        node.args[roles.activation], node.args[roles.weight], node.args.get(roles.bias or ""), roles.output_axis
    )
    weight, is_product = layer.weight.tensor, node.has(Trait.PRODUCT)
    if not weight.is_static or not layer.input.tensor.is_floating or (is_product and weight.rank != 2):
        return None
    if layer.bias and layer.bias.tensor.shape != (weight.shape[layer.axis],):
        return None
    while is_product and (found := TRANSPOSE.match(layer.weight)):
        layer = layer._replace(weight=found["matrix"], axis=1 - layer.axis)
    return layer


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """The range of an activation that only clamps."""
    for pattern, fixed in _CLAMPS:
        if len(node.inputs) == 1 and (found := pattern.match(node)) is not None:
            low, high = ((fixed | found).get(name) for name in ("low", "high"))
            bounds = -math.inf if low is None else low, math.inf if high is None else high
            return bounds if bounds[0] <= bounds[1] else None
    return None


def pad_fill(node: Node) -> float | None:
    """The number that a constant pad fills with."""
    if any(pattern.matches(node) for pattern in _CONSTANT_PADS):
        fill = node.args["value"] or 0
        return fill if isinstance(fill, int | float) and not math.isnan(fill) else None
    return None
