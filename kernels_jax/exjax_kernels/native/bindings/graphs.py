"""Reading a fused node's graph. It has layers, and after them pointwise ops, which become the epilogue."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.layout import Layout, Order, convert
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.registry import Declared
from exjax_kernels.xla.nn.convolution import per_dim


class Result(NamedTuple):
    """One result of a fused node: an epilogue of its layers' results, and then of `extras`."""

    layers: list[Node]
    epilogue: Epilogue
    extras: list[Value]


def results_of(node: Node) -> list[Result]:
    graph = node.args["graph"]
    return [result_of(graph, output) for output in values_in(graph.outputs)]


def result_of(graph: Graph, output: Value) -> Result:
    needed, steps = {output}, list[Node]()
    for node in reversed(graph.nodes):
        if node.output in needed and node.has(Trait.POINTWISE):
            needed.update(node.inputs)
            steps.insert(0, node)
    layers = [node for node in graph.nodes if node.output in needed and node not in steps]
    extras = [value for value in graph.inputs if value in needed]
    inputs = (*(layer.output for layer in layers), *extras)
    return Result(layers, Epilogue.of(Graph(inputs, tuple(steps), (output,))), extras)


def declare(node: Node, layouts: Mapping[Value, Layout], order: Order) -> Declared:
    """`layouts` is by the inputs of the node's graph. Its extras are in the results' order."""
    extras = {extra: order for result in results_of(node) for extra in result.extras}
    return {"operands": [{**extras, **layouts}.get(value, ()) for value in node.args["graph"].inputs]}, order


def arrays_of(ctx: Context, operands: Sequence[Array]) -> tuple[Node, dict[Value | None, Any]]:
    assert ctx.node
    return ctx.node, {None: None, **dict(zip(ctx.node.args["graph"].inputs, operands))}


def in_order(extra: Array, order: Order) -> Array:
    """One of a lower rank has no such order yet."""
    return (
        extra
        if extra.ndim == len(order)
        else convert(jnp.expand_dims(extra, range(len(order) - extra.ndim)), (), order)
    )


def _pad(layer: Node) -> Node | None:
    source = layer.args["input"].node
    return source if source and source.op == "aten.constant_pad_nd.default" else None


def unpadded(layer: Node) -> Value:
    """A layer's input, before any padding that was fused with it."""
    return pad.args["self"] if (pad := _pad(layer)) else layer.args["input"]


def geometry_of(layer: Node) -> Geometry:
    """Of a convolution, with that padding."""
    args, pad, count = layer.args, _pad(layer), layer.output.tensor.rank - 2
    widths = [*(pad.args["pad"] if pad else ()), *[0] * 2 * count]
    more = reversed([widths[2 * axis : 2 * axis + 2] for axis in range(count)])
    padding = tuple((own + low, own + high) for own, (low, high) in zip(per_dim(args["padding"], count), more))
    return Geometry(per_dim(args["stride"], count), padding, per_dim(args["dilation"], count), args["groups"])
