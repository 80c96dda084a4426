"""ExecuTorch's ops for Llama's cache and attention, on [batch, positions, heads, width].

`start_pos` is a number or an array. An op that writes caches gives their new values after its own result.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import checked
from exjax_kernels.xla.nn.cache import cached_attention


def _check_fits(start_pos: Any, count: int, length: int, ctx: Context) -> None:
    fits = (start_pos >= 0) & (start_pos + count <= length)
    ctx.check(fits, f"{count} tokens from position {{}} on do not fit in a cache of {length}", start_pos)


@kernel("llama.update_cache.default")
def update_cache(value: Array, cache: Array, start_pos: Any, ctx: Context) -> tuple[Array, Array]:
    """The op's own result means nothing."""
    _check_fits(start_pos, value.shape[1], cache.shape[1], ctx)
    return jnp.zeros(1, cache.dtype), lax.dynamic_update_slice_in_dim(cache, value, start_pos, 1)


@kernel("llama.update_cache_with_indices.default")
def update_cache_with_indices(
    value: Array, cache: Array, start_pos: Any, indices: Array, ctx: Context
) -> tuple[Array, Array]:
    rows, positions = jnp.arange(cache.shape[0])[:, None], checked(indices, cache.shape[1], ctx, what="a cache of")
    return jnp.zeros(1, cache.dtype), jnp.asarray(cache).at[rows, positions].set(value, mode="drop")


def spans(
    query: Array, key: Array, start_pos: Any, attn_mask: Array | None, is_causal: bool, ctx: Context
) -> tuple[Array, Array]:
    """The first key that each query sees, and the one after its last. A mask alone speaks for the whole cache."""
    count, length = query.shape[1], key.shape[1]
    if attn_mask is None:
        _check_fits(start_pos, count, length, ctx)
        stop = start_pos + (jnp.arange(1, count + 1) if is_causal else jnp.full(count, count))
    else:
        ctx.check(not is_causal, "attn_mask and is_causal cannot both be set")
        stop = jnp.full(count, length)
    return jnp.zeros((1, 1), stop.dtype), stop[None]


@kernel("llama.custom_sdpa.default")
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
    """ExecuTorch ignores the dropout."""
    first, stop = spans(query, key, start_pos, attn_mask, is_causal, ctx)
    by_head = {name: x.swapaxes(1, 2) for name, x in {"query": query, "key": key, "value": value}.items()}
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    options = {"first": first, "stop": stop, "bias": attn_mask, "scale": scale, "softcap": None, "sinks": None}
    return cached_attention(ctx, **by_head, **options).swapaxes(1, 2)


@kernel("llama.sdpa_with_kv_cache.default")
def sdpa_with_kv_cache(
    key: Array, value: Array, key_cache: Array, value_cache: Array, seq_len: int, ctx: Context, **rest: Any
) -> tuple[Array, Array, Array]:
    keys = update_cache(key, key_cache, rest["start_pos"], ctx)[1]
    values = update_cache(value, value_cache, rest["start_pos"], ctx)[1]
    return custom_sdpa(key=keys, value=values, ctx=ctx, **rest), keys, values


@kernel("llama.custom_quantized_sdpa.default")
def custom_quantized_sdpa(is_seq_at_dim_2: bool, ctx: Context, **arguments: Any) -> Array:
    """Each token of each head has a scale and a zero point."""

    def by_position(x: Array) -> Array:
        return x.swapaxes(1, 2) if is_seq_at_dim_2 else x

    for name in ("query", "key", "value"):
        zero_points, scales = (arguments.pop(f"{name[0]}_{part}") for part in ("zero_points", "scales"))
        arguments[name] = by_position((cast(arguments[name], np.float32) - zero_points) * scales)
    return by_position(custom_sdpa(ctx=ctx, **arguments))
