"""Scaled dot-product attention."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.matmul import accumulate
from exjax_kernels.xla.nn.dropout import keep_mask

_FEW_QUERIES = 16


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
    """A row that is wholly masked gives zeros, as in PyTorch's op; unless `safe`, NaN, as a plain softmax does.

    PyTorch's op adds -inf where a bool mask hides a score, so a NaN stays. With `fills`, -inf replaces the score.
    """
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    right = 0 if is_causal else None
    return attend(query, key, value, attn_mask, scale, safe, ctx, fills, right=right, dropout_p=dropout_p)


@kernel("exjax.attention")
def attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    scale: float,
    safe: bool,
    ctx: Context,
    fills: bool = True,
    left: int | None = None,
    right: int | None = None,
    query_segments: Array | None = None,
    key_segments: Array | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """Query `i` sees the keys from `i - left` to `i + right` that are of its segment."""
    if attn_mask is not None and attn_mask.dtype == bool and not fills:
        attn_mask = jnp.where(attn_mask, 0, jnp.asarray(-jnp.inf, query.dtype))
    scores = per_group(_scores, widen(query) * scale, widen(key), _is_grouped(query, key), ctx)
    if softcap:
        scores = jnp.tanh(scores / softcap) * softcap
    ahead = jnp.arange(scores.shape[-1]) - jnp.arange(scores.shape[-2])[:, None]
    if left is not None:
        scores = jnp.where(ahead >= -left, scores, -jnp.inf)
    if right is not None:
        scores = jnp.where(ahead <= right, scores, -jnp.inf)
    if query_segments is not None and key_segments is not None:
        scores = jnp.where(query_segments[:, None, :, None] == key_segments[:, None, None], scores, -jnp.inf)
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == bool else scores + widen(attn_mask)
    maximum = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    maximum = lax.stop_gradient(maximum if sinks is None else jnp.maximum(maximum, sinks.reshape(-1, 1, 1)))
    weights = jnp.exp(scores - maximum)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks.reshape(-1, 1, 1) - maximum)
    if dropout_p:
        weights = jnp.where(keep_mask(weights.shape, dropout_p, ctx), weights / (1 - dropout_p or 1), 0)
    sums = per_group(accumulate, weights, widen(value), _is_grouped(query, value), ctx)
    return cast(sums / jnp.where(total == 0, int(safe), total), query.dtype)


def _is_grouped(query: Array, other: Array) -> bool:
    return min(query.ndim, other.ndim) > 2 and query.shape[-3] != 1 and other.shape[-3] != 1


def masked_scores(
    query: Array, key: Array, ctx: Context, mask: Array | None, is_causal: bool, scale: float | None, grouped: bool
) -> Array:
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    scores = per_group(_scores, widen(query) * scale, widen(key), grouped, ctx)
    if is_causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + widen(mask)
    return scores


def _scores(query: Array, key: Array, ctx: Context) -> Array:
    # XLA copies the operand that is transposed. In a step of decoding, the keys are a whole cache and the queries few.
    if isinstance(query.shape[-2], int) and query.shape[-2] <= _FEW_QUERIES:
        return accumulate(key, query.mT, ctx).mT
    return accumulate(query, key.mT, ctx)


def per_group(
    product: Callable[[Array, Array, Context], Array], a: Array, b: Array, grouped: bool, ctx: Context
) -> Array:
    """Heads of `a` that share a head of `b` become more rows of one product, so `b` is never repeated."""
    if not grouped or a.shape[-3] == b.shape[-3]:
        return product(a, b, ctx)
    *batch, heads, rows, width = a.shape
    result = product(a.reshape(*batch, b.shape[-3], heads // b.shape[-3] * rows, width), b, ctx)
    return result.reshape(*result.shape[:-3], heads, rows, result.shape[-1])
