"""Sampling an image or a volume at the coordinates in a grid."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.nn.interpolation import cubic_filter
from exjax_kernels.xla.windows import Sizes

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _reflect(x: Array, length: int, align_corners: bool) -> Array:
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if span == 0:
        return jnp.zeros_like(x)
    folded = jnp.fmod(abs(x - low), cast(2 * span, x.dtype))
    return jnp.minimum(folded, 2 * span - folded) + low


def _into_bounds(x: Array, length: int, padding_mode: int, align_corners: bool) -> Array:
    if padding_mode == _ZEROS:
        return x
    x = _reflect(x, length, align_corners) if padding_mode == _REFLECTION else x
    # Unlike `clip`, this has no gradient on the border itself.
    return jnp.where(x > 0, jnp.where(x < length - 1, x, cast(length - 1, x.dtype)), 0)


def _taps(grid: Array, length: int, mode: int, padding_mode: int, align_corners: bool) -> list[tuple[Array, Array]]:
    """The positions to read along one axis, each with its weight."""
    x = (grid + 1) * ((length - 1) / 2) if align_corners else (grid + 1) * (length / 2) - 0.5
    if mode == _BICUBIC:
        first, fraction = widen(jnp.floor(x)), x - jnp.floor(x)
        positions = [_into_bounds(first + offset, length, padding_mode, align_corners) for offset in (-1, 0, 1, 2)]
        return list(zip(positions, map(cubic_filter, (fraction + 1, fraction, 1 - fraction, 2 - fraction))))
    x = widen(_into_bounds(x, length, padding_mode, align_corners))
    if mode == _NEAREST:
        return [(jnp.round(x), jnp.ones_like(x))]
    first = jnp.floor(x)
    return [(first, 1 - (x - first)), (first + 1, x - first)]


@kernel("aten.grid_sampler.default", "aten.grid_sampler_2d.default", "aten.grid_sampler_3d.default")
def grid_sampler(input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Array:
    lengths, options = input.shape[2:], (interpolation_mode, padding_mode, align_corners)

    def sample(image: Array, points: Array) -> Array:
        # A grid lists its coordinates from the last axis to the first.
        taps = [_taps(points[..., -1 - axis], length, *options) for axis, length in enumerate(lengths)]
        total = jnp.zeros((), image.dtype)
        for corner in itertools.product(*taps):
            positions, weights = zip(*corner)
            inside = math.prod((x >= 0) & (x < length) for x, length in zip(positions, lengths))
            values = image.at[:, *(cast(x, np.int32) for x in positions)].get(mode="clip")
            total += jnp.where(inside, values, 0) * math.prod(map(widen, weights))
        return total

    # PyTorch finds the coordinates in the grid's own type, even a half one.
    return cast(jax.vmap(sample)(widen(input), grid), input.dtype)


@kernel("aten.affine_grid_generator.default")
def affine_grid(theta: Array, size: Sizes, align_corners: bool, ctx: Context) -> Array:
    def coordinates(count: int) -> Array:
        steps = 2 * jnp.arange(count, dtype=widen(theta).dtype) - (count - 1)
        return cast(steps / (count - 1 if align_corners and count != 1 else count), theta.dtype)

    axes = jnp.meshgrid(*map(coordinates, size[2:]), indexing="ij")
    points = jnp.stack([*reversed(axes), jnp.ones_like(axes[0])], axis=-1)
    return jnp.einsum("...j,nij->n...i", points, theta, precision=ctx.precision)
