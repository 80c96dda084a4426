"""The backends that PyTorch chooses among for attention: flash, memory-efficient, cuDNN's and the CPU's own.

They compute the same. They differ in their side results, and in where a causal mask starts.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax_ir.errors import UnsupportedError
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.matmul import accumulate
from exjax_kernels.xla.nn.attention import attention, masked_scores, per_group
from exjax_kernels.xla.nn.dropout import native_dropout
from exjax_kernels.xla.nn.softmax import safe_softmax
from exjax_kernels.xla.scratch import recorded_types, with_scratch
from exjax_kernels.xla.spellings import renamed

_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2


def _band(query: Array, key: Array, before: int | None, after: int | None) -> Array | None:
    """Which keys each query sees, when the last query is level with the last key. A negative reach has no limit."""
    before, after = (None if reach is None or reach < 0 else reach for reach in (before, after))
    if before is None and after is None:
        return None
    queries, keys = query.shape[-2], key.shape[-2]
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None] - (keys - queries)
    return (ahead >= -(keys if before is None else before)) & (ahead <= (queries if after is None else after))


def _attend(
    query: Array,
    key: Array,
    value: Array,
    ctx: Context,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Array, Array]:
    """The result, and the logarithm of each row's sum in the shape that the export has for it."""
    sums = jax.nn.logsumexp(masked_scores(query, key, ctx, mask, is_causal, scale, True), -1)
    sums = jax.lax.stop_gradient(jnp.where(jnp.isneginf(sums), 0, sums))
    recorded = recorded_types(ctx)[1]
    assert isinstance(recorded, TensorType)
    if recorded.rank > sums.ndim:
        sums = sums[..., None]
    elif isinstance(length := recorded.shape[-1], int):  # memory-efficient attention pads them, or leaves them out
        sums = jnp.pad(sums, [(0, 0), (0, 0), (0, length)], constant_values=jnp.inf)[..., :length]
    elif "efficient" in (ctx.node.op if ctx.node else ""):
        sums = jnp.pad(sums, [(0, 0), (0, 0), (0, -sums.shape[-1] % 32)], constant_values=jnp.inf)
    return attention(query, key, value, ctx, mask, dropout_p, is_causal, scale, True), cast(sums, recorded.dtype)


@kernel("aten._scaled_dot_product_flash_attention_for_cpu.default")
@kernel("aten._scaled_dot_product_efficient_attention.default", "aten._scaled_dot_product_cudnn_attention.default")
@kernel("aten._scaled_dot_product_fused_attention_overrideable.default")
def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    ctx: Context,
    attn_mask: Array | None = None,
    attn_bias: Array | None = None,
    compute_log_sumexp: bool = True,
) -> list[Any]:
    """The ops with more than four results give the lengths as their fifth and sixth."""
    mask = attn_mask if attn_bias is None else attn_bias
    results = _attend(query, key, value, ctx, mask, dropout_p, is_causal, scale)
    return with_scratch(ctx, *results, None, None, query.shape[-2], key.shape[-2])


@kernel("aten._scaled_dot_product_flash_attention.default")
def flash_attention(
    query: Array, key: Array, value: Array, dropout_p: float, is_causal: bool, scale: float | None, ctx: Context
) -> list[Any]:
    mask = _band(query, key, None, 0 if is_causal else None)
    return fused_attention(query, key, value, dropout_p, False, scale, ctx, mask)


def _by_head(*tensors: Array, starts: Array | None) -> list[Array]:
    """The two ops below have the positions before the heads."""
    if starts is not None:
        raise UnsupportedError("sequences that are packed into one are not supported; pad them, and pass a mask")
    return [tensor.swapaxes(1, 2) for tensor in tensors]


@kernel("aten._flash_attention_forward.default")
def flash_attention_forward(
    query: Array,
    key: Array,
    value: Array,
    cum_seq_q: Array | None,
    cum_seq_k: Array | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
    ctx: Context,
) -> list[Any]:
    query, key, value = _by_head(query, key, value, starts=cum_seq_q)
    mask = _band(query, key, window_size_left, 0 if is_causal else window_size_right)
    output, sums = _attend(query, key, value, ctx, mask, dropout_p, False, scale)
    return with_scratch(ctx, output.swapaxes(1, 2), sums)


@kernel("aten._efficient_attention_forward.default")
def efficient_attention_forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool,
    scale: float | None,
    ctx: Context,
) -> list[Any]:
    query, key, value = _by_head(query, key, value, starts=cu_seqlens_q)
    if (seen := _band(query, key, None, 0 if custom_mask_type == _FROM_BOTTOM_RIGHT else None)) is not None:
        bias = seen if bias is None else jnp.where(seen, bias, -jnp.inf)
    output, sums = _attend(query, key, value, ctx, bias, dropout_p, custom_mask_type == _FROM_TOP_LEFT, scale)
    return with_scratch(ctx, output.swapaxes(1, 2), sums, None, None, query.shape[-2], key.shape[-2])


@kernel("aten._scaled_dot_product_attention_math.default", "aten._scaled_dot_product_attention_math_for_mps.default")
def attention_and_weights(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    ctx: Context,
) -> tuple[Array, Array]:
    mask = None if attn_mask is None else cast(attn_mask, widen(query).dtype)  # here even bools are added
    weights = safe_softmax(masked_scores(query, key, ctx, mask, is_causal, scale, enable_gqa), -1)
    weights = native_dropout(weights, dropout_p, True, ctx)[0]
    return cast(per_group(accumulate, weights, widen(value), enable_gqa, ctx), query.dtype), cast(weights, query.dtype)


@kernel("aten._scaled_dot_product_flash_attention_for_cpu_backward.default")
@kernel("aten._scaled_dot_product_cudnn_attention_backward.default")
def attention_backward(
    grad_out: Array,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    ctx: Context,
    attn_mask: Array | None = None,
    attn_bias: Array | None = None,
    grad_input_mask: tuple[bool, ...] | None = None,
    **_: Any,
) -> list[Any]:
    """Only an op with a `grad_input_mask` has a fourth result, the gradient of the bias."""
    if dropout_p:
        raise UnsupportedError("a fused backward pass cannot repeat its dropout; trace it with SDPBackend.MATH")

    def forward(query: Array, key: Array, value: Array, mask: Array | None) -> Array:
        return attention(query, key, value, ctx, mask, is_causal=is_causal, scale=scale, enable_gqa=True)

    mask = attn_mask if attn_bias is None else attn_bias
    *gradients, for_bias = jax.vjp(forward, query, key, value, mask)[1](grad_out)
    return gradients if grad_input_mask is None else [*gradients, for_bias if grad_input_mask[3] else None]


kernel("aten._scaled_dot_product_efficient_attention_backward.default")(
    renamed(attention_backward, grad_out_="grad_out")
)


@kernel("aten._scaled_dot_product_flash_attention_backward.default")
def flash_attention_backward(query: Array, key: Array, is_causal: bool, ctx: Context, **args: Any) -> list[Any]:
    mask = _band(query, key, None, 0 if is_causal else None)
    return attention_backward(query=query, key=key, is_causal=False, attn_mask=mask, ctx=ctx, **args)
