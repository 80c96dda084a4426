"""Keys and values that are kept between calls, as [batch, heads, positions, width], and attention to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type, widen
from exjax_kernels.registry import Ability, kernel
from exjax_kernels.xla.linalg.matmul import accumulate, dot
from exjax_kernels.xla.nn.blockwise.grid import is_at_most

_BLOCK = 256
_FEW_QUERIES = 16
# Without a loop: the most blocks that one product reads, and the most that are read one after the other.
_MOST_BLOCKS, _MOST_TURNS = 16, 8


@kernel("exjax.update_cache")
def update_cache(cache: Array, new: Array, start: Array, ctx: Context) -> Array:
    """Each row of `new` goes to its own position."""
    check_fits(cache, new, start, ctx)
    # XLA would repeat the write inside each op that reads the result, and copy the whole cache for each repeat.
    return lax.optimization_barrier(_written(cache, new, start))


def check_fits(cache: Array, new: Array, start: Array, ctx: Context) -> None:
    fits = (start >= 0) & (start + new.shape[2] <= cache.shape[2])
    ctx.check(fits, "the tokens from position {} on do not fit in the cache", start)


def _written(cache: Array, new: Array, start: Array) -> Array:
    if isinstance(start.shape[0], int) and start.shape[0] == 1:
        return lax.dynamic_update_slice_in_dim(cache, new, start[0], 2, allow_negative_indices=False)
    dims = lax.ScatterDimensionNumbers(
        (1, 2, 3), (), (2,), operand_batching_dims=(0,), scatter_indices_batching_dims=(0,)
    )
    return lax.scatter(cache, start[:, None], new, dims, indices_are_sorted=True, unique_indices=True, mode="clip")


class Softmax(NamedTuple):
    """Of the keys so far: the running maximum, the total of the weights, and the sum of the weighted values."""

    maximum: Array
    total: Array
    sums: Array

    def weigh(self, scores: Array) -> tuple[Array, Softmax]:
        """The weights of further keys, and the softmax to whose sums their weighted values are to be added."""
        maximum = lax.stop_gradient(jnp.maximum(self.maximum, scores.max(-1, keepdims=True)))
        weights, factor = jnp.exp(scores - maximum), jnp.exp(self.maximum - maximum)
        return weights, Softmax(maximum, self.total * factor + weights.sum(-1, keepdims=True), self.sums * factor)

    def plus(self, sums: Array) -> Softmax:
        return self._replace(sums=self.sums + sums.reshape(self.sums.shape))


class CachedAttention(NamedTuple):
    """What lies past a row's filled part may be anything, and a weight of zero would not hide a NaN there."""

    query: Array
    key: Array
    value: Array
    first: Array
    stop: Array
    bias: Array | None
    scale: float
    softcap: float | None
    sinks: Array | None

    @property
    def filled(self) -> Array:
        """How many positions each row has, as [batch]."""
        return jnp.broadcast_to(jnp.clip(self.stop.max(1), 0, self.key.shape[2]), self.key.shape[:1]).astype(np.int32)

    def begin(self) -> Softmax:
        """A head's sink is a score with no value."""
        rows, dtype = self.query.shape[:3], compute_type(self.query.dtype)
        maximum = jnp.finfo(dtype).min if self.sinks is None else self.sinks.reshape(-1, 1, 1)
        total = jnp.full((*rows, 1), self.sinks is not None, dtype)
        return Softmax(jnp.full((*rows, 1), maximum, dtype), total, jnp.zeros((*rows, self.value.shape[3]), dtype))

    def add(self, so_far: Softmax, start: Any, count: int, fresh: Any, ctx: Context) -> Softmax:
        """Takes `count` keys from `start`, of which those before `fresh` have been taken already."""
        weights, softmax = so_far.weigh(self._scores(start, count, fresh, ctx))
        value = _operand(lax.dynamic_slice_in_dim(self.value, start, count, 2), ctx)
        value = jnp.where((start + jnp.arange(count))[:, None] < self.stop.max(1)[:, None, None, None], value, 0)
        return softmax.plus(accumulate(cast(self._grouped(weights), value.dtype), value, ctx))

    def add_blocks(self, so_far: Softmax, first: Any, stop: Any, ctx: Context) -> Softmax:
        """Takes the blocks that hold the keys from `first` up to `stop`, in a loop. The cache has more than one."""

        def step(block: Array, so_far: Softmax) -> Softmax:
            start = jnp.minimum(block * _BLOCK, self.key.shape[2] - _BLOCK)
            return self.add(so_far, start, _BLOCK, block * _BLOCK, ctx)

        return lax.fori_loop(first // _BLOCK, -(-stop // _BLOCK), step, so_far)

    def add_all(self, so_far: Softmax, ctx: Context) -> Softmax:
        """Reads the values where they lie, in blocks. Only the block in which a row ends is copied, to be masked."""
        batch, heads, capacity, width = self.value.shape
        count = max(count for count in range(1, _MOST_BLOCKS + 1) if capacity % count == 0)
        size = capacity // count
        weights, softmax = so_far.weigh(self._scores(0, capacity, 0, ctx))
        weights = cast(self._grouped(weights), self.value.dtype).reshape(batch, heads, -1, count, size).swapaxes(2, 3)
        value = self.value.reshape(batch, heads, count, size, width)
        filled = self.filled.reshape(batch, 1, 1, 1, 1)
        last = jnp.minimum(filled // size, count - 1)
        sums = jnp.where(jnp.arange(count)[:, None, None] < last, accumulate(weights, value, ctx), 0).sum(2)
        weights, value = (jnp.take_along_axis(x, last, 2, mode="promise_in_bounds") for x in (weights, value))
        value = jnp.where(last * size + jnp.arange(size)[:, None] < filled, value, 0)
        return softmax.plus(sums + accumulate(weights, value, ctx)[:, :, 0])

    def finish(self, softmax: Softmax) -> Array:
        return cast(softmax.sums / jnp.where(softmax.total == 0, 1, softmax.total), self.query.dtype)

    def _scores(self, start: Any, count: int, fresh: Any, ctx: Context) -> Array:
        query, key = self._grouped(self.query), lax.dynamic_slice_in_dim(self.key, start, count, 2)
        if ctx.platform == "cpu":
            scores = accumulate(widen(query) * self.scale, widen(key).mT, ctx)
        else:
            scores = dot(query, key, (((3,), (3,)), ((0, 1), (0, 1))), ctx) * self.scale
        scores = scores.reshape(*self.query.shape[:3], count)
        if self.softcap:
            scores = jnp.tanh(scores / self.softcap) * self.softcap
        if self.bias is not None:
            bias = jnp.broadcast_to(self.bias, (*self.bias.shape[:-1], self.key.shape[2]))
            scores += widen(lax.dynamic_slice_in_dim(bias, start, count, -1))
        at, first, stop = start + jnp.arange(count), self.first[:, None, :, None], self.stop[:, None, :, None]
        return jnp.where((at >= jnp.maximum(first, fresh)) & (at < stop), scores, -jnp.inf)

    def _grouped(self, array: Array) -> Array:
        """Heads that share their keys become more rows of one product."""
        batch, heads, rows, width = array.shape
        return array.reshape(batch, self.key.shape[1], heads // self.key.shape[1] * rows, width)


def _operand(array: Array, ctx: Context) -> Array:
    """A CPU multiplies float32 more quickly than a half type."""
    return widen(array) if ctx.platform == "cpu" else array


@kernel("exjax.cached_attention")
def cached_attention(ctx: Context, **arguments: Any) -> Array:
    """A query sees the keys from `first` up to `stop`, which broadcast to [batch, queries]. With none, it gives 0.

    Its cost follows the cache's capacity. On an accelerator it has no loop, for which that would wait on the host.
    """
    attention = CachedAttention(**arguments)
    softmax, queries, capacity = attention.begin(), attention.query.shape[2], attention.key.shape[2]
    sizes = attention.query.shape + attention.value.shape
    if ctx.platform == "cpu" and _has_blocks(attention) and not is_at_most(queries, _FEW_QUERIES):
        return attention.finish(attention.add_blocks(softmax, 0, capacity, ctx))
    if ctx.platform == "cpu" or not all(isinstance(size, int) and size for size in sizes):
        return attention.finish(attention.add(softmax, 0, capacity, 0, ctx))
    if queries <= _FEW_QUERIES:
        return attention.finish(attention.add_all(softmax, ctx))
    size = max(_BLOCK, -(-capacity // _MOST_TURNS))
    for start in range(0, capacity, size):
        # The barrier keeps XLA from making the scores of all blocks at once.
        softmax, query = lax.optimization_barrier((softmax, attention.query))
        softmax = attention._replace(query=query).add(softmax, start, min(size, capacity - start), 0, ctx)
    return attention.finish(softmax)


def _has_blocks(attention: CachedAttention) -> bool:
    return isinstance(length := attention.key.shape[2], int) and length > _BLOCK


def _may_be_long(node: Node) -> bool:
    length = node.args["key"].tensor.shape[2]
    return not isinstance(length, int) or length > _BLOCK


@kernel(
    "exjax.cached_attention",
    variant="blocks",
    condition=_may_be_long,
    platforms=["cpu"],
    abilities=Ability.ALL & ~Ability.DIFFERENTIATE,
)
def cached_attention_in_blocks(ctx: Context, **arguments: Any) -> Array:
    """Reads only the blocks of keys that some query sees."""
    attention = CachedAttention(**arguments)
    if not _has_blocks(attention):
        return cached_attention(ctx, **arguments)
    ends = attention.first.min(), attention.stop.max()
    first, stop = (jnp.clip(end, 0, attention.key.shape[2]).astype(np.int32) for end in ends)
    return attention.finish(attention.add_blocks(attention.begin(), first, stop, ctx))
