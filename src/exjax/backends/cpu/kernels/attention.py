"""Attention: PyTorch's, that to the filled part of a generator's cache, and ExecuTorch's to its own cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from exjax.backends.cpu.kernels.registries import logical, native, on_float32
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.native.gemm.epilogue import HALVES
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.registry import Declared
from exjax_kernels.xla.nn.llama import spans

_BY_POSITION = (0, 2, 1, 3)


def _is_plain_attention(node: Node) -> bool:
    query, key, value = (node.args[name].tensor.shape for name in ("query", "key", "value"))
    mask = node.args["attn_mask"]
    has_heads = {len(query), len(key), len(value)} == {4} and query[:2] == node.output.tensor.shape[:2]
    has_plain_mask = mask is None or mask.tensor.dtype in (np.float32, np.bool_)
    return has_heads and has_plain_mask and not node.args["dropout_p"] and node.args.get("sinks") is None


def _by_position(node: Node) -> dict[str, bool]:
    return {name: node.args[name].tensor.dim_order == _BY_POSITION for name in ("query", "key", "value")}


def _layout(node: Node) -> Declared:
    """Heads stay where the projections put them, and go where the next one reads them."""
    return {name: _BY_POSITION for name, flag in _by_position(node).items() if flag}, _BY_POSITION


def _attend(ctx: Context, *arrays: Any, **options: Any) -> Array:
    """In the orders that `_layout` has declared."""
    assert ctx.node
    by_position: Any = (*_by_position(ctx.node).values(), True)
    return attention(ctx.machine, *arrays, by_position=by_position, **options)


@native("aten.scaled_dot_product_attention.default", layout=_layout, condition=on_float32(_is_plain_attention))
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None, scale: float | None, ctx: Context, **args: Any
) -> Array:
    return _attend(ctx, query, key, value, attn_mask, scale=scale, is_causal=args["is_causal"])


def _suits(node: Node) -> bool:
    operands = [node.args[name].tensor for name in ("query", "key", "value")]
    are_floats = all(type.dtype == np.float32 and 0 not in type.shape for type in operands)
    return are_floats and len(node.inputs) == len(node.tensors) and _is_plain_attention(node)


@native("exjax.attention", layout=_layout, condition=_suits)
def attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    left: int | None,
    right: int | None,
    query_segments: Array | None,
    key_segments: Array | None,
    ctx: Context,
    **args: Any,
) -> Array:
    assert ctx.node
    options = {name: args[name] for name in ("scale", "safe", "fills", "softcap")}
    by_position = _by_position(ctx.node)
    queries, keys = query.shape[2 - by_position["query"]], key.shape[2 - by_position["key"]]
    left = None if left is None or left >= queries - 1 else left
    if left is not None or right not in (None, 0):
        first = np.clip(np.arange(queries) - (queries if left is None else left), 0, keys)
        options["spans"] = first, np.clip(np.arange(queries) + 1 + (keys if right is None else right), first, keys)
    if query_segments is not None and key_segments is not None:
        options["segments"] = query_segments, key_segments
    return _attend(ctx, query, key, value, attn_mask, is_causal=right == 0 and left is None, **options)


def _has_float32(*names: str) -> Callable[[Node], bool]:
    return lambda node: all(node.args[name] is None or node.args[name].tensor.dtype == np.float32 for name in names)


def _is_plain_cache(node: Node) -> bool:
    key, value = (node.args[name].tensor.dtype for name in ("key", "value"))
    is_readable = key == value and key in (np.float32, *HALVES)
    return node.args["sinks"] is None and is_readable and _has_float32("query", "bias")(node)


@native("exjax.cached_attention", layout=_layout, condition=_is_plain_cache)
def cached_attention(
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    stop: Array,
    bias: Array | None,
    scale: float,
    softcap: float | None,
    sinks: None,
    ctx: Context,
) -> Array:
    return _attend(ctx, query, key, value, bias, scale=scale, spans=(first, stop), softcap=softcap)


@native("llama.custom_sdpa.default", layout=logical, condition=_has_float32("query", "key", "value", "attn_mask"))
def custom_sdpa(
    query: Array,
    key: Array,
    value: Array,
    start_pos: Any,
    attn_mask: Array | None,
    drpout_p: float,
    is_causal: bool,
    scale: float | None,
    ctx: Context,
) -> Array:
    seen = spans(query, key, start_pos, attn_mask, is_causal, ctx)
    return attention(ctx.machine, query, key, value, attn_mask, scale=scale, by_position=(True,) * 4, spans=seen)
