"""The geometry of sliding windows, one axis at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import index_dtype

Sizes = tuple[int, ...]
# Positions or weights that depend on sizes alone: a NumPy constant, or a JAX array when a size is symbolic.
Table = Any
# A longer table is left to XLA, whose memory is checked before it runs.
_LONGEST_CONSTANT = 2**22


def namespace(*sizes: int) -> Any:
    """The library in which to compute a `Table` from `sizes`."""
    return np if all(isinstance(size, int) and size <= _LONGEST_CONSTANT for size in sizes) else jnp


def per_axis(values: Sequence[int], rank: int) -> Sizes:
    return tuple(values) * rank if len(values) == 1 else tuple(values)


class Window(NamedTuple):
    """`count` windows of `size` taps along an `axis` of `length` items."""

    axis: int
    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    count: int  # type: ignore[assignment]

    def starts(self) -> Table:
        return namespace(*self).arange(self.count, dtype=index_dtype()) * self.stride - self.padding

    def positions(self) -> Table:
        """Where each tap of each window falls, which may be outside the input."""
        return self.starts()[:, None] + namespace(*self).arange(self.size, dtype=index_dtype()) * self.dilation

    def margins(self) -> tuple[int, int]:
        """How far the windows reach beyond each end of the input. They may stop short of the second."""
        covered = (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.padding, covered - self.length - self.padding

    def taps(self, padded: Array) -> list[Array]:
        """For each tap, what it reads in every window."""
        reach = (self.count - 1) * self.stride + 1
        offsets = (tap * self.dilation for tap in range(self.size))
        return [lax.slice_in_dim(padded, offset, offset + reach, self.stride, self.axis) for offset in offsets]


def sliding_windows(
    shape: Sizes, axes: Sizes, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool = False
) -> list[Window]:
    windows = []
    for axis, *geometry in zip(axes, *(per_axis(v, len(axes)) for v in (size, stride or size, padding, dilation))):
        taps, step, pad, gap = geometry
        last = shape[axis] + 2 * pad - gap * (taps - 1) - 1
        if ceil_mode:  # the last window may overhang the padding, but not start in it
            last += min(step - 1, gap * (taps - 1) - pad)
        windows.append(Window(axis, shape[axis], taps, step, pad, gap, last // step + 1))
    return windows


def pad_for(x: Array, windows: Sequence[Window], value: Any) -> Array:
    """`x`, padded or cropped to just what the windows cover."""
    widths = [(0, 0, 0)] * x.ndim
    for window in windows:
        widths[window.axis] = *window.margins(), 0
    return lax.pad(x, np.asarray(value, x.dtype), widths)


def adaptive_windows(length: int, count: int) -> tuple[Table, Table]:
    """The positions in each of `count` windows that cover `length`, and where each ends: later positions are filler."""
    xp = namespace(length, count)
    steps = xp.arange(count, dtype=index_dtype())[:, None]
    taps = xp.arange(length // count + 2 if count else 1, dtype=index_dtype())
    return steps * length // count + taps, -(-(steps + 1) * length // count)


def take(x: Array, positions: Table, axis: int) -> Array:
    return jnp.take(x, positions, axis, mode="clip")
