"""Scaled dot-product attention. Past a modest size, it is computed a block of scores at a time."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.registry import kernel
from exjax_kernels.xla.nn.blockwise.grid import Cut, Grid, is_at_most
from exjax_kernels.xla.nn.blockwise.scores import Attention, Operands, group_size
from exjax_kernels.xla.nn.blockwise.softmax import Attended, attended
from exjax_kernels.xla.nn.dropout import row_seeds

_FEW_HEADS = 4
# An accelerator multiplies whole tiles of this many rows.
_TILE = 64


@kernel("aten.scaled_dot_product_attention.default")
def attention(
    query: Array,
    key: Array,
    value: Array,
    ctx: Context,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    safe: bool = True,
    fills: bool = False,
) -> Array:
    """The shapes show whether queries are grouped."""
    right = 0 if is_causal else None
    return attend(query, key, value, attn_mask, scale, safe, ctx, fills, right=right, dropout_p=dropout_p)


@kernel("exjax.attention")
def attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    scale: float | None,
    safe: bool,
    ctx: Context,
    fills: bool = True,
    **options: Any,
) -> Array:
    """`attend_with_totals` has the options."""
    return attend_with_totals(query, key, value, attn_mask, scale, safe, ctx, fills, **options).result


def attend_with_totals(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    scale: float | None,
    safe: bool,
    ctx: Context,
    fills: bool = True,
    *,
    left: int | None = None,
    right: int | None = None,
    query_segments: Array | None = None,
    key_segments: Array | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Array | None = None,
    seeds: Array | None = None,
) -> Attended:
    """Query `i` sees those of the keys from `i - left` to `i + right` that are of its segment.

    A row that is wholly masked gives zeros, as in PyTorch's op; unless `safe`, NaN, as a plain softmax does.
    PyTorch's op adds -inf where a bool mask hides a score, so a NaN stays. With `fills`, -inf replaces the score, as
    in a model's `masked_fill`. A head's sink is a score with no value. `seeds` are for a caller that has drawn
    the dropout's `row_seeds` itself.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    x = Operands(query, key, value, 1 + lax.iota(np.int32, queries)[:, None], 1 + lax.iota(np.int32, keys)[None])
    if attn_mask is not None:
        x = x._replace(mask=jnp.atleast_2d(attn_mask))
    if query_segments is not None and key_segments is not None:
        x = x._replace(query_segments=query_segments[:, None, :, None], key_segments=key_segments[:, None, None, :])
    if dropout_p:
        x = x._replace(seeds=row_seeds(_rows(query, key), ctx) if seeds is None else seeds)
    grid = _grid(query, key, left, right, ctx)
    scale = default_scale(query) if scale is None else scale
    if isinstance(scale, Array):
        x, scale = x._replace(scale=scale), None
    else:
        scale = float(scale)
    safe = safe or keys == 0  # a softmax of no scores has no NaN
    options = Attention(grid, scale, safe, fills, dropout_p, softcap, ctx.platform, ctx.precision)
    return attended(options, x, None if sinks is None else sinks.reshape(-1, 1, 1))


def _rows(query: Array, key: Array) -> tuple[int, ...]:
    """The scores' shape, less the keys."""
    batch = key.shape[:-2] if group_size(query, key) == 1 else (*key.shape[:-3], 1)
    return jnp.broadcast_shapes(query.shape[:-1], (*batch, 1))


def default_scale(query: Array) -> float:
    return max(query.shape[-1], 1) ** -0.5


def block_side(query: Array, ctx: Context) -> int:
    """The queries and the keys of a block. An accelerator needs millions of scores at a time to be busy."""
    has_few_heads = is_at_most(math.prod(query.shape[:-2]), _FEW_HEADS)
    return 1024 if has_few_heads and ctx.platform != "cpu" else 512


def _grid(query: Array, key: Array, left: int | None, right: int | None, ctx: Context) -> Grid:
    """The scores of a few queries or keys are no larger than the operands. So a step of decoding has no loop."""
    queries, keys, side = query.shape[-2], key.shape[-2], block_side(query, ctx)
    left = None if left is None or is_at_most(queries - 1, left) else left
    right = None if right is None or is_at_most(keys - 1, right) else right
    # On a CPU, blocks that are all seen pay for their loop only from four on.
    most = 4 * side**2 - 1 if ctx.platform == "cpu" and left is None and right is None else side**2
    if is_at_most(queries, side // 4) or is_at_most(keys, side // 4) or is_at_most(queries * keys, most):
        return Grid(Cut(queries, queries, 1), Cut(keys, keys, 1), left, right)
    multiple = 1 if ctx.platform == "cpu" else _TILE
    return Grid(Cut.evenly(queries, side, multiple), Cut.evenly(keys, side, multiple), left, right)
