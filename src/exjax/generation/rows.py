"""The care of a cache's arrays on the device: clearing, copying and resizing their rows.

Where loops are cheap, only the blocks of positions that change are written. Elsewhere a whole row is, in one pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK = 32  # positions that are cleared or copied at once


def clear(bounds: Array, arrays: list[Array]) -> list[Array]:
    """Gives whether the position before `bounds` is finite, and the arrays with zeros from the first bound on.

    They have one row, and zeros from the second bound on already.
    """
    start, _ = bounds
    # The check reads what has been written, or XLA would copy the arrays for it.
    arrays = lax.optimization_barrier([_only_first(start, array) for array in arrays])
    return [_is_finite_before(start, arrays), *arrays]


def clear_in_blocks(bounds: Array, arrays: list[Array]) -> list[Array]:
    start, stop = bounds
    arrays = _rewritten(arrays, np.int32(0), start, stop, lambda at, old: jnp.where(at[:, None] < start, old, 0))
    return [_is_finite_before(start, arrays), *arrays]


def copy_positions(numbers: Array, arrays: list[Array], others: list[Array]) -> list[Array]:
    """Gives a row of each array the first `count` positions of a row of another, and zeros over its `stale` ones."""
    row, other_row, count, _ = numbers

    def copied(array: Array, other: Array) -> Array:
        return _with_row(array, row, _only_first(count, resized(_row(other, other_row), array.shape[2])))

    return [*map(copied, arrays, others)]


def copy_positions_in_blocks(numbers: Array, arrays: list[Array], others: list[Array]) -> list[Array]:
    """It takes one array at a time, so that all layers share one small piece of code for each pair of capacities."""
    (row, other_row, count, stale), (other,) = numbers, map(_bits, others)

    def copied(at: Array, old: Array) -> Array:
        return jnp.where(at[:, None] < count, other[other_row, :, at].swapaxes(0, 1)[None], 0)

    return _rewritten(arrays, row, np.int32(0), jnp.maximum(count, stale), copied)


def copy_state(numbers: Array, arrays: list[Array], others: list[Array]) -> list[Array]:
    row, other_row, _, _ = numbers
    return [_with_row(array, row, _row(other, other_row)) for array, other in zip(arrays, others)]


def copies(arrays: list[Array]) -> list[Array]:
    return [*map(jnp.copy, arrays)]


def zeroed(arrays: list[Array]) -> list[Array]:
    return [*map(jnp.zeros_like, arrays)]


@partial(jax.jit, static_argnums=1)
def resized(array: Array, capacity: int) -> Array:
    """Cut off, or filled up with zeros."""
    same = 0, 0, 0
    return lax.pad(array, np.zeros((), array.dtype), [same, same, (0, capacity - array.shape[2], 0), same])


def _row(array: Array, row: Array) -> Array:
    """By a gather, and `_with_row` by a scatter: for a slice of rows that are split over a mesh, XLA collects all."""
    return array.at[row[None]].get(mode="promise_in_bounds")


def _with_row(array: Array, row: Array, new: Array) -> Array:
    return array.at[row[None]].set(new, mode="promise_in_bounds", unique_indices=True, indices_are_sorted=True)


def _only_first(count: Array, array: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(np.int32, array.shape, 2) < count, array, jnp.zeros_like(array))


def _is_finite_before(position: Array, arrays: list[Array]) -> Array:
    last = [lax.dynamic_index_in_dim(array, jnp.maximum(position - 1, 0), 2).ravel() for array in arrays]
    return jnp.isfinite(jnp.concatenate(last)).all()


def _rewritten(arrays: list[Array], row: Any, start: Any, stop: Array, new: Callable[..., Array]) -> list[Array]:
    """With `new(positions, old values)` in a row, at the cost of the blocks that reach from `start` to `stop`."""
    capacity = arrays[0].shape[2]
    size, zero = min(_BLOCK, capacity), np.int32(0)

    def rewrite(block: Array, arrays: list[Array]) -> list[Array]:
        at = jnp.minimum(start + block * size, capacity - size)
        corner, positions = (row, zero, at, zero), at + np.arange(size, dtype=np.int32)
        parts = [lax.dynamic_slice(array, corner, (1, array.shape[1], size, array.shape[3])) for array in arrays]
        return [lax.dynamic_update_slice(array, new(positions, part), corner) for array, part in zip(arrays, parts)]

    blocks = -((start - jnp.minimum(stop, capacity)) // size)
    rewritten = lax.fori_loop(zero, blocks, rewrite, [*map(_bits, arrays)])
    return [bits.view(array.dtype) for bits, array in zip(rewritten, arrays)]


def _bits(array: Array) -> Array:
    """On a CPU, XLA would widen a whole array of bfloat16 to write each block of it."""
    return array.view(np.uint16) if array.dtype == jnp.bfloat16 else array
