"""Keys and values that are kept between calls, as [batch, heads, positions, width], and attention to them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type, widen
from exjax_kernels.registry import Ability, kernel

_BLOCK = 256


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


class _Softmax(NamedTuple):
    """Of the keys so far: the running maximum, the total of the weights, and the sum of the weighted values."""

    maximum: Array
    total: Array
    sums: Array


class _Attention(NamedTuple):
    query: Array
    key: Array
    value: Array
    first: Array
    stop: Array
    bias: Array | None
    scale: float
    softcap: float | None
    sinks: Array | None

    def begin(self) -> _Softmax:
        """A head's sink is a score with no value."""
        rows, dtype = self.query.shape[:3], compute_type(self.query.dtype)
        maximum = jnp.finfo(dtype).min if self.sinks is None else self.sinks.reshape(-1, 1, 1)
        total = jnp.full((*rows, 1), self.sinks is not None, dtype)
        return _Softmax(jnp.full((*rows, 1), maximum, dtype), total, jnp.zeros((*rows, self.value.shape[3]), dtype))

    def add(self, so_far: _Softmax, start: Any, count: int, fresh: Any, ctx: Context) -> _Softmax:
        """Takes `count` keys from `start`, of which those before `fresh` have been taken already."""
        key, value = (widen(lax.dynamic_slice_in_dim(x, start, count, 2)) for x in (self.key, self.value))
        batch, heads, length, _ = self.query.shape
        grouped = batch, key.shape[1], heads // key.shape[1] * length
        query = (widen(self.query) * self.scale).reshape(*grouped, -1)
        scores = jnp.matmul(query, key.mT, precision=ctx.precision).reshape(batch, heads, length, count)
        if self.softcap:
            scores = jnp.tanh(scores / self.softcap) * self.softcap
        if self.bias is not None:
            bias = jnp.broadcast_to(self.bias, (*self.bias.shape[:-1], self.key.shape[2]))
            scores += widen(lax.dynamic_slice_in_dim(bias, start, count, -1))
        at, first, stop = start + jnp.arange(count), self.first[:, None, :, None], self.stop[:, None, :, None]
        scores = jnp.where((at >= jnp.maximum(first, fresh)) & (at < stop), scores, -jnp.inf)
        # What lies past the filled part may be anything, and a weight of zero would not hide a NaN.
        value = jnp.where(at[:, None] < stop.max(2, keepdims=True), value, 0)
        maximum = lax.stop_gradient(jnp.maximum(so_far.maximum, scores.max(-1, keepdims=True)))
        weights, factor = jnp.exp(scores - maximum), jnp.exp(so_far.maximum - maximum)
        sums = jnp.matmul(weights.reshape(*grouped, count), value, precision=ctx.precision).reshape(so_far.sums.shape)
        return _Softmax(maximum, so_far.total * factor + weights.sum(-1, keepdims=True), so_far.sums * factor + sums)

    def finish(self, softmax: _Softmax) -> Array:
        return cast(softmax.sums / jnp.where(softmax.total == 0, 1, softmax.total), self.query.dtype)


@kernel("exjax.cached_attention")
def cached_attention(ctx: Context, **arguments: Any) -> Array:
    """A query sees the keys from `first` up to `stop`, which broadcast to [batch, queries]. With none, it gives 0."""
    attention = _Attention(**arguments)
    return attention.finish(attention.add(attention.begin(), 0, attention.key.shape[2], 0, ctx))


def _may_be_long(node: Node) -> bool:
    length = node.args["key"].tensor.shape[2]
    return not isinstance(length, int) or length > _BLOCK


@kernel(
    "exjax.cached_attention", variant="blocks", condition=_may_be_long, abilities=Ability.ALL & ~Ability.DIFFERENTIATE
)
def cached_attention_in_blocks(ctx: Context, **arguments: Any) -> Array:
    """Reads only the blocks of keys that some query sees."""
    attention = _Attention(**arguments)
    length = attention.key.shape[2]
    if not isinstance(length, int) or length <= _BLOCK:
        return cached_attention(ctx, **arguments)

    def step(block: jax.Array, so_far: _Softmax) -> _Softmax:
        return attention.add(so_far, jnp.minimum(block * _BLOCK, length - _BLOCK), _BLOCK, block * _BLOCK, ctx)

    first, stop = (jnp.clip(x, 0, length).astype(np.int32) for x in (attention.first.min(), attention.stop.max()))
    return attention.finish(lax.fori_loop(first // _BLOCK, -(-stop // _BLOCK), step, attention.begin()))
