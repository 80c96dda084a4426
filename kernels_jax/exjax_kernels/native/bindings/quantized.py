"""Kernels for layers on bytes. The graph of such a fused node has one layer, its padding, and its epilogue."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array

from exjax_ir.graph import Node
from exjax_ir.layout import Layout, Order
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.native.bindings import channels_last, native
from exjax_kernels.native.bindings.graphs import arrays_of, declare, geometry_of, in_order, results_of, unpadded
from exjax_kernels.native.gemm.quantized.finish import Terms
from exjax_kernels.native.layers import byte_layers as layers
from exjax_kernels.native.layers.byte_depthwise import MOST_TAPS
from exjax_kernels.native.runtime.cpu import supported_host
from exjax_kernels.registry import Declared


def _is_depthwise(layer: Node) -> bool:
    _, inputs, *window = layer.args["weight"].tensor.shape
    return layer.args.get("groups", 1) > 1 and inputs == 1 and math.prod(window) <= MOST_TAPS


def _order(layer: Node) -> Order:
    rank = layer.output.tensor.rank
    return channels_last(rank) if layer.has(Trait.CONVOLUTION) else tuple(range(rank))


def _packing(layer: Node) -> Any:
    args, shape = layer.args, layer.args["weight"].tensor.shape
    if _is_depthwise(layer):
        return layers.depthwise_packing(shape)
    return layers.byte_packing(
        supported_host(), shape, args["input"].tensor.dtype, args["zero_point"], args.get("groups", 1)
    )


def _layout(node: Node) -> Declared:
    (layer,) = results_of(node)[0].layers
    layouts: dict[Any, Layout] = {unpadded(layer): _order(layer), layer.args["weight"]: _packing(layer)}
    return declare(node, layouts, _order(layer))


@native("exjax.byte_layer", layout=_layout)
def byte_layer(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    node, arrays = arrays_of(ctx, operands)
    (((layer,), epilogue, extras),) = results_of(node)
    args = layer.args
    given = (arrays.get(args[name], args[name]) for name in ("scales", "sums", "bias", "scale", "zero_point"))
    others = [in_order(arrays[extra], _order(layer)) for extra in extras]
    terms = Terms(*given, args["output"] and tuple(args["output"]), epilogue, others)  # type: ignore[call-arg]
    x, weight = arrays[unpadded(layer)], arrays[args["weight"]]
    if layer.has(Trait.PRODUCT):
        return layers.linear(supported_host(), x, weight, terms, _packing(layer))
    run = layers.depthwise if _is_depthwise(layer) else layers.convolution
    return run(supported_host(), x, weight, terms, args["weight"].tensor.shape, geometry_of(layer), _packing(layer))
