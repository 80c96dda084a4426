"""Products of groups of rows with a matrix each, as in a mixture of experts."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import map_in_blocks
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.matmul import linear, matmul

GROUPED_LINEAR = "exjax.grouped_linear"


@kernel(GROUPED_LINEAR)
def grouped_linear(input: Array, weight: Array, ends: Array, ctx: Context) -> Array:
    """The rows before `ends[0]` go with the first N × K matrix of `weight`, and so on. Rows after the last give zeros.

    An end counts as no less than the one before it, and no more than the number of rows.
    """
    count, groups = input.shape[0], weight.shape[0]
    if ends.shape != (groups,):
        raise UnsupportedError(f"a stack of {groups} matrices needs as many ends, not an array of shape {ends.shape}")
    is_static = all(isinstance(size, int) for size in (count, *weight.shape))
    # `ragged_dot` may multiply every row by every matrix. On a CPU it does.
    if is_static and (ctx.platform == "cpu" or count < groups):
        return in_tiles(input, partial(one_of, weight), weight.shape, ends, ctx)
    return product(partial(lax.ragged_dot, group_sizes=group_sizes(ends, count)), input, weight.mT, ctx, input.dtype)


@jax.custom_jvp
def one_of(stack: Array, index: Array) -> Array:
    """On a CPU, XLA would widen all of a bfloat16 stack before it took a part. So this takes the bits."""
    if stack.dtype != jnp.bfloat16:
        return jnp.take(stack, index, 0, mode="clip")
    # Tied to the index, the stack is not reinterpreted once before the loop, which would copy it.
    stack, index = lax.optimization_barrier((stack, index))
    return jnp.take(stack.view(np.uint16), index, 0, mode="clip").view(stack.dtype)


one_of.defjvps(lambda tangent, result, stack, index: jnp.take(tangent, index, 0, mode="clip"), None)


def group_sizes(ends: Array, count: int) -> Array:
    return jnp.diff(lax.cummax(cast(jnp.clip(ends, 0, count), np.int32)), prepend=0)


def in_tiles(
    input: Array, matrix_of: Callable[[Array], Array], shape: tuple[int, ...], ends: Array, ctx: Context
) -> Array:
    """`grouped_linear` with a stack of this `shape`, of which it asks for one matrix at a time.

    Each group is padded to whole tiles of the mean size of a group. So there are at most two tiles to a group, and
    never more tiles than rows: a token reads only the matrices that it chose.
    """
    count, (groups, columns, depth) = input.shape[0], shape
    if 0 in (count, *shape):
        return jnp.zeros((count, columns), input.dtype)
    sizes, height = group_sizes(ends, count), -(-count // groups)
    tile_count = min(count, count // height + groups)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(-(-sizes // height))
    padding_before = jnp.append(0, tile_ends * height - row_ends)

    rows = jnp.arange(count, dtype=sizes.dtype)
    group_of_row = group_of(rows, row_ends)
    places = jnp.where(group_of_row < groups, rows + padding_before[group_of_row], tile_count * height)
    padded = jnp.zeros((tile_count * height, depth), input.dtype).at[places].set(input, mode="drop")
    group_of_tile = group_of(jnp.arange(tile_count, dtype=sizes.dtype), tile_ends)

    def multiply(tile: tuple[Array, Array]) -> Array:
        rows, group = tile
        return linear(rows, matrix_of(group), None, ctx)

    tiles = padded.reshape(tile_count, height, depth), group_of_tile
    products = map_in_blocks(multiply, tiles, math.prod(shape[1:]))
    return products.reshape(len(padded), columns).at[places].get(mode="fill", fill_value=0)


def group_of(indices: Array, ends: Array) -> Array:
    return jnp.searchsorted(ends, indices, side="right", method="compare_all")


@kernel("transformers.grouped_mm_fallback.default")
def grouped_rows(input: Array, weight: Array, offs: Array, ctx: Context) -> Array:
    return grouped_linear(input, weight.mT, offs, ctx)


@kernel("aten._grouped_mm.default")
def grouped_mm(self: Array, mat2: Array, offs: Array | None, ctx: Context) -> Array:
    if offs is None:
        return matmul(self, mat2, ctx)
    if (self.ndim, mat2.ndim) != (2, 3):
        raise UnsupportedError("only the rows of a matrix can be grouped, with a stack of matrices as `mat2`")
    return grouped_rows(self, mat2, offs, ctx)
