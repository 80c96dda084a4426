"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.ops.matmul import accumulate
from exjax_kernels.registry import kernel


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
) -> Array:
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    scores = _grouped_product(widen(query) * scale, widen(key).mT, enable_gqa, ctx)
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == bool else scores + widen(attn_mask)
    # A row that is wholly masked gives zeros, as in PyTorch, not NaN.
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    if dropout_p:
        kept = jax.random.bernoulli(ctx.next_key(), 1 - dropout_p, weights.shape)
        weights = jnp.where(kept, weights / (1 - dropout_p or 1), 0)
    return cast(_grouped_product(weights, widen(value), enable_gqa, ctx) / jnp.where(total == 0, 1, total), query.dtype)


def _grouped_product(a: Array, b: Array, grouped: bool, ctx: Context) -> Array:
    """Heads of `a` that share a head of `b` become more rows of one product, so `b` is never repeated."""
    if not grouped or a.shape[-3] == b.shape[-3]:
        return accumulate(a, b, ctx)
    *batch, heads, rows, width = a.shape
    product = accumulate(a.reshape(*batch, b.shape[-3], heads // b.shape[-3] * rows, width), b, ctx)
    return product.reshape(*product.shape[:-3], heads, rows, b.shape[-1])
