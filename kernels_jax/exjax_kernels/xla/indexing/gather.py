"""Reading elements at positions that tensors give."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar, cast, index_dtype
from exjax_kernels.registry import kernel

Indices = Sequence[Array | None]


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def checked(index: Array, size: int, ctx: Context, *, wrap: bool = False, what: str = "a dim of size") -> Array:
    """`index` with its bad entries moved just past the end, where a read gives NaN and a write is dropped.

    Only some ops `wrap` a negative index, that is, count it from the end.
    """
    index = cast(index, index_dtype())
    position = jnp.where(index < 0, index + size, index) if wrap else index
    ok = (position >= 0) & (position < size)
    ctx.check(ok, f"index {{}} is out of range for {what} {size}", index)
    return jnp.where(ok, position, size)


def subscript(indices: Indices, shape: Sequence[int], ctx: Context) -> tuple[Any, ...]:
    """What NumPy would have between the brackets."""
    return tuple(slice(None) if i is None else checked(i, size, ctx, wrap=True) for i, size in zip(indices, shape))


def _nonempty(x: Array, dim: int) -> Array:
    """JAX refuses to gather from an empty dim, even when it is asked for nothing."""
    shape = list(x.shape)
    shape[dim] = 1
    return jnp.zeros(shape, x.dtype) if x.shape[dim] == 0 else jnp.asarray(x)


@kernel("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(self: Array, indices: Indices, ctx: Context) -> Array:
    at = subscript(indices, self.shape, ctx)
    for dim, tensor in enumerate(indices):
        self = self if tensor is None else _nonempty(self, dim)
    return self.at[at].get(mode="fill")


@kernel("aten._unsafe_masked_index.default")
def masked_index(self: Array, mask: Array, indices: Indices, fill: Scalar) -> Array:
    return jnp.where(mask, index(self, clamped(indices, self.shape), Context()), cast(fill, self.dtype))


def clamped(indices: Indices, shape: Sequence[int]) -> Indices:
    return [None if i is None else jnp.clip(i, -size, size - 1) for i, size in zip(indices, shape)]


def take_rows(x: Array, positions: Array, dim: int = 0) -> Array:
    """`positions` are `checked`."""
    return jnp.take(_nonempty(x, dim), positions, dim, mode="fill")


@kernel("aten.index_select.default")
def index_select(self: Array, dim: int, index: Array, ctx: Context) -> Array:
    if self.ndim == 0:
        return index_select(self[None], 0, index, ctx).reshape(())
    return take_rows(self, checked(index.ravel(), self.shape[dim], ctx), dim)


@kernel("aten.take.default")
def take(self: Array, index: Array, ctx: Context) -> Array:
    return take_rows(self.ravel(), checked(index, self.size, ctx, wrap=True, what="a tensor of size"))


@kernel("aten.gather.default")
def gather(self: Array, dim: int, index: Array, ctx: Context, sparse_grad: bool = False) -> Array:
    if index.size == 0:
        return jnp.zeros(index.shape, self.dtype)
    x, positions = jnp.atleast_1d(self), jnp.atleast_1d(index)
    dim %= x.ndim
    # The index does not broadcast: where it is smaller, it reads the leading part.
    x = lax.slice(x, [0] * x.ndim, [*positions.shape[:dim], x.shape[dim], *positions.shape[dim + 1 :]])
    positions = checked(positions, x.shape[dim], ctx)
    return jnp.take_along_axis(_nonempty(x, dim), positions, dim, mode="fill").reshape(index.shape)


@kernel("aten.take_along_dim.default")
def take_along_dim(self: Array, indices: Array, ctx: Context, dim: int | None = None) -> Array:
    if dim is None:
        return gather(self.ravel(), 0, indices.ravel(), ctx)
    positions = checked(indices, self.shape[dim], ctx, wrap=True)
    return jnp.take_along_axis(_nonempty(self, dim), positions, dim, mode="fill")


@kernel("aten.one_hot.default")
def one_hot(self: Array, num_classes: int, ctx: Context) -> Array:
    classes = checked(self, num_classes, ctx, what="a number of classes of")
    return cast(classes[..., None] == lax.iota(classes.dtype, num_classes), index_dtype())


@kernel("aten.nonzero_static.default")
def nonzero_static(self: Array, size: int, fill_value: int = -1) -> Array:
    if self.ndim == 0 or self.size == 0:
        return jnp.full((size, self.ndim), fill_value, index_dtype())
    return cast(jnp.argwhere(self, size=size, fill_value=fill_value), index_dtype())
