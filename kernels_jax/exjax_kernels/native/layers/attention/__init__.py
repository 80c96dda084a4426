"""Scaled dot-product attention in one kernel, so that the scores never leave the cache."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.native.layers.attention.attention_kernel import HIDDEN, HeadLayout
from exjax_kernels.native.layers.attention.few_queries import RowAttention
from exjax_kernels.native.layers.attention.many_queries import PanelAttention
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


def attention(
    cpu: Cpu,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    safe: bool = True,
    fills: bool = False,
    by_position: tuple[bool, ...] = (False, False, False, False),
    spans: tuple[Array, Array] | None = None,
    segments: tuple[Array, Array] | None = None,
    softcap: float | None = None,
) -> Array:
    """softmax(scale · query · keyᵀ + mask) · value, as in PyTorch.

    Arrays are [B, H, S, D], or [B, S, H, D] where `by_position` says so, for the query, key, value and result in turn.
    The key and the value may have a divisor of the query's heads, a batch of one, and a half type. The mask broadcasts
    to [B, H, queries, keys]. A bool mask adds -inf to a score, or with `fills` replaces it. Values that `is_causal`
    hides may be skipped, even if they are NaN.

    With `spans`, which broadcast to [B, queries], a query sees the keys from the first up to the second, and keys that
    no query sees cost nothing. With `segments`, of [B or 1, queries] and [B or 1, keys], it sees only the keys of its
    own. With `softcap`, scores pass through a tanh of that height before the mask.
    """
    q, k, v = (HeadLayout.of(x.shape, flag) for x, flag in zip((query, key, value), by_position))
    result = HeadLayout(q.batch, q.heads, q.length, v.width, by_position[3])
    if (k.width, k.length) != (q.width, v.length) or not (k.serves(q) and v.serves(q)):
        raise ValueError(f"A query {query.shape}, a key {key.shape} and a value {value.shape} do not fit together")
    if 0 in (*result.shape, k.length):
        return jnp.zeros(result.shape, np.float32)
    masks, is_bool = [], mask is not None and mask.dtype == bool
    if mask is not None:
        scores = (q.batch, q.heads, q.length, k.length)
        if np.broadcast_shapes(mask.shape, scores) != scores:
            raise ValueError(f"A mask {mask.shape} does not broadcast to the scores {scores}")
        mask = jnp.where(mask, np.float32(0), np.float32(HIDDEN)) if is_bool else mask
        masks = [jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, 1, k.length)))]
    scale = max(q.width, 1) ** -0.5 if scale is None else float(scale)
    bounds = [jnp.broadcast_to(bound, (q.batch, q.length)).astype(np.int32) for bound in spans or ()]
    kind = RowAttention if 2 * q.length <= cpu.lanes else PanelAttention  # most of a panel's lanes would idle
    kernel = kind(
        q,
        k,
        v,
        result,
        mask=HeadLayout.of(masks[0].shape) if masks else None,
        mask_is_bool=is_bool,
        fills=is_bool and fills,
        is_causal=bool(is_causal),
        scale=scale,
        safe=bool(safe),
        has_spans=bool(spans),
        has_segments=bool(segments),
        softcap=float(softcap or 0),
        cache_dtype=key.dtype,
        cpu=cpu,
    )
    return launch(kernel, query, key, value, *masks, *bounds, *(as_int32(q.batch, *segments) if segments else ()))[0]


def as_int32(batch: int, *segments: Array) -> list[Array]:
    """Segments for each item of the batch. Wider integers give way to their ranks, which are equal where they are."""
    if max(x.dtype.itemsize for x in segments) > 4:
        ordered = jnp.sort(jnp.concatenate([x.ravel() for x in segments]))
        segments = tuple(jnp.searchsorted(ordered, x) for x in segments)
    return [jnp.broadcast_to(x.astype(np.int32), (batch, x.shape[1])) for x in segments]
