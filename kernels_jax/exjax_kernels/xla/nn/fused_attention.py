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
from exjax_kernels.xla.nn.attention import attend, attend_with_totals, attention, default_scale
from exjax_kernels.xla.nn.blockwise.scores import scaled_scores, weighted_sums
from exjax_kernels.xla.nn.dropout import native_dropout
from exjax_kernels.xla.nn.softmax import safe_softmax
from exjax_kernels.xla.scratch import recorded_types, with_scratch
from exjax_kernels.xla.spellings import renamed

_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2


def _from_bottom_right(query: Array, key: Array, before: int | None, after: int | None) -> dict[str, Any]:
    """The bounds of `attend`, when the last query is level with the last key. A negative reach has no limit."""
    shift = key.shape[-2] - query.shape[-2]
    left = None if before is None or before < 0 else before - shift
    return {"left": left, "right": None if after is None or after < 0 else after + shift}


def _attend(
    query: Array, key: Array, value: Array, mask: Array | None, scale: float | None, ctx: Context, **options: Any
) -> tuple[Array, Array]:
    """The result, and the logarithm of each row's sum in the shape that the export has for it."""
    result, maximum, total = attend_with_totals(query, key, value, mask, scale, True, ctx, False, **options)
    sums = jax.lax.stop_gradient(jnp.where(total == 0, 0, maximum + jnp.log(total)))[..., 0]
    recorded = recorded_types(ctx)[1]
    assert isinstance(recorded, TensorType)
    if recorded.rank > sums.ndim:
        sums = sums[..., None]
    elif isinstance(length := recorded.shape[-1], int):  # memory-efficient attention pads them, or leaves them out
        sums = jnp.pad(sums, [(0, 0), (0, 0), (0, length)], constant_values=jnp.inf)[..., :length]
    elif "efficient" in (ctx.node.op if ctx.node else ""):
        sums = jnp.pad(sums, [(0, 0), (0, 0), (0, -sums.shape[-1] % 32)], constant_values=jnp.inf)
    return result, cast(sums, recorded.dtype)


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
    results = _attend(query, key, value, mask, scale, ctx, right=0 if is_causal else None, dropout_p=dropout_p)
    return with_scratch(ctx, *results, None, None, query.shape[-2], key.shape[-2])


@kernel("aten._scaled_dot_product_flash_attention.default")
def flash_attention(
    query: Array, key: Array, value: Array, dropout_p: float, is_causal: bool, scale: float | None, ctx: Context
) -> list[Any]:
    bounds = _from_bottom_right(query, key, None, 0 if is_causal else None)
    results = _attend(query, key, value, None, scale, ctx, **bounds, dropout_p=dropout_p)
    return with_scratch(ctx, *results, None, None, query.shape[-2], key.shape[-2])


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
    bounds = _from_bottom_right(query, key, window_size_left, 0 if is_causal else window_size_right)
    output, sums = _attend(query, key, value, None, scale, ctx, **bounds, dropout_p=dropout_p)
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
    right = {_FROM_TOP_LEFT: 0, _FROM_BOTTOM_RIGHT: key.shape[-2] - query.shape[-2]}.get(custom_mask_type)
    output, sums = _attend(query, key, value, bias, scale, ctx, right=right, dropout_p=dropout_p)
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
    """Without dropout, the weights are computed only if something reads them."""
    mask = None if attn_mask is None else cast(attn_mask, widen(query).dtype)  # here even bools are added
    scores = scaled_scores(query, key, default_scale(query) if scale is None else scale, ctx)
    if is_causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf)
    weights = native_dropout(safe_softmax(scores if mask is None else scores + mask, -1), dropout_p, True, ctx)[0]
    if dropout_p:
        return cast(weighted_sums(weights, value, ctx), query.dtype), cast(weights, query.dtype)
    return attention(query, key, value, ctx, mask, is_causal=is_causal, scale=scale), cast(weights, query.dtype)


def _gradients(
    grad_out: Array,
    operands: tuple[Any, ...],
    mask: Array | None,
    dropout_p: float,
    scale: float | None,
    right: int | None,
    ctx: Context,
) -> list[Any]:
    """Of the `operands`: the query, the key and the value, and perhaps a bias in place of the constant `mask`."""
    if dropout_p:
        raise UnsupportedError("a fused backward pass cannot repeat its dropout; trace it with SDPBackend.MATH")

    def forward(query: Array, key: Array, value: Array, mask: Array | None = mask) -> Array:
        return attend(query, key, value, mask, scale, True, ctx, False, right=right)

    return list(jax.vjp(forward, *operands)[1](grad_out))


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
    mask, right = attn_mask if attn_bias is None else attn_bias, 0 if is_causal else None
    if grad_input_mask and grad_input_mask[3]:
        return _gradients(grad_out, (query, key, value, mask), None, dropout_p, scale, right, ctx)
    gradients = _gradients(grad_out, (query, key, value), mask, dropout_p, scale, right, ctx)
    return gradients if grad_input_mask is None else [*gradients, None]


kernel("aten._scaled_dot_product_efficient_attention_backward.default")(
    renamed(attention_backward, grad_out_="grad_out")
)


@kernel("aten._scaled_dot_product_flash_attention_backward.default")
def flash_attention_backward(
    grad_out: Array,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    ctx: Context,
    **_: Any,
) -> list[Any]:
    right = key.shape[-2] - query.shape[-2] if is_causal else None
    return _gradients(grad_out, (query, key, value), None, dropout_p, scale, right, ctx)
