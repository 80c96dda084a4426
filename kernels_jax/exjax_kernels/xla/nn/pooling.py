"""Pooling. Every kind is separable, so it works on one axis after another."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, cast, index_dtype, is_inexact, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.channels_last import along, register_channels_last, spatial_axes
from exjax_kernels.xla.tables import only_tangent
from exjax_kernels.xla.windows import (
    Sizes,
    Table,
    Window,
    adaptive_windows,
    namespace,
    pad_for,
    per_axis,
    sliding_windows,
    take,
)

# A chain of strided slices beats `reduce_window`, above all in the gradient, but the graph grows with the window.
_MOST_SLICES = 16


def _is_small(windows: Sequence[Window]) -> bool:
    return all(isinstance(window.size, int) and window.size <= _MOST_SLICES for window in windows)


def _better(best: Array, tap: Array) -> Array:
    """PyTorch's choice, and so its gradient: the first of equal maxima, or the last NaN."""
    return jnp.where((tap > best) | (tap != tap), tap, best)


def _max_with_indices(x: Array, axes: Sizes, tables: Sequence[Table]) -> tuple[Array, Array]:
    """The maximum over the positions in each row of the tables, and its flat index within the pooled `axes`."""
    indices, stride = jnp.zeros(x.shape, index_dtype()), 1
    for axis, table in reversed(list(zip(axes, tables))):
        taps = take(x, table, axis)
        order = along(jnp.arange(table.shape[1], dtype=index_dtype()), axis + 1, taps.ndim)
        last_nan = jnp.where(taps != taps, order, -1).max(axis + 1)
        best = jnp.where(last_nan < 0, taps.argmax(axis + 1), last_nan)
        position = jnp.asarray(table)[along(jnp.arange(table.shape[0]), axis, x.ndim), best]
        indices = jnp.take_along_axis(indices, position, axis, mode="clip") + position * stride
        x, stride = jnp.take_along_axis(x, position, axis, mode="clip"), stride * x.shape[axis]
    return x, indices


def _positions_inside(window: Window) -> Table:
    """A tap in the padding reads its window's nearest real tap again, which cannot change a maximum."""
    xp, starts = namespace(*window), window.starts()[:, None]
    first, last = starts % window.dilation, window.length - 1 - (window.length - 1 - starts) % window.dilation
    return xp.maximum(xp.minimum(window.positions(), last), first)


def max_pool(
    self: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    rank: int = 2,
    channel_axis: int = 1,
) -> Array:
    axes = spatial_axes(self, rank, channel_axis)
    windows = sliding_windows(self.shape, axes, kernel_size, stride, padding, dilation, ceil_mode)
    if not _is_small(windows):
        return _max_with_indices(self, axes, [_positions_inside(window) for window in windows])[0]
    x = pad_for(self, windows, -math.inf if is_inexact(self.dtype) else jnp.iinfo(self.dtype).min)
    for window in reversed(windows):
        x = functools.reduce(_better, window.taps(x))
    return x


def max_pool_with_indices(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, rank: int
) -> tuple[Array, Array]:
    axes, geometry = spatial_axes(self, rank), (kernel_size, stride, padding, dilation, ceil_mode)
    tables = [_positions_inside(window) for window in sliding_windows(self.shape, axes, *geometry)]
    return max_pool(self, *geometry, rank), _max_with_indices(self, axes, tables)[1]


def adaptive_max_pool(self: Array, output_size: Sizes, rank: int) -> tuple[Array, Array]:
    axes = spatial_axes(self, rank)
    windows = (adaptive_windows(self.shape[axis], count) for axis, count in zip(axes, per_axis(output_size, rank)))
    return _max_with_indices(self, axes, [positions.clip(max=ends - 1) for positions, ends in windows])


def fractional_max_pool(
    self: Array, kernel_size: Sizes, output_size: Sizes, random_samples: Array, rank: int
) -> tuple[Array, Array]:
    def table(sample: Array, length: int, size: int, count: int) -> Array:
        step = cast((length - size) / max(count - 1, 1), sample.dtype)
        steps = jnp.arange(count, dtype=sample.dtype)
        starts = cast((steps + sample) * step, index_dtype()) - cast(sample * step, index_dtype())
        return starts.at[-1].set(length - size)[:, None] + jnp.arange(size, dtype=index_dtype())

    def pool(plane: Array, samples: Array) -> tuple[Array, Array]:
        samples = samples[::-1] if rank == 2 else samples  # in two dimensions, the width's sample comes first
        tables = list(map(table, samples, plane.shape, per_axis(kernel_size, rank), per_axis(output_size, rank)))
        return _max_with_indices(plane, tuple(range(rank)), tables)

    if self.ndim == rank + 1:
        return jax.vmap(pool)(self, random_samples[0])
    return jax.vmap(jax.vmap(pool))(self, random_samples[: self.shape[0]])


def _window_sums(x: Array, windows: Sequence[Window]) -> Array:
    x = pad_for(x, windows, 0)
    if _is_small(windows):
        return functools.reduce(lambda x, window: functools.reduce(jnp.add, window.taps(x)), reversed(windows), x)
    sizes, strides = [1] * x.ndim, [1] * x.ndim
    for window in windows:
        sizes[window.axis], strides[window.axis] = window.size, window.stride
    return lax.reduce_window(x, x.dtype.type(0), lax.add, sizes, strides, "VALID")


def _items_in(window: Window, count_include_pad: bool) -> Table:
    xp, starts, margin = namespace(*window), window.starts(), window.padding if count_include_pad else 0
    return xp.minimum(starts + window.size, window.length + margin) - xp.maximum(starts, -margin)


def avg_pool(
    self: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
    rank: int = 2,
    channel_axis: int = 1,
) -> Array:
    axes = spatial_axes(self, rank, channel_axis)
    windows = sliding_windows(self.shape, axes, kernel_size, stride, padding, (1,), ceil_mode)
    sums = _window_sums(widen(self), windows)
    divisor = divisor_override or math.prod(along(_items_in(w, count_include_pad), w.axis, self.ndim) for w in windows)
    return cast(lax.div(sums, jnp.broadcast_to(cast(divisor, sums.dtype), sums.shape)), self.dtype)


def adaptive_avg_pool(self: Array, output_size: Sizes, rank: int = 2, channel_axis: int = 1) -> Array:
    axes, x = spatial_axes(self, rank, channel_axis), widen(self)
    if all(count == 1 for count in output_size):
        return cast(x.mean(axes, keepdims=True), self.dtype)
    for axis, count in zip(axes, per_axis(output_size, rank)):
        length = x.shape[axis]
        if count and length % count == 0:
            x = x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            positions, ends = adaptive_windows(length, count)
            inside = (positions < ends).reshape(*positions.shape, *[1] * (x.ndim - 1 - axis))
            x = take(x, positions, axis).mean(axis + 1, where=inside)
    return cast(x, self.dtype)


def max_unpool(
    self: Array, indices: Array, output_size: Sizes, ctx: Context, stride: Sizes = (), padding: Sizes = ()
) -> Array:
    area = math.prod(output_size)
    ctx.check((indices >= 0) & (indices < area), "max index {} is out of range for the output", indices)
    planes, at, values = flat_planes(self, indices, output_size)
    # Overlapping windows can name one index twice, and PyTorch then gives the gradient to both.
    fixed = lax.stop_gradient(values)
    output = planes.at[at].set(fixed, mode="drop").at[at].add(only_tangent(values), mode="drop")
    return output.reshape(*self.shape[: -len(output_size)], *output_size)


def flat_planes(values: Array, indices: Array, size: Sizes) -> tuple[Array, tuple[Array, Array], Array]:
    """Zeroed planes of `size` as rows, the places in them that `indices` name, and the values for those places."""
    shape = math.prod(values.shape[: -len(size)]), math.prod(values.shape[-len(size) :])
    at = jnp.arange(shape[0], dtype=canonical(indices.dtype))[:, None], indices.reshape(shape)
    return jnp.zeros((shape[0], math.prod(size)), values.dtype), at, values.reshape(shape)


_POOLS: list[tuple[str, Callable[..., Any], tuple[int, ...]]] = [
    ("max_pool{}d", max_pool, (1, 2, 3)),
    ("max_pool{}d_with_indices", max_pool_with_indices, (1, 2, 3)),
    ("adaptive_max_pool{}d", adaptive_max_pool, (1, 2, 3)),
    ("fractional_max_pool{}d", fractional_max_pool, (2, 3)),
    ("avg_pool{}d", avg_pool, (1, 2, 3)),
    ("adaptive_avg_pool{}d", adaptive_avg_pool, (1, 2, 3)),
    ("_adaptive_avg_pool{}d", adaptive_avg_pool, (2, 3)),
]
for _name, _fn, _ranks in _POOLS:
    for _rank in _ranks:
        kernel(f"aten.{_name.format(_rank)}.default")(partial(_fn, rank=_rank))

kernel("aten.max_unpool2d.default", "aten.max_unpool3d.default")(max_unpool)
register_channels_last(max_pool, "aten.max_pool2d.default")
register_channels_last(avg_pool, "aten.avg_pool2d.default")
register_channels_last(adaptive_avg_pool, "aten.adaptive_avg_pool2d.default", "aten._adaptive_avg_pool2d.default")
