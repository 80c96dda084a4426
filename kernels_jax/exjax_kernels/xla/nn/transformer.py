"""The fast path that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take when no gradient is needed."""

import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar, cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.matmul import addmm, linear, matmul
from exjax_kernels.xla.nn.attention import attend
from exjax_kernels.xla.nn.normalization import layer_norm
from exjax_kernels.xla.nn.softmax import softmax
from exjax_kernels.xla.pointwise.activations import gelu, relu

_PADDING_MASK = 1


@kernel("aten._masked_softmax.default")
def masked_softmax(self: Array, mask: Array, dim: int | None, mask_type: int | None) -> Array:
    """What is true in the mask is left out. A row that is wholly masked gives NaN."""
    return softmax(jnp.where(_hidden(mask, mask_type, self.ndim), -jnp.inf, self), -1 if dim is None else dim)


def _hidden(mask: Array, mask_type: int | None, rank: int) -> Array:
    is_padding = mask_type == _PADDING_MASK and (mask.ndim, rank) == (2, 4)
    return cast(mask[:, None, None] if is_padding else mask, bool)


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


@kernel("aten._native_multi_head_attention.default")
def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    embed_dim: int,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Array | None,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
    ctx: Context,
) -> tuple[Array, Array]:
    layers = zip((query, key, value), jnp.split(qkv_weight, 3), jnp.split(qkv_bias, 3))
    q, k, v = (_heads(linear(*layer, ctx), num_head) for layer in layers)
    scale = (embed_dim // num_head) ** -0.5
    if need_weights:
        scores = product(jnp.matmul, q, k.mT, ctx, scale=scale)
        weights = softmax(scores, -1) if mask is None else masked_softmax(scores, mask, -1, mask_type)
        mixed, shown = matmul(cast(weights, v.dtype), v, ctx), weights.mean(1) if average_attn_weights else weights
    else:
        seen = None if mask is None else ~_hidden(mask, mask_type, q.ndim)
        mixed, shown = attend(q, k, v, seen, scale, False, ctx), jnp.zeros(0)
    return linear(mixed.swapaxes(1, 2).reshape(query.shape), proj_weight, proj_bias, ctx), cast(shown, query.dtype)


@kernel("aten._addmm_activation.default")
def addmm_activation(
    self: Array, mat1: Array, mat2: Array, beta: Scalar, alpha: Scalar, use_gelu: bool, ctx: Context
) -> Array:
    return (gelu if use_gelu else relu)(addmm(self, mat1, mat2, ctx, beta, alpha))


@kernel("aten._transformer_encoder_layer_fwd.default")
def encoder_layer(
    src: Array,
    embed_dim: int,
    num_heads: int,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    mask: Array | None,
    mask_type: int | None,
    ctx: Context,
    **weights: Array,
) -> Array:
    def pair(layer: str, suffix: str = "") -> tuple[Array, Array]:
        return weights[f"{layer}_weight{suffix}"], weights[f"{layer}_bias{suffix}"]

    def attention(x: Array) -> Array:
        layers = *pair("qkv"), *pair("proj")
        return multi_head_attention(x, x, x, embed_dim, num_heads, *layers, mask, False, False, mask_type, ctx)[0]

    def feed_forward(x: Array) -> Array:
        return linear((gelu if use_gelu else relu)(linear(x, *pair("ffn", "_1"), ctx)), *pair("ffn", "_2"), ctx)

    x = src
    for block, suffix in [(attention, "_1"), (feed_forward, "_2")]:
        norm = (embed_dim,), *pair("norm", suffix), eps
        x = x + block(layer_norm(x, *norm)) if norm_first else layer_norm(x + block(x), *norm)
    return x
