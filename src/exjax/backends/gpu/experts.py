"""Grouped linear layers with no loop, whose work follows the number of rows. XLA's `ragged_dot` has neither."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.gpu.matrices import Matrix, multiply
from exjax.backends.gpu.reductions import reduce_products
from exjax_ir.quantization import Quantization
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import Registry, kernel
from exjax_kernels.xla.linalg import grouped
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR, group_of, group_sizes
from exjax_kernels.xla.quantized.grouped import NARROW_GROUPED_LINEAR, as_stack
from exjax_kernels.xla.quantized.narrow import rounded_input

registry = Registry()

# Up to so many rows for each expert, every row reads its own expert. Past that, reading each expert once is less.
# The second number is for a stack that tensor cores could read only once it was written out as floats.
_FEW_ROWS, _FEW_ROWS_IF_DEQUANTIZED = 1, 8
# Tensor cores multiply a matrix by this many rows in less time than it takes to read it.
_LEAST_HEIGHT = 128


@kernel(GROUPED_LINEAR, registry=registry, variant="tiles")
def grouped_linear(input: Array, weight: Array, ends: Array, ctx: Context) -> Array:
    sizes = input.shape[0], *weight.shape
    if ends.shape != weight.shape[:1] or not all(isinstance(size, int) and size for size in sizes):
        return grouped.grouped_linear(input, weight, ends, ctx)
    return _experts(input, Matrix(weight, Quantization(weight.dtype)), ends, ctx)


@kernel(NARROW_GROUPED_LINEAR, registry=registry, variant="tiles")
def narrow_grouped_linear(
    input: Array,
    ends: Array,
    input_bits: int | None,
    input_group: int,
    steps: Array | None,
    ctx: Context,
    **arrays: Any,
) -> Array:
    rows = rounded_input(input, input_bits, input_group, steps)
    stack = Matrix(**arrays).map(partial(as_stack, count=len(ends)))
    if not isinstance(rows.shape[0], int) or not len(rows):
        return grouped.grouped_linear(rows, stack.floats(rows.dtype), ends, ctx)
    return _experts(rows, stack, ends, ctx)


def _experts(rows: Array, stack: Matrix, ends: Array, ctx: Context) -> Array:
    few = _FEW_ROWS if stack.is_only_converted else _FEW_ROWS_IF_DEQUANTIZED
    if len(rows) <= few * len(ends) and rows.dtype.itemsize <= 4:
        return _row_by_row(rows, stack, ends)
    return _in_tiles(rows, stack, group_sizes(ends, len(rows)), ctx)


def _row_by_row(rows: Array, stack: Matrix, ends: Array) -> Array:
    """XLA fuses the gather into the reduction, so no matrix is copied."""
    groups, is_before = len(ends), np.arange(len(rows), dtype=np.int32)[:, None] < ends
    # Behind the barrier it is computed once, and not by each of the reduction's threads.
    experts = lax.optimization_barrier(jnp.where(is_before, np.arange(groups, dtype=np.int32), groups).min(1))
    has_expert = experts[:, None] < groups
    rows = jnp.where(has_expert, rows, 0)  # or a NaN in a row that has none would reach the last expert's gradient
    (total,) = reduce_products(rows[None], stack, lambda array: _take(array, experts).swapaxes(0, 1))
    return cast(jnp.where(has_expert, total, 0), rows.dtype)


def _in_tiles(rows: Array, stack: Matrix, sizes: Array, ctx: Context) -> Array:
    """Each expert has one tile of rows, and one batched product multiplies those by the stack as it lies.

    The rows that do not fit go to spare tiles, which get copies of their experts. However the rows are routed, there
    are fewer of those than the rows would fill, and so fewer than there are experts.
    """
    (count, depth), groups = rows.shape, len(sizes)
    height = min(count, max(_LEAST_HEIGHT, 16 * -(-count // (16 * groups))))
    spare_count = (count - 1) // height
    spares = jnp.maximum(sizes - 1, 0) // height
    row_ends, spare_ends = jnp.cumsum(sizes), jnp.cumsum(spares)

    indices = jnp.arange(count, dtype=sizes.dtype)
    experts = group_of(indices, row_ends)
    in_group = indices - _take(row_ends - sizes, experts)
    first_tile = jnp.where(in_group < height, experts, groups + _take(spare_ends - spares, experts) - 1)
    size = (groups + spare_count) * height
    places = jnp.where(experts < groups, first_tile * height + in_group, size + indices)

    def tiles(first: int, tile_count: int) -> Array:
        slots = jnp.zeros((tile_count * height, depth), rows.dtype).at[places - first * height]
        padded = slots.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
        return padded.reshape(tile_count, height, depth)

    @jax.checkpoint  # so that a gradient keeps no copy
    def multiply_spares(rows: Array, experts: Array) -> Array:
        return multiply(rows, stack.map(partial(_take, indices=experts)), ctx, rows.dtype)

    products = multiply(tiles(0, groups), stack, ctx, rows.dtype)
    if spare_count:
        spare_experts = group_of(jnp.arange(spare_count, dtype=sizes.dtype), spare_ends)
        products = jnp.concatenate([products, multiply_spares(tiles(groups, spare_count), spare_experts)])
    return products.reshape(size, -1).at[places].get(mode="fill", fill_value=0, unique_indices=True)


def _take(array: Array, indices: Array) -> Array:
    return jnp.take(array, indices, 0, mode="clip")
