"""Sorting, order statistics, and search in sorted sequences. NaN is the largest value, and ties keep their order."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Operand, cast, index_dtype, is_inexact, lowest, promote, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import gather
from exjax_kernels.xla.pointwise.arithmetic import lerp
from exjax_kernels.xla.reduction.reductions import pick


@kernel("aten.argsort.default", "aten.argsort.stable")
def argsort(self: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Array:
    order = jnp.argsort(jnp.atleast_1d(lax.stop_gradient(self)), dim, stable=True, descending=descending)
    return cast(order, index_dtype()).reshape(self.shape)


@kernel("aten.sort.default", "aten.sort.stable")
def sort(self: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    return pick(self, argsort(self, dim, descending), dim, keepdim=True)


@kernel("aten.msort.default")
def msort(self: Array) -> Array:
    return sort(self, 0)[0]


@kernel("aten.topk.default")
def topk(self: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    keys = widen(jnp.atleast_1d(lax.stop_gradient(self)))
    if is_inexact(keys.dtype):  # XLA puts a NaN at the end that its sign bit says
        keys = jnp.where(jnp.isnan(keys), math.nan if largest else -math.nan, keys if largest else -keys)
    elif not largest:
        keys = ~keys
    _, indices = lax.top_k(jnp.moveaxis(keys, dim, -1), k if self.ndim else 1)
    return pick(self, jnp.moveaxis(indices, -1, dim), dim, keepdim=True)


def _ranked(x: Array, rank: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The element that sorting would move to `rank`, and its index."""
    return pick(x, pick(argsort(x, dim), rank, dim, keepdim=True)[0], dim, keepdim)


@kernel("aten.kthvalue.default")
def kthvalue(self: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    return _ranked(self, jnp.full((1,) * self.ndim, k - 1), dim, keepdim)


def _count_numbers(x: Array, dim: int) -> Array:
    return jnp.sum(~jnp.isnan(jnp.atleast_1d(x)), dim, keepdims=True)


@kernel("aten.nanmedian.dim")
def nanmedian_dim(self: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    count = _count_numbers(self, dim)
    return _ranked(self, (jnp.where(count > 0, count, jnp.atleast_1d(self).shape[dim]) - 1) // 2, dim, keepdim)


@kernel("aten.median.dim")
def median_dim(self: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """The lower of the two middle elements, or the first NaN."""
    count = _count_numbers(self, dim)
    return _ranked(self, jnp.where(count < jnp.atleast_1d(self).shape[dim], count, (count - 1) // 2), dim, keepdim)


def _overall(median: Callable[[Array, int], tuple[Array, Array]], self: Array) -> Array:
    if self.size == 0:
        return cast(math.nan, self.dtype)
    middle, _ = median(lax.stop_gradient(self).ravel(), 0)
    # The extreme of the equal elements is the median again, but with its gradient shared among them.
    return jnp.where(jnp.isnan(middle), middle, jnp.max(self, where=self == middle, initial=lowest(self.dtype)))


kernel("aten.median.default")(partial(_overall, median_dim))
kernel("aten.nanmedian.default")(partial(_overall, nanmedian_dim))


@kernel("aten.mode.default")
def mode(self: Array, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    """The smallest of the most frequent values, and its last index."""
    values, order = sort(jnp.atleast_1d(self), dim)
    axis = dim % values.ndim
    positions = lax.broadcasted_iota(index_dtype(), values.shape, axis)
    run_starts = lax.cummax(jnp.where(values != jnp.roll(values, 1, axis), positions, 0), axis)
    longest_end = jnp.argmax(positions - run_starts, axis, keepdims=True)
    return pick(self, jnp.take_along_axis(order, longest_end, axis), dim, keepdim)


def _register_quantile(name: str, ignore_nan: bool) -> None:
    @kernel(f"aten.{name}.default", f"aten.{name}.scalar")
    def quantile(self: Array, q: Operand, dim: int | None, keepdim: bool, interpolation: str, ctx: Context) -> Array:
        q = cast(q, self.dtype)
        ctx.check((q >= 0) & (q <= 1), "a quantile must lie between 0 and 1")
        axes = tuple(range(self.ndim)) if dim is None or not self.ndim else (dim,)
        rows, _ = sort(self.ravel() if len(axes) == self.ndim else jnp.moveaxis(self, axes, (-1,)))
        count, size = _count_numbers(rows, -1), rows.shape[-1]
        rank = q.ravel() * cast(jnp.maximum(count - 1, 0), q.dtype)
        rank = rank if ignore_nan else jnp.where(count < size, cast(size - 1, q.dtype), rank)
        below, above = (jnp.take_along_axis(rows, cast(f(rank), index_dtype()), -1) for f in (jnp.floor, jnp.ceil))
        fraction = rank - jnp.floor(rank)
        if interpolation in ("linear", "midpoint"):
            result = lerp(below, above, fraction if interpolation == "linear" else 0.5)
        else:
            nearest = jnp.where(jnp.round(rank) > rank, above, below)
            result = {"lower": below, "higher": above, "nearest": nearest}[interpolation]
        result = jnp.moveaxis(result, -1, 0)
        result = jnp.expand_dims(result, [axis % self.ndim + 1 for axis in axes]) if keepdim else result
        return result if q.ndim else result[0]


_register_quantile("quantile", ignore_nan=False)
_register_quantile("nanquantile", ignore_nan=True)


@kernel("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(self: Operand, boundaries: Array, out_int32: bool = False, right: bool = False) -> Array:
    """PyTorch's own bisection, so that NaN gives its answers. Rows of `boundaries` serve the same rows of `self`."""
    values, boundaries = promote(self, boundaries)
    dtype, size = np.int32 if out_int32 else index_dtype(), boundaries.shape[-1]
    if size == 0 or values.size == 0:
        return jnp.zeros(values.shape, dtype)
    rows = values.reshape(*boundaries.shape[:-1], -1)

    def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = (low + high) // 2
        probe = jnp.take_along_axis(boundaries, middle, -1, mode="clip")
        is_left = (probe > rows if right else probe >= rows) | (low == high)
        return jnp.where(is_left, low, middle + 1), jnp.where(is_left, middle, high)

    steps = size.bit_length() if isinstance(size, int) else 32
    low, _ = lax.fori_loop(0, steps, halve, (jnp.zeros(rows.shape, dtype), jnp.full(rows.shape, size, dtype)))
    return low.reshape(values.shape)


@kernel("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    sorted_sequence: Array,
    self: Operand,
    ctx: Context,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    boundaries = sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter, ctx)
    return bucketize(self, boundaries, out_int32, right or side == "right")
