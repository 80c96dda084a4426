"""Diagonals, triangles, sliding windows and strided views."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from exjax_ir.errors import UnsupportedError
from exjax_kernels.dtypes import Scalar, canonical, cast, index_dtype, promote
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import take_rows
from exjax_kernels.xla.indexing.scatter import combine

Shape = Sequence[int]


def _above_diagonal(rows: int, columns: int) -> Array:
    """How far each element of a matrix lies above the main diagonal."""
    return lax.iota(index_dtype(), columns) - lax.iota(index_dtype(), rows)[:, None]


@kernel("aten.tril.default")
def tril(self: Array, diagonal: int = 0) -> Array:
    return jnp.where(_above_diagonal(*self.shape[-2:]) <= diagonal, self, cast(0, self.dtype))


@kernel("aten.triu.default")
def triu(self: Array, diagonal: int = 0) -> Array:
    return jnp.where(_above_diagonal(*self.shape[-2:]) >= diagonal, self, cast(0, self.dtype))


def _triangle_indices(find: Callable[..., Any], row: int, col: int, offset: int, dtype: np.dtype | None) -> Array:
    return jnp.asarray(np.stack(find(row, offset, col)), index_dtype() if dtype is None else canonical(dtype))


kernel("aten.tril_indices.default")(functools.partial(_triangle_indices, np.tril_indices))
kernel("aten.triu_indices.default")(functools.partial(_triangle_indices, np.triu_indices))


def _diagonal_positions(rows: int, columns: int, offset: int) -> tuple[Array, Array]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = lax.iota(index_dtype(), max_dim(min_dim(rows - row, columns - column), 0))
    return row + steps, column + steps


@kernel("aten.diagonal.default", "aten.diagonal_copy.default")
def diagonal(self: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    x = jnp.moveaxis(self, (dim1, dim2), (-2, -1))
    rows, columns = _diagonal_positions(x.shape[-2], x.shape[-1], offset)
    return x[..., rows, columns] if rows.size != 0 else jnp.zeros((*x.shape[:-2], 0), x.dtype)


@kernel("aten.linalg_diagonal.default")
def linalg_diagonal(A: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    return diagonal(A, offset, dim1, dim2)


@kernel("aten.diagonal_scatter.default")
def diagonal_scatter(self: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    x = jnp.moveaxis(self, (dim1, dim2), (-2, -1))
    rows, columns = _diagonal_positions(x.shape[-2], x.shape[-1], offset)
    x = x.at[..., rows, columns].set(cast(src, x.dtype), unique_indices=True)
    return jnp.moveaxis(x, (-2, -1), (dim1, dim2))


@kernel("aten.diag_embed.default")
def diag_embed(self: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    by_column = jnp.pad(self, [(0, 0)] * (self.ndim - 1) + [(max(offset, 0), max(-offset, 0))])
    size = by_column.shape[-1]
    matrices = jnp.where(_above_diagonal(size, size) == offset, by_column[..., None, :], cast(0, self.dtype))
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@kernel("aten.diag.default")
def diag(self: Array, diagonal: int = 0) -> Array:
    return diag_embed(self, diagonal) if self.ndim == 1 else linalg_diagonal(self, diagonal)


@kernel("aten.diagflat.default")
def diagflat(self: Array, offset: int = 0) -> Array:
    return diag_embed(self.ravel(), offset)


@kernel("aten.fill_diagonal_.default")
def fill_diagonal(self: Array, fill_value: Scalar, wrap: bool = False) -> Array:
    first, *others = jnp.indices(self.shape, index_dtype(), sparse=True)
    if wrap and self.ndim == 2:
        first %= self.shape[1] + 1
    on_diagonal = functools.reduce(jnp.logical_and, (first == other for other in others))
    return jnp.where(on_diagonal, cast(fill_value, self.dtype), self)


@kernel("aten.block_diag.default")
def block_diag(tensors: Sequence[Array]) -> Array:
    blocks = promote(*map(jnp.atleast_2d, tensors))
    edges = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    widths = [(start, edges[-1] - end) for start, end in itertools.pairwise(edges)]
    return jnp.concatenate([jnp.pad(block, [(0, 0), width]) for block, width in zip(blocks, widths)])


@kernel("aten.unfold.default", "aten.unfold_copy.default")
def unfold(self: Array, dimension: int, size: int, step: int) -> Array:
    if self.ndim == 0:
        return self[None][:size]
    dim = dimension % self.ndim
    count = (self.shape[dim] - size) // step + 1
    if size == step or size == 0:
        windows = lax.slice_in_dim(self, 0, count * size, axis=dim)
        windows = windows.reshape(*self.shape[:dim], count, size, *self.shape[dim + 1 :])
    else:
        starts = lax.iota(index_dtype(), count) * step
        windows = jax.vmap(lambda start: lax.dynamic_slice_in_dim(self, start, size, dim), out_axes=dim)(starts)
    return jnp.moveaxis(windows, dim + 1, -1)


def _storage_positions(x: Array, size: Shape, stride: Shape, storage_offset: int | None) -> Array:
    """`x` counts as the whole storage, in contiguous order."""
    offset = storage_offset or 0
    last = offset + sum((n - 1) * step for n, step in zip(size, stride))
    if isinstance(beyond := last - x.size, int) and beyond >= 0 and math.prod(size) != 0:
        raise UnsupportedError(f"the strides reach element {last} of a storage of which only {x.size} are known")
    steps = jnp.indices(size, index_dtype(), sparse=True)
    return sum((along * step for along, step in zip(steps, stride)), jnp.full(size, offset, index_dtype()))


@kernel("aten.as_strided.default", "aten.as_strided_copy.default")
def as_strided(self: Array, size: Shape, stride: Shape, storage_offset: int | None = None) -> Array:
    if (order := _dense_order(size, stride)) is not None and not storage_offset and math.prod(size) == self.size:
        return self.reshape([size[dim] for dim in order]).transpose(np.argsort(order).tolist())
    return take_rows(self.ravel(), _storage_positions(self, size, stride, storage_offset))


def _dense_order(size: Shape, stride: Shape) -> list[int] | None:
    """The dims from the outermost in, if the strides leave no gap and no overlap."""
    if not all(isinstance(number, int) for number in (*size, *stride)):
        return None
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    sizes = [size[dim] for dim in order]
    dense = all(size[dim] == 1 or stride[dim] == math.prod(sizes[place + 1 :]) for place, dim in enumerate(order))
    return order if dense else None


@kernel("aten.as_strided_scatter.default")
def as_strided_scatter(self: Array, src: Array, size: Shape, stride: Shape, storage_offset: int | None = None) -> Array:
    return combine(self.ravel(), (_storage_positions(self, size, stride, storage_offset),), src).reshape(self.shape)
