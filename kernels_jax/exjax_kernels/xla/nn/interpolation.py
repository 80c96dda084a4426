"""Resizing. Along each axis, an output is a weighted sum of a few inputs, which PyTorch's float arithmetic picks."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.errors import UnsupportedError
from exjax_kernels.dtypes import cast, compute_type, index_dtype, is_inexact, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.channels_last import along, register_channels_last, spatial_axes
from exjax_kernels.xla.windows import Sizes, Table, namespace, per_axis, take

Taps = tuple[Table, Table]
# The largest sum of height and width that PyTorch resizes with its kernel for small images.
_SMALL_IMAGE = 128


class Resize(NamedTuple):
    """An `axis` goes from `length` items to `count`, with coordinates computed in `dtype`.

    With symbolic sizes, only the call can tell whether PyTorch `ignores_factor`.
    """

    axis: int
    length: int
    count: int  # type: ignore[assignment]
    factor: float | None
    align_corners: bool
    dtype: np.dtype
    ignores_factor: Array | None = None

    def number(self, value: float) -> Table:
        return namespace(self.length, self.count).asarray(value, self.dtype)

    def steps(self) -> Table:
        return namespace(self.length, self.count).arange(self.count, dtype=self.dtype)

    def scale(self) -> Table:
        if self.align_corners:
            return self.number(self.length - 1) / self.number(self.count - 1).clip(min=1) * (self.count != 1)
        if self.factor and self.ignores_factor is not None:
            return jnp.where(self.ignores_factor, self._replace(factor=None).scale(), self.number(1 / self.factor))
        return self.number(1 / self.factor) if self.factor else self.number(self.length) / self.number(self.count)

    def may_ignore_factor(self) -> bool:
        """Whether the sizes are symbolic, and their ratio may differ from the factor."""
        return not isinstance(self.count, int) and self.factor is not None and not float(self.factor).is_integer()

    def grows(self, times: int) -> Array:
        return jnp.asarray(self.count) == times * jnp.asarray(self.length)

    def sources(self) -> Table:
        """The input coordinate of each output."""
        return self.scale() * self.steps() if self.align_corners else self.scale() * (self.steps() + 0.5) - 0.5

    def clamped(self, positions: Table) -> Table:
        return positions.astype(index_dtype()).clip(0, self.length - 1)


def cubic_filter(x: Table, a: float = -0.75) -> Table:
    """Keys' cubic convolution kernel, for distances from 0 to 2."""
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return x.__array_namespace__().where(x < 1, near, far)


def _linear_taps(resize: Resize) -> Taps:
    sources = resize.sources().clip(min=0)[:, None]
    first = (sources // 1).clip(max=resize.length - 1)
    offsets = np.arange(2, dtype=resize.dtype)
    return resize.clamped(first + offsets), abs(1 - offsets - (sources - first).clip(0, 1))


def _cubic_taps(resize: Resize) -> Taps:
    sources = resize.sources()[:, None]
    first = (sources // 1).clip(max=resize.length - 1)
    offsets = np.arange(-1, 3, dtype=resize.dtype)
    return resize.clamped(first + offsets), cubic_filter(abs(offsets - (sources - first).clip(0, 1)))


def _antialiased_taps(radius: int, weigh: Callable[[Table], Table], resize: Resize) -> Taps:
    """When it shrinks, the filter widens to cover all of the input."""
    if namespace(resize.length, resize.count) is not np:
        raise UnsupportedError("antialiased resizing needs static sizes up to 2**22, which set the width of its filter")
    scale = resize.scale()
    stretch, centres = scale.clip(min=1), scale * (resize.steps()[:, None] + 0.5)
    support = radius * stretch
    first = np.trunc(centres - support + 0.5).clip(min=0)
    end = np.trunc(centres + support + 0.5).clip(max=resize.length)
    positions = first + np.arange(max((end - first).max(), 1), dtype=resize.dtype)
    distances = abs((positions - centres + 0.5) * (1 / stretch))
    weights = np.where((positions < end) & (distances < radius), weigh(distances), 0)
    totals = weights.sum(1, keepdims=True)
    return resize.clamped(np.minimum(positions, end - 1)), weights / np.where(totals == 0, 1, totals)


def _weighted_sum(x: Array, positions: Table, weights: Table, axis: int) -> Array:
    terms = range(positions.shape[1])
    if len(terms) <= 4:
        return sum(take(x, positions[:, i], axis) * along(weights[:, i], axis, x.ndim) for i in terms)  # type: ignore[return-value]
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return (take(x, positions, axis) * weights).sum(axis + 1, dtype=x.dtype)


def _fixed_point_sum(x: Array, positions: Table, weights: Table, axis: int) -> Array:
    """As in Pillow, bytes get 16-bit weights, one for each input, and are rounded after each axis."""
    if not isinstance(weights, np.ndarray):
        raise UnsupportedError("resizing a uint8 image needs static sizes; convert it to float first")
    slots, merged = positions - positions[:, :1], np.zeros_like(weights)
    np.add.at(merged, (np.arange(len(slots))[:, None], slots), weights)
    bits = next((n for n in range(22) if 0.5 + merged.max() * 2 ** (n + 1) >= 2**15), 22)
    integers = np.trunc(merged * 2**bits + np.copysign(0.5, merged)).astype(np.int32)
    sums = _weighted_sum(
        cast(x, np.int32), positions[:, :1] + np.arange(slots.shape[1], dtype=np.int32), integers, axis
    )
    return cast(((sums + (1 << bits - 1)) >> bits).clip(0, 255), np.uint8)


def _filtered(taps: Callable[[Resize], Taps], x: Array, resizes: list[Resize]) -> Array:
    dtype, x = x.dtype, widen(x)
    for resize in reversed(resizes):
        if resize.count == resize.length and (
            taps is not _cubic_taps or resize.factor in (None, 1) or dtype == np.uint8
        ):
            continue
        if resize.may_ignore_factor() and taps is not _cubic_taps:
            resize = resize._replace(ignores_factor=resize.grows(1))
        if is_inexact(dtype):
            positions, weights = taps(resize)
            if taps is not _linear_taps or len(resizes) != 2:  # only PyTorch's bilinear kernel keeps wide weights
                weights = weights.astype(dtype).astype(x.dtype)
                if taps is _linear_taps:  # the first weight is what the rounded second one leaves
                    weights = abs(np.array([1, 0], x.dtype) - weights[:, 1:]).astype(dtype).astype(x.dtype)
            x = _weighted_sum(x, positions, weights, resize.axis)
        else:
            x = _fixed_point_sum(x, *taps(resize._replace(dtype=np.dtype(np.float64))), resize.axis)
    return cast(x, dtype)


def _nearest(offset: float, x: Array, resizes: list[Resize]) -> Array:
    for resize in resizes:
        axis, length, count = resize[:3]
        # PyTorch's kernel for small images goes by the sizes, not the factor, when they stay the same or double.
        if not offset and len(resizes) == 2 and count in (length, 2 * length) and _is_small(resizes):
            resize = resize._replace(factor=None)
        elif not offset and len(resizes) == 2 and resize.may_ignore_factor():
            is_small = jnp.asarray(sum(other.count for other in resizes)) <= _SMALL_IMAGE
            resize = resize._replace(ignores_factor=is_small & (resize.grows(1) | resize.grows(2)))
        positions = resize.clamped((resize.steps() + offset) * resize.scale())
        if isinstance(positions, np.ndarray) and np.array_equal(positions, np.arange(length).repeat(count // length)):
            x = jnp.repeat(x, count // length, axis)
        else:
            x = take(x, positions, axis)
    return x


def _is_small(resizes: list[Resize]) -> bool:
    total = sum(resize.count for resize in resizes)
    return isinstance(total, int) and total <= _SMALL_IMAGE


def _scaled(length: int, factor: float) -> int:
    if isinstance(length, int):
        return math.floor(length * factor)
    ratio = Fraction(factor).limit_denominator()
    return length * ratio.numerator // ratio.denominator


def upsample(
    method: Callable[[Array, list[Resize]], Array],
    input: Array,
    output_size: Sizes | None,
    align_corners: bool = False,
    scale_factors: tuple[float, ...] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
    channel_axis: int = 1,
) -> Array:
    rank = input.ndim - 2
    axes = spatial_axes(input, rank, channel_axis)
    factors = scale_factors or (scales_d, scales_h, scales_w or scales)[-rank:]
    lengths = [input.shape[axis] for axis in axes]
    counts = per_axis(output_size, rank) if output_size else map(_scaled, lengths, scale_factors or ())
    dtype = compute_type(input.dtype) if is_inexact(input.dtype) else np.dtype(np.float32)
    return method(input, [Resize(*sizes, align_corners, dtype) for sizes in zip(axes, lengths, counts, factors)])


def _antialiased(radius: int, weigh: Callable[[Table], Table]) -> Callable[..., Array]:
    return partial(_filtered, partial(_antialiased_taps, radius, weigh))


_METHODS: dict[str, Callable[..., Array]] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **{f"upsample_{name}": partial(_filtered, _linear_taps) for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(_filtered, _cubic_taps),
    "_upsample_bilinear2d_aa": _antialiased(1, lambda x: 1 - x),
    "_upsample_bicubic2d_aa": _antialiased(2, partial(cubic_filter, a=-0.5)),
    "_upsample_lanczos2d_aa": _antialiased(3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}

for _name, _method in _METHODS.items():
    _overloads = f"aten.{_name}.default", f"aten.{_name}.vec"
    kernel(*_overloads)(partial(upsample, _method))
    if "2d" in _name:
        register_channels_last(partial(upsample, _method), *_overloads)
