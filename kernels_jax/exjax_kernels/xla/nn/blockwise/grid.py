"""The scores as a grid of blocks, and the loop over those that some query sees.

Only positions are cut into blocks. Batch and heads stay whole, so a mesh splits them with no communication.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import min_dim


def is_at_most(size: Any, limit: Any) -> bool:
    """A symbolic size must be so for all its values."""
    try:
        return bool(size <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


class Cut(NamedTuple):
    """A length, as `count` blocks of one size. The last is moved back to fit, and so may repeat some positions."""

    length: Any
    block: Any
    count: Any

    @classmethod
    def evenly(cls, length: Any, most: int, multiple: int) -> "Cut":
        if is_at_most(length, most):
            return cls(length, length, 1)
        count = (length + most - 1) // most
        if not isinstance(length, int):
            return cls(length, min_dim(length, most), count)
        block = min(-(-length // (count * multiple)) * multiple, most)
        return cls(length, block, -(-length // block))

    @property
    def overlaps(self) -> bool:
        return self.block * self.count != self.length

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.block, self.length - self.block).astype(np.int32)

    def is_new(self, index: Array, axis: int) -> Array:
        """Which of a block's positions no earlier block has, along a negative `axis`."""
        positions = self.start(index) + lax.iota(np.int32, self.block)
        return (positions >= index * self.block).reshape(self.block, *[1] * (-1 - axis))


@dataclass(frozen=True)
class Axes:
    """Where an array has its queries and its keys. They count from the end, so `vmap` leaves them as they are."""

    queries: int | None = None
    keys: int | None = None

    def unless_broadcast(self, shape: Sequence[Any]) -> "Axes":
        return Axes(*(None if axis is None or shape[axis] == 1 else axis for axis in (self.queries, self.keys)))


@dataclass(frozen=True)
class Grid:
    """Query `i` sees no key before `i - left` or after `i + right`."""

    queries: Cut
    keys: Cut
    left: Any = None
    right: Any = None

    @property
    def is_one_block(self) -> bool:
        return self.queries.count == 1 and self.keys.count == 1

    @property
    def overlaps(self) -> bool:
        return self.queries.overlaps or self.keys.overlaps

    def cuts(self, axes: Axes) -> list[tuple[int, int, Cut]]:
        """For each axis that is cut: which of a block's two indices counts along it, the axis, and its cut."""
        both = (0, axes.queries, self.queries), (1, axes.keys, self.keys)
        return [(which, axis, cut) for which, axis, cut in both if axis is not None and cut.count != 1]

    def resized(self, type: Any, axes: Axes, whole: bool) -> Any:
        """The type of a block of an array, or that of the `whole` array of which it is a block."""
        shape = list(type.shape)
        for _, axis, cut in self.cuts(axes):
            shape[axis] = cut.length if whole else cut.block
        return type.update(shape=tuple(shape))

    def is_seen(self, row: Any, column: Any) -> Any:
        first_query, first_key = row * self.queries.block, column * self.keys.block
        last_query, last_key = first_query + self.queries.block - 1, first_key + self.keys.block - 1
        seen = row >= 0
        if self.left is not None:
            seen &= last_key >= first_query - self.left
        if self.right is not None:
            seen &= first_key <= last_query + self.right
        return seen

    def scan(self, step: Callable[["Block", Any], Any], carry: Any) -> Any:
        """Its count is known: a GPU then waits for nothing, and JAX can differentiate it."""
        rows, columns = self.queries.count, self.keys.count
        if all(isinstance(size, int | None) for size in (rows, columns, self.left, self.right)):
            row, column = np.divmod(np.arange(rows * columns), columns)
            seen = self.is_seen(row, column)
            indices, may_be_hidden = (row[seen].astype(np.int32), column[seen].astype(np.int32)), False
        else:
            indices = jnp.divmod(lax.iota(np.int32, rows * columns), jnp.asarray(columns, np.int32))
            may_be_hidden = self.left is not None or self.right is not None

        def turn(carry: Any, index: tuple[Array, Array]) -> tuple[Any, None]:
            return step(Block(self, index, self.is_seen(*index) if may_be_hidden else None), carry), None

        return lax.scan(turn, carry, indices)[0]


@dataclass(frozen=True)
class Block:
    """With symbolic sizes the loop meets every block, and `is_seen` says whether there is anything to compute."""

    grid: Grid
    index: tuple[Array, Array]
    is_seen: Array | None

    def of(self, array: Array, axes: Axes) -> Array:
        return lax.dynamic_slice(
            array, self._starts(array, axes), self.grid.resized(jax.typeof(array), axes, whole=False).shape
        )

    def written(self, array: Array, axes: Axes, block: Array) -> Array:
        return lax.dynamic_update_slice(array, block, self._starts(array, axes))

    def where_new(self, axes: Axes, new: Array, repeated: Array) -> Array:
        """`new`, but `repeated` at the positions that an earlier block has too."""
        for which, axis, cut in self.grid.cuts(axes):
            if cut.overlaps:
                new = jnp.where(cut.is_new(self.index[which], axis), new, repeated)
        return new

    def _starts(self, array: Array, axes: Axes) -> list[Any]:
        """They are unsigned, so that JAX adds no code for negative ones."""
        starts: list[Any] = [np.uint32(0)] * array.ndim
        for which, axis, cut in self.grid.cuts(axes):
            starts[axis] = cut.start(self.index[which]).astype(np.uint32)
        return starts
