"""Attention to a long cache by cuDNN, which reads only as much of each row as is filled.

cuDNN reads whole tiles, and a NaN past a row's end would reach the result. So it reads the cache in place up to the
last whole block, and then a copy of the rest with zeros after it. The parts are joined by their logsumexps.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.gpu import cudnn
from exjax.backends.gpu.partitioning import by_rows_and_heads
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.dtypes import widen
from exjax_kernels.primitive import Gradients, Wanted
from exjax_kernels.xla.nn.cache import CachedAttention, cached_attention

_BLOCK = 256  # a multiple of cuDNN's tiles
_LEAST_SIZE = 2**21  # of the keys and the scores together. Fewer are read in less time than a further call takes
_PARTS = 256  # that keep a GPU's processors busy


def suits_cache(node: Node) -> bool:
    return cudnn.may_serve(node) and node.args["bias"] is None


def cudnn_cached_attention(ctx: Context, **arguments: Any) -> Array:
    query, key, value, first, stop, _, scale, _, sinks = CachedAttention(**arguments)
    if not _is_worthwhile(query, key, value):
        return cached_attention(ctx, **arguments)
    first, stop = (jnp.clip(bound, 0, key.shape[2]).astype(np.int32)[:, None] for bound in (first, stop))
    sinks = None if sinks is None else sinks.reshape(1, -1)
    return Decoding(ctx.platform, ctx.precision, scale)(query, key, value, first, stop, sinks)


def _is_worthwhile(query: Array, key: Array, value: Array) -> bool:
    """To pad a cache would be to copy it."""
    if not cudnn.takes_shapes(query, key, value) or key.shape != value.shape:
        return False
    capacity, width = key.shape[2:]
    is_long = capacity > _BLOCK and key.size + math.prod(query.shape[:3]) * capacity > _LEAST_SIZE
    return is_long and capacity % cudnn.ALIGNMENT == 0 and width % cudnn.ALIGNMENT == 0


@dataclass(frozen=True)
class Decoding(cudnn.CudnnLayer):
    """Its inputs are queries, keys, values, `first` and `stop` with a dim for heads, and sinks as [1, heads]."""

    scale: float

    def plain(self, *inputs: Any) -> Array:
        return cached_attention(self.ctx, **self._attention(*inputs)._asdict())

    def forward(self, *inputs: Any) -> Array:
        return by_rows_and_heads(lambda *inputs: [_attend(self._attention(*inputs))], *inputs)[0]

    def backward(self, wanted: Wanted, *arrays: Any) -> Gradients:
        return [None] * len(wanted)

    def _attention(self, query: Array, key: Array, value: Array, first: Any, stop: Any, sinks: Any) -> CachedAttention:
        return CachedAttention(query, key, value, first[:, 0], stop[:, 0], None, self.scale, None, sinks)


def _attend(attention: CachedAttention) -> Array:
    key, value, filled = attention.key, attention.value, attention.filled[:, None]
    capacity, whole = key.shape[2], filled // _BLOCK * _BLOCK

    at = jnp.arange(capacity, dtype=np.int32)[None]
    in_place = _in_parts(attention, key, value, at, at < whole, whole, _count_parts(attention))

    at = jnp.minimum(whole, capacity - _BLOCK) + jnp.arange(_BLOCK, dtype=np.int32)
    key, value = (jnp.where((at < filled)[:, None, :, None], _block(x, at[:, 0]), 0) for x in (key, value))
    rest = _in_parts(attention, key, value, at, at >= whole, jnp.full_like(whole, _BLOCK), 1)

    logsumexps, results = (jnp.concatenate(pair, 3) for pair in zip(in_place, rest))
    weights, softmax = attention.begin().weigh(logsumexps)
    return attention.finish(softmax.plus((weights[..., None] * widen(results)).sum(3)))


def _block(cache: Array, starts: Array) -> Array:
    return jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, _BLOCK, 1))(cache, starts)


def _count_parts(attention: CachedAttention) -> int:
    """One query of a few rows would leave most of the GPU idle, unless each row's keys are read in several parts."""
    batch, heads, capacity, _ = attention.key.shape
    if attention.query.shape[2] > 1 or capacity % _BLOCK:
        return 1
    most = max(_PARTS // (batch * heads), 1)
    return max(count for count in range(1, most + 1) if capacity // _BLOCK % count == 0)


def _in_parts(
    attention: CachedAttention, key: Array, value: Array, at: Array, is_read: Array, length: Array, parts: int
) -> tuple[Array, Array]:
    """The logsumexps, as [batch, heads, queries, parts], and the results, with a further dim for the width.

    `at` and `is_read` are [batch or 1, keys], and no key from `length` on is read. To cuDNN each part of each head of
    the keys is a row with one head, so that they lie as it takes them.
    """
    batch, heads, queries, width = attention.query.shape
    shared, size = key.shape[1], key.shape[2] // parts
    group, rows = heads // shared, (batch, shared, parts)

    def by_row(array: Array) -> Array:
        return jnp.broadcast_to(array, (*rows, *array.shape[3:])).reshape(-1, *array.shape[3:])

    first, stop = attention.first[..., None], attention.stop[..., None]
    shown = is_read[:, None] & (at[:, None] >= first) & (at[:, None] < stop)
    shown = jnp.broadcast_to(shown, (batch, queries, parts * size)).reshape(batch, queries, parts, size).swapaxes(1, 2)
    sees = shown.any(3)
    lengths = jnp.where(sees.any(2), jnp.clip(length - size * jnp.arange(parts), 1, size), 1).astype(np.int32)

    query = attention.query.reshape(batch, shared, 1, group, queries, width)
    # The heads that share their keys become the queries of one head, if each has only one: the keys are then read once.
    query = by_row(query if queries == 1 else query.swapaxes(3, 4))
    count, room = query.shape[1], cudnn.aligned(query.shape[1], 2)
    bias = jnp.where(shown, 0, cudnn.hidden_bias(key.dtype)).astype(key.dtype)
    bias = cudnn.padded(jnp.broadcast_to(bias, (batch, parts, count, size)), 2, room)[:, None, :, None]
    bias = bias[0, 0] if batch == parts == 1 else by_row(bias)

    call = cudnn.attention(
        scale=attention.scale,
        query_seq_lengths=jnp.full(len(query), count, np.int32),
        key_value_seq_lengths=by_row(lengths[:, None]),
    )
    key, value = (array.reshape(-1, size, 1, width) for array in (key, value))
    result, logsumexp = cudnn.with_logsumexp(call, cudnn.padded(query, 1, room), key, value, bias)

    def by_head(array: Array, otherwise: float) -> Array:
        """From [rows, cuDNN's heads, cuDNN's queries, some]."""
        array = array[:, :, :count].reshape(*rows, group, queries, -1)
        array = jnp.where(sees[:, None, :, None, :, None], array, otherwise)
        return jnp.moveaxis(array, 2, 4).reshape(batch, heads, queries, parts, -1)

    return by_head(logsumexp[..., None], -jnp.inf)[..., 0], by_head(result.swapaxes(1, 2), 0)
