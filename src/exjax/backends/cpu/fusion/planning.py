"""Making a group's plan: its algorithm, the packing of its weights, and the role and layout of each operand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exjax.backends.cpu.fusion.groups import EXPERTS, ON_BYTES, ROTATION, Group, Match
from exjax.backends.cpu.fusion.operands import Operands
from exjax.backends.cpu.layouts import IMAGE_CHANNELS, channels_last
from exjax.backends.cpu.plans import LayerPlan, Operand, PointwisePlan
from exjax_ir.graph import Graph, Node
from exjax_ir.layout import Layout, Order
from exjax_ir.traits import Trait
from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.gemm.microkernels.base import FLOAT32, Microkernel
from exjax_kernels.native.gemm.microkernels.narrow import Narrow
from exjax_kernels.native.gemm.microkernels.rounded import narrow_microkernel
from exjax_kernels.native.gemm.microkernels.screened import byte_microkernel
from exjax_kernels.native.gemm.store import Finish, Scaling
from exjax_kernels.native.layers.byte_depthwise import MOST_TAPS
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.convolution_base import ConvolutionLayer
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.expansion import ConvolutionChain
from exjax_kernels.native.layers.experts import Experts, Stacked
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.layers.normalization import GroupNorm
from exjax_kernels.native.layers.transposed import TransposedConvolution, transposed_packing
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.xla.quantized.narrow import ARRAYS
from exjax_kernels.xla.windows import per_axis

# A convolution with fewer does not pay for the rounding of its input.
_LEAST_ROUNDED_CHANNELS = 64


def plan_group(cpu: Cpu, group: Group, operands: Operands) -> tuple[str, LayerPlan | PointwisePlan]:
    """The fused node's op, and its plan."""
    first = group.matches[0]
    if not first.layers or ROTATION.matches(first.layer):
        return "exjax.pointwise", PointwisePlan(_epilogue(first), rotates=bool(first.layers))
    if first.layer.has(Trait.PRODUCT, Trait.GROUPED):
        return "exjax.linear", _linear(cpu, operands, group.matches)
    if first.layer.has(Trait.CONVOLUTION):
        return "exjax.convolution", _convolutions(cpu, operands, group.matches)
    return "exjax.group_norm", _group_norm(operands, first)


def _shape(layer: Node) -> Any:
    return layer.args["weight"].tensor.shape


def _epilogue(match: Match) -> Epilogue:
    inputs = *(layer.output for layer in match.layers), *match.extras
    return Epilogue.of(Graph(inputs, tuple(match.steps), (match.output,)))


def _weight(operands: Operands, node: Node, name: str, layouts: Sequence[Layout]) -> tuple[Operand | None, ...]:
    """`layouts` are the weight's, and then those of the tables of a narrow one."""
    return tuple(operands.of(node, *pair) for pair in zip((name, *ARRAYS[1:]), layouts))


def _finish(operands: Operands, match: Match, order: Order) -> Finish:
    layer, epilogue, scaling = match.layer, _epilogue(match), None
    if ON_BYTES.matches(layer):
        scaling = Scaling(*(operands.of(layer, name) for name in ("scales", "sums", "scale", "zero_point")))
        if output := layer.args["output"]:
            epilogue = epilogue.after_requantizing(output)
    biases = tuple(operands.of(each, "bias") for each in match.layers)
    return Finish(biases, epilogue, operands.extras(match, order), scaling)


def _for_bytes(cpu: Cpu, layer: Node) -> Microkernel:
    return byte_microkernel(cpu, layer.args["input"].tensor.dtype, layer.args["zero_point"])


def linear_microkernel(cpu: Cpu, layer: Node) -> Microkernel:
    args = layer.args
    if ON_BYTES.matches(layer):
        return _for_bytes(cpu, layer)
    if "quantization" not in args:
        return FLOAT32
    depth = args["quantization"].unpacked_shape(_shape(layer))[-1]
    rounding = args["input_bits"], args["input_group"], args["steps"] is not None
    microkernel = narrow_microkernel(cpu, args["quantization"], depth, *rounding, args["table_quantization"])
    return replace(microkernel, stripe_width=cpu.lanes)


def _columns(layer: Node) -> int:
    """By the weight, since a file may know none of the result's sizes. Experts have so many each."""
    rows, ends = math.prod(_shape(layer)[:-1]), layer.args.get("ends")
    return rows // ends.tensor.shape[0] if ends else rows


def _linear(cpu: Cpu, operands: Operands, matches: Sequence[Match]) -> LayerPlan:
    first = matches[0].layer
    microkernel = linear_microkernel(cpu, first)
    shapes = [(_columns(layer),) for match in matches for layer in match.layers]
    packing, ends = linear_packing(cpu, shapes, gated=len(matches[0].layers) > 1), operands.of(first, "ends")
    if ends:
        packing = replace(packing, groups=first.args["ends"].tensor.shape[0])
    layouts = [Stacked(packing)] if EXPERTS.matches(first) else microkernel.packings(packing)
    layers = []
    for match in matches:
        weights = tuple(_weight(operands, layer, "weight", layouts) for layer in match.layers)
        layers.append(LinearLayer(_columns(match.layer), weights, _finish(operands, match, ())))
    input, input_scales = operands.of(first, "input"), operands.of(first, "steps")
    linear = LinearLayers(tuple(layers), packing, microkernel, input_scales)
    return LayerPlan(operands.layouts, (), input, Experts(linear, ends) if ends else linear)


def _convolutions(cpu: Cpu, operands: Operands, matches: Sequence[Match]) -> LayerPlan:
    first, *others = matches
    shape = _shape(first.layer)
    order = channels_last(len(shape))

    def plan(channels_first: bool) -> LayerPlan:
        input = operands.input(first, () if channels_first else order)
        layer = _convolution(cpu, operands, first, channels_first, is_alone=not others)
        if others:
            layer = ConvolutionChain(layer, *(_convolution(cpu, operands, match) for match in others))
        return LayerPlan(operands.layouts, order, input, layer)

    has_few_channels = shape[1] * first.layer.args["groups"] <= IMAGE_CHANNELS
    reads_images = has_few_channels and _kind(first.layer) is DenseConvolution and not ON_BYTES.matches(first.layer)
    return replace(plan(False), for_image=plan(True)) if reads_images else plan(False)


def _kind(layer: Node) -> type[ConvolutionLayer]:
    _, inputs, *window = _shape(layer)
    if layer.args.get("transposed"):
        return TransposedConvolution
    if ON_BYTES.matches(layer) and math.prod(window) > MOST_TAPS:
        return DenseConvolution
    return DepthwiseConvolution if layer.args["groups"] > 1 and inputs == 1 else DenseConvolution


def _convolution(
    cpu: Cpu, operands: Operands, match: Match, channels_first: bool = False, is_alone: bool = False
) -> Any:
    layer, kind, shape, geometry = match.layer, _kind(match.layer), _shape(match.layer), _geometry(match)
    if kind is TransposedConvolution:
        packing = transposed_packing(cpu, shape, geometry)
    elif kind is DepthwiseConvolution:
        packing = depthwise_packing(cpu, shape, on_bytes=ON_BYTES.matches(layer))
    else:
        packing = convolution_packing(cpu, shape, geometry, channels_first=channels_first)
    microkernel = FLOAT32
    if match.filter:
        may_round = is_alone and kind is DenseConvolution and _is_linear(shape, geometry)
        microkernel = _for_filter(cpu, match.filter, match.rounding, may_round)
    elif ON_BYTES.matches(layer) and kind is DenseConvolution:
        microkernel = _for_bytes(cpu, layer)
    holder, name = (match.filter, "input") if match.filter else (layer, "weight")
    weight = _weight(operands, holder, name, microkernel.packings(packing))
    return kind(weight, _finish(operands, match, channels_last(len(shape))), shape, geometry, packing, microkernel)


def _is_linear(shape: Sequence[int], geometry: Geometry) -> bool:
    """Whether a convolution is a linear layer on each pixel."""
    has_one_tap = set(shape[2:]) == {1} and geometry.groups == 1
    return has_one_tap and set(geometry.stride) == {1} and not any(map(any, geometry.padding))


def _for_filter(cpu: Cpu, matrix: Node, rounding: Node | None, may_round: bool) -> Microkernel:
    quantization = matrix.args["quantization"]
    columns, depth = quantization.unpacked_shape(matrix.args["input"].tensor.shape)
    if not may_round or min(columns, depth) < _LEAST_ROUNDED_CHANNELS:
        return Narrow(quantization, depth)
    if rounding:
        return narrow_microkernel(cpu, quantization, depth, rounding.args["bits"], rounding.args["group_size"])
    return narrow_microkernel(cpu, quantization, depth, 16 if quantization.is_fixed else None)


def _geometry(match: Match) -> Geometry:
    """With the padding that was fused, which lists a pair of widths for each of some dims, the last dim first."""
    args, dims = match.layer.args, match.layer.output.tensor.rank - 2
    widths: Sequence[int] = [*(match.padding.args["pad"] if match.padding else ()), *[0] * 2 * dims]
    fused = reversed([widths[2 * dim : 2 * dim + 2] for dim in range(dims)])
    padding = tuple((own + low, own + high) for own, (low, high) in zip(per_axis(args["padding"], dims), fused))
    more = per_axis(args["output_padding"], dims) if args.get("transposed") else ()
    return Geometry(per_axis(args["stride"], dims), padding, per_axis(args["dilation"], dims), args["groups"], more)


def _group_norm(operands: Operands, match: Match) -> LayerPlan:
    order = channels_last(match.output.tensor.rank)
    input = operands.input(match, order)
    finish = Finish(epilogue=_epilogue(match), extras=operands.extras(match, order))
    groups, weight, bias, eps = (operands.of(match.layer, name) for name in ("num_groups", "weight", "bias", "eps"))
    return LayerPlan(operands.layouts, order, input, GroupNorm(groups, weight, bias, eps, finish))
