"""Deformable convolution: each tap of the filter reads the input at an offset of its own."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.products import contract


def _neighbours(at: Array, length: int) -> list[tuple[Array, Array]]:
    """The two pixels around each position, with their weights. Outside the image there are zeros."""
    low = jnp.floor(at)
    pairs = (low, 1 - (at - low)), (low + 1, at - low)
    return [(cast(jnp.clip(i, 0, length - 1), np.int32), jnp.where((i >= 0) & (i < length), w, 0)) for i, w in pairs]


@kernel("torchvision.deform_conv2d.default")
def deform_conv2d(
    input: Array,
    weight: Array,
    offset: Array,
    mask: Array,
    bias: Array,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
    ctx: Context,
) -> Array:
    (batch, channels, height, width), taps, size = input.shape, weight.shape[2:], offset.shape[2:]
    offsets = widen(offset).reshape(batch, offset_groups, *taps, 2, *size)
    tap_y, tap_x, y, x = jnp.meshgrid(*map(jnp.arange, (*taps, *size)), indexing="ij", sparse=True)
    down = _neighbours(offsets[..., 0, :, :] + (y * stride_h - pad_h + tap_y * dilation_h), height)
    across = _neighbours(offsets[..., 1, :, :] + (x * stride_w - pad_w + tap_x * dilation_w), width)
    pixels = jnp.moveaxis(widen(input).reshape(batch, offset_groups, channels // offset_groups, height, width), 2, -1)
    planes = jnp.arange(batch).reshape(batch, 1, 1, 1, 1, 1), jnp.arange(offset_groups).reshape(-1, 1, 1, 1, 1)
    scale = widen(mask).reshape(batch, offset_groups, *taps, *size) if use_mask else 1
    samples = sum(
        pixels[*planes, row, column] * (scale * row_weight * column_weight)[..., None]
        for (row, row_weight), (column, column_weight) in itertools.product(down, across)
    )
    columns = jnp.moveaxis(samples, 1, -2).reshape(batch, *taps, *size, groups, channels // groups)
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    result = contract("nijyxgc,gocij->ngoyx", cast(columns, weight.dtype), filters, ctx=ctx)
    return cast(result.reshape(batch, weight.shape[0], *size) + widen(bias)[:, None, None], input.dtype)
