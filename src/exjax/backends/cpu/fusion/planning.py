"""Making a group's plan: its algorithm, the packing of its weights, and the role and layout of each operand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exjax.backends.cpu import plans
from exjax.backends.cpu.fusion.groups import NARROW_LINEAR, ON_BYTES, Group, Match
from exjax.backends.cpu.fusion.operands import Operands
from exjax.backends.cpu.layouts import IMAGE_CHANNELS, channels_last
from exjax.backends.cpu.plans import Algorithm
from exjax_ir.graph import Graph, Node
from exjax_ir.layout import Layout, Order
from exjax_ir.traits import Trait
from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.layers import byte_layers, narrow_linear
from exjax_kernels.native.layers.byte_depthwise import MOST_TAPS
from exjax_kernels.native.layers.convolution import convolution_packing
from exjax_kernels.native.layers.depthwise import depthwise_packing
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import linear_packing
from exjax_kernels.native.layers.narrow_filters import matrix_packing
from exjax_kernels.native.layers.transposed import transposed_packing
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.xla.nn.convolution import per_dim

# A convolution with fewer does not pay for the rounding of its input.
_LEAST_ROUNDED_CHANNELS = 64


def plan_group(cpu: Cpu, group: Group) -> tuple[str, object]:
    """The fused node's op, and its plan."""
    first = group.matches[0]
    if not first.layers:
        return "exjax.pointwise", plans.PointwisePlan(_epilogue(first))
    if first.layer.has(Trait.PRODUCT):
        return "exjax.linear", _linear(cpu, group)
    if first.layer.has(Trait.CONVOLUTION):
        return "exjax.convolution", _convolution(cpu, group)
    return "exjax.group_norm", _group_norm(group)


def format_of(node: Node) -> Format:
    quantization, scales = node.args["quantization"], node.args["scales"]
    groups = scales.tensor.shape[1] if scales else 1
    return Format(quantization.stored_dtype, quantization.scale_dtype, quantization.zero_point_dtype, groups)


def _shape(layer: Node) -> Any:
    return layer.args["weight"].tensor.shape


def _in_order(match: Match) -> list[Node]:
    return [node for node in match.nodes if node in match.layers]


def _epilogue(match: Match) -> Epilogue:
    inputs = *(layer.output for layer in _in_order(match)), *match.extras
    return Epilogue.of(Graph(inputs, tuple(match.steps), (match.output,)))


def _layer(operands: Operands, match: Match, order: Order, packing: Layout, tables: Layout = ()) -> plans.LayerPlan:
    """`packing` is the weight's layout, and `tables` that of its scales and zero points."""

    def parameters(layer: Node) -> plans.Parameters:
        holder, weight = (match.filter, "input") if match.filter else (layer, "weight")
        scales, zero_points = (operands.of(holder, name, tables) for name in ("scales", "zero_points"))
        return plans.Parameters(operands.of(holder, weight, packing), operands.of(layer, "bias"), scales, zero_points)

    layer, epilogue, on_bytes = match.layer, _epilogue(match), None
    if ON_BYTES.matches(layer):
        on_bytes = plans.ByteInput(*(operands.of(layer, name) for name in ("sums", "scale", "zero_point")))
        if output := layer.args["output"]:
            epilogue = epilogue.after_requantizing(output)
    each = tuple(map(parameters, _in_order(match)))
    return plans.LayerPlan(_shape(layer), each, epilogue, operands.extras(match, order), on_bytes)


def _byte_packing(cpu: Cpu, layer: Node) -> Any:
    dtype, zero_point = layer.args["input"].tensor.dtype, layer.args["zero_point"]
    return byte_layers.byte_packing(cpu, _shape(layer), dtype, zero_point, layer.args.get("groups", 1))


def _linear(cpu: Cpu, group: Group) -> plans.LinearPlan:
    operands, first = Operands(group), group.matches[0].layer
    narrow = None
    packing: Layout
    tables: Layout = ()
    if NARROW_LINEAR.matches(first):
        format, columns = format_of(first), [_shape(match.layer)[0] for match in group.matches]
        depth = first.args["quantization"].unpacked_shape(_shape(first))[1]
        narrow = narrow_linear.plan(cpu, format, columns, depth, first.args["input_bits"], first.args["input_group"])
        packing, tables = narrow.weights, narrow.parameters
    elif ON_BYTES.matches(first):
        packing = _byte_packing(cpu, first)
    else:
        shapes = [_shape(layer) for match in group.matches for layer in match.layers]
        packing = linear_packing(cpu, shapes, gated=len(group.matches[0].layers) > 1)
    input, input_scales = operands.of(first, "input"), operands.of(first, "steps")
    layers = tuple(_layer(operands, match, (), packing, tables) for match in group.matches)
    return plans.LinearPlan(operands.layouts, (), input, layers, packing, narrow, input_scales)


def _convolution(cpu: Cpu, group: Group) -> plans.ConvolutionPlan:
    first, *others = group.matches
    order = channels_last(first.layer.output.tensor.rank)

    def plan(channels_first: bool) -> plans.ConvolutionPlan:
        operands = Operands(group)
        input = operands.input(first, () if channels_first else order)
        stages = [_stage(cpu, operands, first, channels_first, is_alone=not others)]
        stages += [_stage(cpu, operands, match) for match in others]
        return plans.ConvolutionPlan(operands.layouts, order, input, tuple(stages))

    has_few_channels = _shape(first.layer)[1] * first.layer.args["groups"] <= IMAGE_CHANNELS
    reads_images = has_few_channels and _algorithm(first.layer) is Algorithm.DENSE and not ON_BYTES.matches(first.layer)
    return replace(plan(False), for_image=plan(True)) if reads_images else plan(False)


def _algorithm(layer: Node) -> Algorithm:
    _, inputs, *window = _shape(layer)
    if layer.args.get("transposed"):
        return Algorithm.TRANSPOSED
    has_too_many_taps = ON_BYTES.matches(layer) and math.prod(window) > MOST_TAPS
    return (
        Algorithm.DEPTHWISE if layer.args["groups"] > 1 and inputs == 1 and not has_too_many_taps else Algorithm.DENSE
    )


def _stage(
    cpu: Cpu, operands: Operands, match: Match, channels_first: bool = False, is_alone: bool = False
) -> plans.StagePlan:
    layer, algorithm, geometry = match.layer, _algorithm(match.layer), _geometry(match)
    shape = _shape(layer)
    packing: Any
    if ON_BYTES.matches(layer):
        is_depthwise = algorithm is Algorithm.DEPTHWISE
        packing = byte_layers.depthwise_packing(shape) if is_depthwise else _byte_packing(cpu, layer)
    elif algorithm is Algorithm.TRANSPOSED:
        packing = transposed_packing(cpu, shape, geometry)
    elif algorithm is Algorithm.DEPTHWISE:
        packing = depthwise_packing(cpu, shape)
    else:
        packing = convolution_packing(cpu, shape, geometry, channels_first=channels_first)
    format, narrow, layouts = None, None, [packing]
    if match.filter:
        format = format_of(match.filter)
        narrow = _as_linear(cpu, match, geometry) if is_alone else None
        layouts = [narrow.weights, narrow.parameters] if narrow else [matrix_packing(packing)] * 2
    planned = _layer(operands, match, channels_last(len(shape)), *layouts)
    output_padding = per_dim(layer.args["output_padding"], len(shape) - 2) if layer.args.get("transposed") else ()
    return plans.StagePlan(planned, algorithm, geometry, output_padding, packing, format, narrow)


def _as_linear(cpu: Cpu, match: Match, geometry: Geometry) -> narrow_linear.Plan | None:
    """A convolution of one tap is a linear layer, which can multiply the integers as they are."""
    columns, depth, *window = _shape(match.layer)
    if not match.filter or not match.rounding:
        return None
    has_one_tap = set(window) == {1} and geometry.groups == 1
    keeps_pixels = set(geometry.stride) == {1} and not any(map(any, geometry.padding))
    if has_one_tap and keeps_pixels and min(columns, depth) >= _LEAST_ROUNDED_CHANNELS:
        return narrow_linear.plan(cpu, format_of(match.filter), [columns], depth, 16, match.rounding.args["group_size"])
    return None


def _geometry(match: Match) -> Geometry:
    """With the padding that was fused, which lists a pair of widths for each of some dims, the last dim first."""
    args, dims = match.layer.args, match.layer.output.tensor.rank - 2
    widths: Sequence[int] = [*(match.padding.args["pad"] if match.padding else ()), *[0] * 2 * dims]
    fused = reversed([widths[2 * dim : 2 * dim + 2] for dim in range(dims)])
    padding = tuple((own + low, own + high) for own, (low, high) in zip(per_dim(args["padding"], dims), fused))
    return Geometry(per_dim(args["stride"], dims), padding, per_dim(args["dilation"], dims), args["groups"])


def _group_norm(group: Group) -> plans.GroupNormPlan:
    operands, (match,) = Operands(group), group.matches
    norm, order = match.layer, channels_last(match.output.tensor.rank)
    input, extras = operands.input(match, order), operands.extras(match, order)
    arguments = (operands.of(norm, name) for name in ("weight", "bias", "num_groups", "eps"))
    return plans.GroupNormPlan(operands.layouts, order, input, *arguments, _epilogue(match), extras)  # type: ignore
