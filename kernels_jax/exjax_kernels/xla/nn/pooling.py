"""Pooling. Every kind is separable, so it works on one axis after another."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, cast, index_dtype, lowest, widen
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


def _best_in_windows(x: Array, window: Window) -> Array:
    """The position of each window's maximum. The padding counts as lying past the end, so it loses every tie."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        """As `_better`, but in whatever order XLA takes the taps."""
        (best, place), (tap, position) = a, b
        is_last_nan = (tap != tap) & ((best == best) | (position > place))
        wins = is_last_nan | (tap > best) | ((tap == best) & (position < place))
        return lax.select(wins, tap, best), lax.select(wins, position, place)

    def on_axis(value: Any, others: Any) -> list[Any]:
        return [value if axis == window.axis else others for axis in range(x.ndim)]

    operands = lax.stop_gradient(x), lax.broadcasted_iota(index_dtype(), x.shape, window.axis)
    padding = np.asarray(lowest(x.dtype), x.dtype), np.asarray(jnp.iinfo(index_dtype()).max, index_dtype())
    sizes, strides, widths = on_axis(window.size, 1), on_axis(window.stride, 1), on_axis(window.margins(), (0, 0))
    dilation = on_axis(window.dilation, 1)
    return lax.reduce_window(operands, padding, better, sizes, strides, widths, window_dilation=dilation)[1]


def _best_in_table(x: Array, axis: int, table: Table) -> Array:
    """The position of the maximum among those in each row of the table."""
    taps = take(x, table, axis)
    order = along(jnp.arange(table.shape[1], dtype=index_dtype()), axis + 1, taps.ndim)
    last_nan = jnp.where(taps != taps, order, -1).max(axis + 1)
    best = jnp.where(last_nan < 0, taps.argmax(axis + 1), last_nan)
    return jnp.asarray(table)[along(jnp.arange(table.shape[0]), axis, x.ndim), best]


def _max_with_indices(x: Array, axes: Sizes, best: Callable[[Array, int], Array]) -> tuple[Array, Array]:
    """The maxima, at the positions that `best` finds along each axis, and their flat indices within the `axes`."""
    indices, stride = jnp.zeros(x.shape, index_dtype()), 1
    for axis in reversed(axes):
        position, length = best(x, axis), x.shape[axis]
        indices = jnp.take_along_axis(indices, position, axis, mode="clip") + position.clip(max=length) * stride
        x = jnp.take_along_axis(x, position, axis, mode="fill", fill_value=lowest(x.dtype))
        stride *= length
    return x, indices


def _sliding_max(x: Array, windows: Sequence[Window]) -> tuple[Array, Array]:
    by_axis = {window.axis: window for window in windows}
    return _max_with_indices(x, tuple(by_axis), lambda x, axis: _best_in_windows(x, by_axis[axis]))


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
        return _sliding_max(self, windows)[0]
    x = pad_for(self, windows, lowest(self.dtype))
    for window in reversed(windows):
        x = functools.reduce(_better, window.taps(x))
    return x


def max_pool_with_indices(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, rank: int
) -> tuple[Array, Array]:
    axes, geometry = spatial_axes(self, rank), (kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(self, *geometry, rank), _sliding_max(self, sliding_windows(self.shape, axes, *geometry))[1]


def adaptive_max_pool(self: Array, output_size: Sizes, rank: int) -> tuple[Array, Array]:
    axes = spatial_axes(self, rank)
    counts = dict(zip(axes, per_axis(output_size, rank)))

    def best(x: Array, axis: int) -> Array:
        positions, ends = adaptive_windows(x.shape[axis], counts[axis])
        return _best_in_table(x, axis, positions.clip(max=ends - 1))

    return _max_with_indices(self, axes, best)


def fractional_max_pool(
    self: Array, kernel_size: Sizes, output_size: Sizes, random_samples: Array, rank: int
) -> tuple[Array, Array]:
    sizes, counts = per_axis(kernel_size, rank), per_axis(output_size, rank)

    def best(samples: Array, x: Array, axis: int) -> Array:
        """The windows are some of those with a stride of 1."""
        sample, length, size, count = samples[axis], x.shape[axis], sizes[axis], counts[axis]
        step = cast((length - size) / max(count - 1, 1), sample.dtype)
        steps = jnp.arange(count, dtype=sample.dtype)
        starts = cast((steps + sample) * step, index_dtype()) - cast(sample * step, index_dtype())
        everywhere = _best_in_windows(x, Window(axis, length, size, 1, 0, 1, length - size + 1))
        return take(everywhere, starts.at[-1].set(length - size), axis)

    def pool(plane: Array, samples: Array) -> tuple[Array, Array]:
        samples = samples[::-1] if rank == 2 else samples  # in two dimensions, the width's sample comes first
        return _max_with_indices(plane, tuple(range(rank)), partial(best, samples))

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
