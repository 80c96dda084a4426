"""Pooling over regions of interest. A row of `rois` is an image's index, then left, top, right and bottom.

Each op treats the two axes alike and apart, so it is written for one axis.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.quantized.affine import settled

# Up to this many samples along a bin's side are gathered. More, or a number that depends on the box, become a matrix.
_MOST_GATHERED = 3
# Where each region starts and ends, the number of its bins, and the image's length.
Axis = tuple[Array, Array, int, int]


def _images(input: Array, rois: Array, ctx: Context) -> Array:
    images = cast(lax.stop_gradient(rois[:, 0]), np.int32)
    ctx.check((images >= 0) & (images < input.shape[0]), "a region is in image {}, which the batch lacks", images)
    return images


def _axes(input: Array, rois: Array, spatial_scale: float, pooled_height: int, pooled_width: int) -> Iterator[Axis]:
    """Down, then across. Every op has the last three arguments, and hands them on as `sizes`."""
    corners = settled(widen(lax.stop_gradient(rois)) * spatial_scale)[..., None]
    yield corners[:, 2], corners[:, 4], pooled_height, input.shape[2]
    yield corners[:, 1], corners[:, 3], pooled_width, input.shape[3]


def _divided(x: Array, by: Any) -> Array:
    """Rounded correctly, for the edges of bins. XLA multiplies by a constant's reciprocal, and a GPU estimates."""
    wide = canonical(np.float64)
    return cast(cast(x, wide) / lax.optimization_barrier(jnp.broadcast_to(cast(by, wide), x.shape)), x.dtype)


def _taps(start: Array, size: Array, bins: int, length: int, sample: Any, count: Any) -> list[tuple[Array, Array]]:
    """The two pixels around one of the `count` samples of each bin, and their weights in its mean."""
    step = _divided(size, bins)
    at = start + settled(jnp.arange(bins, dtype=start.dtype) * step) + _divided((sample + 0.5) * step, count)
    weight = jnp.where((at >= -1) & (at <= length) & (sample < count), 1 / cast(count, at.dtype), 0)
    at = jnp.clip(jnp.nan_to_num(at), 0, length - 1)
    low, fraction = cast(at, np.int32), at - jnp.floor(at)
    return [(low, weight * (1 - fraction)), (jnp.minimum(low + 1, length - 1), weight * fraction)]


def _sampling_matrix(start: Array, size: Array, bins: int, length: int, ratio: int) -> Array:
    """For each region and bin, the weight of every pixel."""
    count = jnp.full_like(size, ratio) if ratio > 0 else jnp.ceil(_divided(size, bins))

    def add(sample: Array, matrix: Array) -> Array:
        for index, weight in _taps(start, size, bins, length, cast(sample, size.dtype), count):
            matrix += jnp.where(index[..., None] == jnp.arange(length), weight[..., None], 0)
        return matrix

    most = cast(jnp.max(count, initial=0, where=jnp.isfinite(count)), np.int32)
    return lax.fori_loop(np.int32(0), most, add, jnp.zeros((start.shape[0], bins, length), start.dtype))


def _per_region(pool: Callable[[Array, Array, Array], Any], input: Array, images: Array, *axes: Array) -> Any:
    """One at a time, since each takes a whole image."""
    return lax.map(lambda region: pool(widen(input[region[0]]), *region[1:]), (images, *axes))


@kernel("torchvision.roi_align.default")
def roi_align(input: Array, rois: Array, sampling_ratio: int, aligned: bool, ctx: Context, **sizes: Any) -> Array:
    images = _images(input, rois, ctx)
    axes = [
        (start - 0.5, (end - 0.5) - (start - 0.5), bins, length)
        if aligned
        else (start, jnp.maximum(end - start, 1), bins, length)
        for start, end, bins, length in _axes(input, rois, **sizes)
    ]
    if not 0 < sampling_ratio <= _MOST_GATHERED:

        def pool(image: Array, down: Array, across: Array) -> Array:
            return jnp.einsum("ih,chw,jw->cij", down, image, across, precision=ctx.precision)

        matrices = (_sampling_matrix(*axis, sampling_ratio) for axis in axes)
        return cast(_per_region(pool, input, images, *matrices), input.dtype)
    pixels = jnp.moveaxis(widen(input), 1, -1)
    taps = ([tap for n in range(sampling_ratio) for tap in _taps(*axis, n, sampling_ratio)] for axis in axes)
    total = sum(
        pixels.at[images[:, None, None], y[:, :, None], x[:, None]].get(mode="clip", wrap_negative_indices=False)
        * (down[:, :, None] * across[:, None])[..., None]
        for (y, down), (x, across) in itertools.product(*taps)
    )
    return cast(jnp.moveaxis(total, -1, 1), input.dtype)


def _rounded(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


def _bins(start: Array, size: Array, bins: int, length: int, limit: int) -> Array:
    """For each region and bin, whether it holds each pixel."""
    edges, pixels = jnp.arange(bins + 1, dtype=start.dtype) * _divided(jnp.maximum(size, 1), bins), jnp.arange(length)
    first, end = jnp.floor(edges[:, :-1]) + start, jnp.minimum(jnp.ceil(edges[:, 1:]) + start, limit)
    return (pixels >= first[..., None]) & (pixels < end[..., None])


@kernel("torchvision.roi_pool.default")
def roi_pool(input: Array, rois: Array, ctx: Context, **sizes: Any) -> tuple[Array, Array]:
    """The first largest pixel of each bin, and its flat index; 0 and -1 for an empty bin. A NaN never wins."""

    def pool(image: Array, down: Array, across: Array) -> tuple[Array, Array]:
        rows = jnp.where(across & ~jnp.isnan(image[:, :, None]), lax.stop_gradient(image)[:, :, None], -jnp.inf)
        columns = jnp.where(down[..., None], rows.max(-1)[:, None], -jnp.inf)
        y = columns.argmax(2)
        index = cast(y * image.shape[2] + jnp.take_along_axis(rows.argmax(-1), y, 1), np.int32)
        found = columns.max(2) > -jnp.inf
        values = image.reshape(image.shape[0], -1)[jnp.arange(image.shape[0])[:, None, None], index]
        is_empty = ~(down.any(-1)[:, None] & across.any(-1))
        return jnp.where(found, values, jnp.where(is_empty, 0, jnp.finfo(image.dtype).min)), jnp.where(found, index, -1)

    bins = (
        _bins(_rounded(start), _rounded(end) - _rounded(start) + 1, count, length, length)
        for start, end, count, length in _axes(input, rois, **sizes)
    )
    values, indices = _per_region(pool, input, _images(input, rois, ctx), *bins)
    return cast(values, input.dtype), indices


def _position_sensitive(input: Array, rois: Array, ctx: Context, *matrices: Array) -> tuple[Array, Array]:
    """Each bin reads a channel of its own, which the second result names."""
    bins = [matrix.shape[1] for matrix in matrices]
    channels = jnp.arange(input.shape[1], dtype=np.int32).reshape(-1, *bins)

    def pool(image: Array, down: Array, across: Array) -> Array:
        planes = image.reshape(*channels.shape, *image.shape[1:])
        return jnp.einsum("ih,cijhw,jw->cij", down, planes, across, precision=ctx.precision)

    result = _per_region(pool, input, _images(input, rois, ctx), *matrices)
    return cast(result, input.dtype), jnp.broadcast_to(channels, result.shape)


@kernel("torchvision.ps_roi_align.default")
def ps_roi_align(input: Array, rois: Array, sampling_ratio: int, ctx: Context, **sizes: Any) -> tuple[Array, Array]:
    matrices = (
        _sampling_matrix(start - 0.5, (end - 0.5) - (start - 0.5), bins, length, sampling_ratio)
        for start, end, bins, length in _axes(input, rois, **sizes)
    )
    return _position_sensitive(input, rois, ctx, *matrices)


@kernel("torchvision.ps_roi_pool.default")
def ps_roi_pool(input: Array, rois: Array, ctx: Context, **sizes: Any) -> tuple[Array, Array]:
    """The mean of each bin. torchvision never reads an image's last row or column here."""
    bins = (
        cast(_bins(_rounded(start), _rounded(end) - _rounded(start), count, length, length - 1), start.dtype)
        for start, end, count, length in _axes(input, rois, **sizes)
    )
    return _position_sensitive(input, rois, ctx, *(held / jnp.maximum(held.sum(-1, keepdims=True), 1) for held in bins))
