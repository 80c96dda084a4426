"""Moving pixels between the spatial axes and the channels."""

import jax.numpy as jnp
from jax import Array

from exjax_kernels.registry import kernel
from exjax_kernels.xla.windows import Sizes, Table, per_axis, sliding_windows


def _patches(size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> tuple[Table, Table]:
    """Rows and columns that broadcast to (tap's row, tap's column, patch's row, patch's column)."""
    rows, columns = (w.positions().T for w in sliding_windows(size, (0, 1), kernel_size, stride, padding, dilation))
    return rows[:, None, :, None], columns[None, :, None, :]


@kernel("aten.im2col.default")
def im2col(self: Array, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Array:
    at = _patches(self.shape[-2:], kernel_size, dilation, padding, stride)
    patches = self.at[..., *at].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    *batch, channels, height, width, rows, columns = patches.shape
    return patches.reshape(*batch, channels * height * width, rows * columns)


@kernel("aten.col2im.default")
def col2im(
    self: Array, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Array:
    size = per_axis(output_size, 2)
    rows, columns = _patches(size, kernel_size, dilation, padding, stride)
    height, width = per_axis(kernel_size, 2)
    planes = *self.shape[:-2], self.shape[-2] // (height * width)
    patches = self.reshape(*planes, height, width, rows.shape[2], columns.shape[3])
    at = jnp.zeros(planes + size, self.dtype).at[..., rows, columns]
    return (at.max if self.dtype == bool else at.add)(patches, mode="drop", wrap_negative_indices=False)


@kernel("aten.pixel_shuffle.default")
def pixel_shuffle(self: Array, upscale_factor: int) -> Array:
    (*batch, channels, height, width), r = self.shape, upscale_factor
    blocks = self.reshape(*batch, channels // r**2, r, r, height, width)
    return jnp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, channels // r**2, height * r, width * r)


@kernel("aten.pixel_unshuffle.default")
def pixel_unshuffle(self: Array, downscale_factor: int) -> Array:
    (*batch, channels, height, width), r = self.shape, downscale_factor
    blocks = self.reshape(*batch, channels, height // r, r, width // r, r)
    return jnp.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch, channels * r**2, height // r, width // r)


@kernel("aten.channel_shuffle.default", "aten.native_channel_shuffle.default")
def channel_shuffle(self: Array, groups: int) -> Array:
    batch, channels, *rest = self.shape
    return self.reshape(batch, groups, channels // groups, *rest).swapaxes(1, 2).reshape(self.shape)
