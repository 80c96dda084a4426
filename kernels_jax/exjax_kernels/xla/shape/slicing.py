"""Taking tensors apart along a dim, writing into the parts, and joining them."""

import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, promote
from exjax_kernels.registry import kernel

# PyTorch writes "up to the end" as the largest int64.
_UNBOUNDED = 2**62


def _bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    """As `slice.indices`, but also for symbolic sizes."""

    def clip(bound: int) -> int:
        if isinstance(bound, int) and bound >= _UNBOUNDED:
            return size
        return max_dim(bound + size, 0) if bound < 0 else min_dim(bound, size)

    first = 0 if start is None else clip(start)
    return first, size if end is None else max_dim(first, clip(end))


@kernel("aten.slice.Tensor", "aten.slice_copy.Tensor")
def slice_(self: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    step = min(step, _UNBOUNDED) if isinstance(step, int) else step  # XLA adds it to the size, and aborts on overflow
    return lax.slice_in_dim(self, *_bounds(self.shape[dim], start, end), step, dim % self.ndim)


@kernel("aten.slice_scatter.default")
def slice_scatter(
    self: Array, src: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    dim %= self.ndim
    start, end = _bounds(self.shape[dim], start, end)
    src = jnp.broadcast_to(cast(src, self.dtype), slice_(self, dim, start, end, step).shape)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(self, src, start, dim)
    return jnp.asarray(self).at[(slice(None),) * dim + (slice(start, end, step),)].set(src)


def _position(index: int, size: int, ctx: Context) -> int:
    # The index is only known when the program runs if it comes from `item()`.
    if isinstance(index, int) and isinstance(size, int):
        ctx.check(-size <= index < size, f"index {{}} is out of range for a dim of size {size}", index)
    return index + size if index < 0 else index


@kernel("aten.select.int", "aten.select_copy.int")
def select(self: Array, dim: int, index: int | Array, ctx: Context) -> Array:
    if isinstance(index, Array):  # a scan's, which lies in range
        return lax.dynamic_index_in_dim(self, index, dim % self.ndim, keepdims=False)
    index = _position(index, self.shape[dim], ctx)
    return jnp.squeeze(lax.slice_in_dim(self, index, index + 1, axis=dim % self.ndim), dim)


@kernel("aten.select_scatter.default")
def select_scatter(self: Array, src: Array, dim: int, index: int, ctx: Context) -> Array:
    index = _position(index, self.shape[dim], ctx)
    src = jnp.broadcast_to(cast(src, self.dtype), select(self, dim, index, ctx).shape)
    return lax.dynamic_update_index_in_dim(self, src, index, dim % self.ndim)


@kernel("aten.narrow.default", "aten.narrow_copy.default")
def narrow(self: Array, dim: int, start: int, length: int) -> Array:
    start = start + self.shape[dim] if start < 0 else start
    return lax.slice_in_dim(self, start, start + length, axis=dim % self.ndim)


@kernel("aten.narrow.Tensor")
def narrow_from_tensor(self: Array, dim: int, start: Array, length: int, ctx: Context) -> Array:
    size = self.shape[dim]
    first = jnp.where(start < 0, start + size, start)
    ctx.check((first >= 0) & (first + length <= size), f"{length} elements from {{}} on exceed the size {size}", start)
    return lax.dynamic_slice_in_dim(self, first, length, dim % self.ndim)


@kernel("aten.split_with_sizes.default", "aten.split_with_sizes_copy.default", "aten.unsafe_split_with_sizes.default")
def split_with_sizes(self: Array, split_sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return list(lax.split(self, split_sizes, dim % self.ndim)) if split_sizes else []


@kernel("aten.split.Tensor", "aten.split.sizes", "aten.split_copy.Tensor", "aten.unsafe_split.Tensor")
def split(self: Array, split_size: int | Sequence[int], dim: int = 0) -> list[Array]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(self, split_size, dim)
    if self.shape[dim] == 0:
        return [self]
    whole, rest = divmod(self.shape[dim], split_size)
    return split_with_sizes(self, [split_size] * whole + [rest] * (rest != 0), dim)


@kernel("aten.chunk.default", "aten.unsafe_chunk.default")
def chunk(self: Array, chunks: int, dim: int = 0) -> list[Array]:
    return [self] * chunks if self.shape[dim] == 0 else split(self, (self.shape[dim] + chunks - 1) // chunks, dim)


@kernel("aten.tensor_split.sections", "aten.tensor_split.indices")
def tensor_split(self: Array, sections: int | None = None, indices: Sequence[int] = (), dim: int = 0) -> list[Array]:
    if sections is None:
        return [slice_(self, dim, start, end) for start, end in itertools.pairwise([0, *indices, None])]
    size, longer = divmod(self.shape[dim], sections)
    return split_with_sizes(self, [size + (part < longer) for part in range(sections)], dim)


def _split_along(dim: int) -> Callable[..., list[Array]]:
    # hsplit cuts a vector along its only dim.
    return lambda self, sections=None, indices=(): tensor_split(self, sections, indices, min(dim, self.ndim - 1))


for _dim, _name in enumerate(["vsplit", "hsplit", "dsplit"]):
    kernel(f"aten.{_name}.int", f"aten.{_name}.array")(_split_along(_dim))


@kernel("aten.unbind.int", "aten.unbind_copy.int")
def unbind(self: Array, dim: int = 0) -> list[Array]:
    return [jnp.squeeze(part, dim) for part in split_with_sizes(self, [1] * self.shape[dim], dim)]


@kernel("aten.cat.default", "aten.concat.default", "aten.concatenate.default")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    tensors = promote(*tensors)
    # An empty vector fits any shape, and counts only for the dtype.
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]
    return jnp.concatenate(parts, dim) if parts else tensors[0]


@kernel("aten.stack.default", "aten._stack.default")
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    return cat([jnp.expand_dims(tensor, dim) for tensor in tensors], dim)


@kernel("aten.hstack.default")
def hstack(tensors: Sequence[Array]) -> Array:
    return cat([jnp.atleast_1d(tensor) for tensor in tensors], int(tensors[0].ndim > 1))


@kernel("aten.vstack.default", "aten.row_stack.default")
def vstack(tensors: Sequence[Array]) -> Array:
    return cat([jnp.atleast_2d(tensor) for tensor in tensors], 0)


@kernel("aten.dstack.default")
def dstack(tensors: Sequence[Array]) -> Array:
    return cat([jnp.atleast_3d(tensor) for tensor in tensors], 2)


@kernel("aten.column_stack.default")
def column_stack(tensors: Sequence[Array]) -> Array:
    return cat([tensor.reshape(tensor.size, 1) if tensor.ndim < 2 else tensor for tensor in tensors], 1)


@kernel("aten._chunk_cat.default")
def chunk_cat(tensors: Sequence[Array], dim: int, num_chunks: int) -> Array:
    def chunks(tensor: Array) -> Array:
        widths = [(0, -size % num_chunks if axis == dim else 0) for axis, size in enumerate(tensor.shape)]
        return jnp.pad(tensor, widths).reshape(*tensor.shape[:dim], num_chunks, -1)

    dim %= tensors[0].ndim
    return cat([chunks(tensor) for tensor in tensors], dim + 1)


@kernel("aten.meshgrid.default", "aten.meshgrid.indexing")
def meshgrid(tensors: Sequence[Array], indexing: str = "ij") -> list[Array]:
    return list(jnp.meshgrid(*map(jnp.atleast_1d, tensors), indexing=indexing))


@kernel("aten.cartesian_prod.default")
def cartesian_prod(tensors: Sequence[Array]) -> Array:
    return tensors[0] if len(tensors) == 1 else stack([grid.ravel() for grid in meshgrid(tensors)], 1)
