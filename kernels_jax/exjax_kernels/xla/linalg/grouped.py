"""Products of groups of rows with a matrix each, as in a mixture of experts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import fits_a_block
from exjax_kernels.xla.linalg.matmul import matmul


@kernel("transformers.grouped_mm_fallback.default")
def grouped_rows(input: Array, weight: Array, offs: Array, ctx: Context) -> Array:
    """`offs` holds the end of each group. Rows after the last one give zeros."""
    sizes = cast(jnp.diff(offs, prepend=0), np.int32)
    spread = input.size * weight.shape[0]  # on a CPU, `ragged_dot` copies every row for every group
    if ctx.platform == "cpu" and isinstance(spread, int) and not fits_a_block(spread):
        return _in_tiles(input, weight, sizes, ctx)
    return cast(lax.ragged_dot(input, weight, sizes, ctx.precision, compute_type(input.dtype)), input.dtype)


def _in_tiles(input: Array, weight: Array, sizes: Array, ctx: Context) -> Array:
    """Each group is padded to whole tiles of the mean size of a group, so there are at most two tiles to a group."""
    count, groups = input.shape[0], weight.shape[0]
    height = -(-count // groups)
    tile_count = min(count, count // height + groups)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(-(-sizes // height))
    padding_before = jnp.append(0, tile_ends * height - row_ends)

    rows = jnp.arange(count, dtype=sizes.dtype)
    group_of_row = jnp.searchsorted(row_ends, rows, side="right")
    places = jnp.where(group_of_row < groups, rows + padding_before[group_of_row], tile_count * height)
    padded = jnp.zeros((tile_count * height, input.shape[1]), input.dtype).at[places].set(input, mode="drop")
    group_of_tile = jnp.searchsorted(tile_ends, jnp.arange(tile_count, dtype=sizes.dtype), side="right")

    @jax.checkpoint
    def multiply(tile: tuple[Array, Array]) -> Array:
        rows, group = tile
        return matmul(rows, jnp.take(weight, group, 0, mode="clip"), ctx)

    products = lax.map(multiply, (padded.reshape(tile_count, height, -1), group_of_tile))
    return products.reshape(len(padded), weight.shape[2]).at[places].get(mode="fill", fill_value=0)


@kernel("aten._grouped_mm.default")
def grouped_mm(self: Array, mat2: Array, offs: Array | None, ctx: Context) -> Array:
    if offs is None:
        return matmul(self, mat2, ctx)
    if (self.ndim, mat2.ndim) != (2, 3):
        raise UnsupportedError("only the rows of a matrix can be grouped, with a stack of matrices as `mat2`")
    return grouped_rows(self, mat2, offs, ctx)
