"""Kernels for fused linear layers with narrow weights, and for the look-ups in a table that is tied to one."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.graph import Node, Value
from exjax_ir.layout import Layout
from exjax_kernels.context import Context
from exjax_kernels.native.bindings import native
from exjax_kernels.native.bindings.graphs import Result, arrays_of, declare, results_of
from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.layers.linear import Layer
from exjax_kernels.native.layers.narrow_linear import Plan, narrow_linear, plan
from exjax_kernels.native.runtime.cpu import supported_host
from exjax_kernels.registry import Declared
from exjax_kernels.xla.indexing.gather import take_rows
from exjax_kernels.xla.nn.embedding import table_rows
from exjax_kernels.xla.quantized.narrow import EMBEDDING, dequantized

PACKED = "weight", "scales", "zero_points"
_PARAMETERS = PACKED[1:]
_LEAST_CHANNELS = 64


def format_of(layer: Node) -> Format:
    return Format.of(*(layer.args[name] and layer.args[name].tensor for name in PACKED))


def what_is_shared(layer: Node) -> tuple[Any, ...]:
    return format_of(layer), *(layer.args[name] for name in ("input", "input_bits", "input_group", "steps"))


def _plan(results: Sequence[Result]) -> Plan:
    first, columns = results[0].layers[0], [result.layers[0].args["weight"].tensor.shape[0] for result in results]
    weight = first.args["weight"].tensor
    depth = weight.shape[1] * weight.dtype.itemsize * 8 // format_of(first).bits
    return plan(supported_host(), format_of(first), columns, depth, first.args["input_bits"], first.args["input_group"])


def pixel_plan(filter: Node) -> Plan | None:
    """For a filter of one tap, if it is large enough to pay for the rounding of its input."""
    (columns, depth, *_), group = filter.args["shape"], filter.args["input_group"]
    return (
        plan(supported_host(), format_of(filter), [columns], depth, 16, group)
        if group and min(columns, depth) >= _LEAST_CHANNELS
        else None
    )


def layouts_for(layer: Node, chosen: Plan) -> dict[Value, Layout]:
    return {layer.args["weight"]: chosen.weights} | {layer.args[name]: chosen.parameters for name in _PARAMETERS}


def _layout(node: Node) -> Declared:
    chosen = _plan(results := results_of(node))
    layouts = (layouts_for(layer, chosen) for result in results for layer in result.layers)
    return declare(node, dict(ChainMap(*layouts)), ())


@native("exjax.narrow_layer", layout=_layout)
def narrow_layer(graph: Any, operands: Sequence[Array], ctx: Context) -> list[Array]:
    node, arrays = arrays_of(ctx, operands)
    results = results_of(node)

    def as_layer(result: Result) -> Layer:
        weights, biases = ([arrays[layer.args[role]] for layer in result.layers] for role in ("weight", "bias"))
        columns = result.layers[0].args["weight"].tensor.shape[0]
        return Layer(columns, weights, biases, result.epilogue, [arrays[extra] for extra in result.extras])

    parameters = [arrays[layer.args[name]] for result in results for layer in result.layers for name in _PARAMETERS]
    x, steps = (arrays[results[0].layers[0].args[name]] for name in ("input", "steps"))
    steps = None if steps is None else steps.reshape(*x.shape[:-1], 1)
    return narrow_linear(supported_host(), x, [*map(as_layer, results)], parameters, _plan(results), steps)


def _as_they_are(node: Node) -> Declared:
    return {name: value.tensor.layout for name, value in node.args.items() if name != "indices" and value}, ()


@native(EMBEDDING, layout=_as_they_are, condition=lambda node: any(value.tensor.packing for value in node.tensors))
def packed_narrow_embedding(indices: Array, ctx: Context, **tables: Array | None) -> Array:
    assert ctx.node
    args, size = ctx.node.args, ctx.node.args["weight"].tensor.shape[0]
    rows = table_rows(indices, size, ctx)

    def look_up(name: str) -> Any:
        if (table := tables[name]) is None:
            return None
        packing = args[name].tensor.packing
        return packing.rows(table, rows, args[name].tensor.shape) if packing else take_rows(table, rows)

    floats = dequantized(*map(look_up, PACKED))
    return jnp.where((rows < size)[..., None], floats, np.float32(np.nan))
