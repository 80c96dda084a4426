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
    if attn_mask is not None and attn_mask.dtype == bool and not fills:
        attn_mask = jnp.where(attn_mask, 0, jnp.asarray(-jnp.inf, query.dtype))
    scores = masked_scores(query, key, ctx, attn_mask, is_causal, scale, enable_gqa)
    maximum = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
    weights = jnp.exp(scores - maximum)
    total = weights.sum(-1, keepdims=True)
    if dropout_p:
        weights = jnp.where(keep_mask(weights.shape, dropout_p, ctx), weights / (1 - dropout_p or 1), 0)
    return cast(
        per_group(accumulate, weights, widen(value), enable_gqa, ctx) / jnp.where(total == 0, int(safe), total),
        query.dtype,
    )


@kernel("exjax.attention")
def spelled_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None, scale: float, safe: bool, ctx: Context
) -> Array:
    """Its bool mask stands for the model's `masked_fill`."""
    return attention(query, key, value, ctx, attn_mask, scale=scale, safe=safe, fills=True)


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
