"""Kernels for fused nodes of floats."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from exjax_ir.graph import Node, Value, values_in
from exjax_ir.layout import Layout, Order
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.native.bindings import IMAGE_CHANNELS, can_read_in, channels_last, native
from exjax_kernels.native.bindings.graphs import (
    Result,
    arrays_of,
    declare,
    geometry_of,
    in_order,
    result_of,
    results_of,
    unpadded,
)
from exjax_kernels.native.bindings.narrow import PACKED, format_of, layouts_for, pixel_plan
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.layers.convolution import convolution, convolution_packing
from exjax_kernels.native.layers.depthwise import depthwise, depthwise_packing
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.expansion import Stage, expansion
from exjax_kernels.native.layers.linear import Layer, linear, linear_packing
from exjax_kernels.native.layers.narrow_filters import matrix_packing, widen
from exjax_kernels.native.layers.narrow_linear import Plan, narrow_linear
from exjax_kernels.native.layers.normalization import group_norm
from exjax_kernels.native.layers.transposed import transposed, transposed_packing
from exjax_kernels.native.runtime.cpu import supported_host
from exjax_kernels.registry import Declared
from exjax_kernels.xla.nn.convolution import per_dim


def _linear_packing(results: Sequence[Result]) -> Panels:
    shapes = [layer.args["weight"].tensor.shape for result in results for layer in result.layers]
    return linear_packing(supported_host(), shapes, gated=len(results[0].layers) > 1)


def _linear_layout(node: Node) -> Declared:
    packing = _linear_packing(results := results_of(node))
    return declare(node, {layer.args["weight"]: packing for result in results for layer in result.layers}, ())


@native("exjax.linear", layout=_linear_layout)
def fused_linear(graph: Any, operands: Sequence[Array], ctx: Context) -> list[Array]:
    node, arrays = arrays_of(ctx, operands)
    results = results_of(node)

    def as_layer(result: Result) -> Layer:
        weights, biases = ([arrays[layer.args[role]] for layer in result.layers] for role in ("weight", "bias"))
        columns = result.layers[0].args["weight"].tensor.shape[0]
        return Layer(columns, weights, biases, result.epilogue, [arrays[extra] for extra in result.extras])

    return linear(
        supported_host(),
        arrays[results[0].layers[0].args["input"]],
        [*map(as_layer, results)],
        _linear_packing(results),
    )


class _Convolution:
    """One in a fused node's graph, with its epilogue up to `output`.

    The graph may also hold zeros around its input, and integers behind its weight.
    """

    def __init__(self, node: Node, output: Value) -> None:
        graph = node.args["graph"]
        self.result = result_of(graph, output)
        self.args = args = self.result.layers[0].args
        self.shape, groups = args["weight"].tensor.shape, args["groups"]
        self.input, self.geometry = unpadded(self.result.layers[0]), geometry_of(self.result.layers[0])
        self.order = self.input_order = channels_last(len(self.shape))
        if args["transposed"]:
            self.run: Any = transposed
            self.packing = transposed_packing(supported_host(), self.shape, self.geometry)
        elif groups > 1 and self.shape[1] == 1:
            self.run, self.packing = depthwise, depthwise_packing(supported_host(), self.shape)
        else:
            given = dict(zip(graph.inputs, node.args["operands"])).get(self.input)
            as_it_comes = bool(given and not given.tensor.is_permuted and self.shape[1] * groups <= IMAGE_CHANNELS)
            self.run, self.input_order = convolution, () if as_it_comes else self.order
            self.packing = convolution_packing(supported_host(), self.shape, self.geometry, channels_first=as_it_comes)
        # Alone and of one tap, it is a linear layer, which can multiply the integers as they are.
        integers, is_alone = args["weight"].node, sum(each.has(Trait.CONVOLUTION) for each in graph.nodes) == 1
        has_one_tap = set(self.shape[2:]) | set(self.geometry.stride) == {groups} == {1}
        is_linear = integers and is_alone and has_one_tap and not any(map(any, self.geometry.padding))
        self.plan = pixel_plan(integers) if is_linear else None

    @property
    def weight_layouts(self) -> dict[Value, Layout]:
        if not (integers := self.args["weight"].node):
            return {self.args["weight"]: self.packing}
        return (
            layouts_for(integers, self.plan)
            if self.plan
            else dict.fromkeys(integers.inputs, matrix_packing(self.packing))
        )

    def as_linear(self, arrays: Mapping[Value | None, Any], x: Array, plan: Plan) -> Array:
        weight, *parameters = (arrays[self.args["weight"].node.args[name]] for name in PACKED)
        extras = [in_order(arrays[extra], self.order) for extra in self.result.extras]
        layer = Layer(self.shape[0], [weight], [arrays[self.args["bias"]]], self.result.epilogue, extras)
        return narrow_linear(supported_host(), x, [layer], parameters, plan)[0]

    def stage(self, arrays: Mapping[Value | None, Any], x: Array) -> Stage:
        if integers := self.args["weight"].node:
            parts = [arrays[integers.args[name]] for name in PACKED]
            weight = widen(supported_host(), parts, format_of(integers), self.shape, self.packing, after=x)
        else:
            weight = arrays[self.args["weight"]]
        bias = arrays[self.args["bias"]]
        extras = [in_order(arrays[extra], self.order) for extra in self.result.extras]
        return Stage(weight, bias, self.shape, self.geometry, self.packing, self.result.epilogue, extras)


def _convolutions(node: Node) -> list[_Convolution]:
    """One; or an expansion, the depthwise convolution that reads it, and perhaps a projection."""
    (output,) = values_in(node.args["graph"].outputs)
    convs = [_Convolution(node, output)]
    while convs[0].input.node:
        convs.insert(0, _Convolution(node, convs[0].input))
    return convs


def _convolution_layout(node: Node) -> Declared:
    convs = _convolutions(node)
    layouts: dict[Value, Layout] = {convs[0].input: convs[0].input_order}
    for conv in convs:
        layouts |= conv.weight_layouts | dict.fromkeys(conv.result.extras, conv.order)
    return declare(node, layouts, convs[0].order)


@native("exjax.convolution", layout=_convolution_layout)
def fused_convolution(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    node, arrays = arrays_of(ctx, operands)
    conv, *following = _convolutions(node)
    x = arrays[conv.input]
    if conv.plan:
        return conv.as_linear(arrays, x, conv.plan)
    if following:
        return expansion(supported_host(), x, *(each.stage(arrays, x) for each in (conv, *following)))
    more = (
        {"output_padding": per_dim(conv.args["output_padding"], len(conv.shape) - 2)} if conv.args["transposed"] else {}
    )
    return conv.run(supported_host(), x, *conv.stage(arrays, x), **more)


def _group_norm_layout(node: Node) -> Declared:
    order = channels_last(node.output.tensor.rank)
    return declare(node, {results_of(node)[0].layers[0].args["input"]: order}, order)


@native("exjax.group_norm", layout=_group_norm_layout)
def fused_group_norm(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    node, arrays = arrays_of(ctx, operands)
    (((norm,), epilogue, extras),), order = results_of(node), channels_last(node.output.tensor.rank)
    input, weight, bias = (arrays[norm.args[name]] for name in ("input", "weight", "bias"))
    others = [in_order(arrays[extra], order) for extra in extras]
    return group_norm(
        supported_host(), input, norm.args["num_groups"], weight, bias, norm.args["eps"], epilogue, others
    )


def _pointwise_order(node: Node) -> Order:
    """That of an operand, if the others can be read in it."""
    shape, types = node.output.tensor.shape, [value.tensor for value in node.tensors]
    orders = (type.dim_order for type in types if type.shape == shape and type.is_permuted)
    return next(
        (order for order in orders if all(can_read_in(order, t.shape, shape) for t in types)), tuple(range(len(shape)))
    )


def _pointwise_layout(node: Node) -> Declared:
    return declare(node, {}, _pointwise_order(node))


@native("exjax.pointwise", layout=_pointwise_layout)
def fused_pointwise(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    """The first operand has the result's shape."""
    node, arrays = arrays_of(ctx, operands)
    ((_, epilogue, extras),), order = results_of(node), _pointwise_order(node)
    first, *others = (in_order(arrays[extra], order) for extra in extras)
    return elementwise(supported_host(), first, epilogue, others)
