"""Ops that give the same elements another shape or order. Here a view is an ordinary function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import ExecutionError
from exjax_ir.graph import Node
from exjax_ir.layout import Order
from exjax_kernels.registry import kernel
from exjax_kernels.xla.spellings import renamed
from exjax_kernels.xla.tables import with_gradient_of

Shape = Sequence[int]
_LONGS = np.int64, np.uint64


@kernel("aten.alias.default", "aten.alias_copy.default", "aten.clone.default", "aten._lazy_clone.default")
@kernel("aten.lift.default", "aten.lift_fresh.default", "aten.lift_fresh_copy.default")
@kernel("aten.contiguous.default", "aten.pin_memory.default", "aten._pin_memory.default")
def alias(self: Array) -> Array:
    return self


@kernel("aten.detach.default", "aten.detach_copy.default", "aten.data.default")
def detach(self: Array) -> Array:
    return lax.stop_gradient(self)


@kernel("exjax.write_detached")
def write_detached(self: Array, value: Array) -> Array:
    """`self` after a write through `detach()`, which autograd does not see: it has `value`, and its old derivative."""
    return with_gradient_of(value, self)


@kernel("exjax.if_sizes")
def if_sizes(self: Array, cases: Sequence[Sequence[tuple[int, int]]], then: Array, otherwise: Array) -> Array:
    """`then` if `self` has all the sizes that one of `cases` gives to some of its dims."""
    if any(map(jax.export.is_symbolic_dim, self.shape)):
        holds = [jnp.stack([jnp.asarray(self.shape[dim]) == size for dim, size in case]).all() for case in cases]
        return jnp.where(jnp.stack(holds).any(), then, otherwise)
    return then if any(all(self.shape[dim] == size for dim, size in case) for case in cases) else otherwise


@kernel("aten.view.default", "aten.view_copy.default", "aten._unsafe_view.default", "aten._reshape_copy.default")
def view(self: Array, size: Shape) -> Array:
    if -1 in size and any(isinstance(n, int) and not n for n in size):
        raise ExecutionError(
            f"the -1 in {list(size)} could be any size, since the tensor is empty, and PyTorch refuses that too; "
            "give a batch of at least one, or spell that size out in the model"
        )
    # JAX works out a -1 only where it can prove that symbolic sizes divide, which the export has established.
    if -1 in size and jax.export.is_symbolic_dim(self.size):
        size = [self.size // -math.prod(size) if n == -1 else n for n in size]
    return jnp.reshape(self, size)


kernel("aten.reshape.default")(renamed(view, shape="size"))


@kernel("aten._reshape_alias.default", "aten._reshape_alias_copy.default")
def reshape_alias(self: Array, size: Shape, stride: Shape) -> Array:
    return jnp.reshape(self, size)


@kernel("aten.reshape_as.default", "aten.view_as.default")
def reshape_as(self: Array, other: Array) -> Array:
    return jnp.reshape(self, other.shape)


@kernel("aten.view.dtype", "aten.view_copy.dtype")
def view_dtype(self: Array, dtype: np.dtype) -> Array:
    """A TPU holds an integer of 64 bits as two words, and has no bitcast for it."""
    array = jnp.asarray(self)
    if array.dtype.itemsize == np.dtype(dtype).itemsize:
        return array.view(dtype)
    if array.dtype in _LONGS:
        words = jnp.stack([array, array >> 32], -1).astype(np.uint32)
        array = words.reshape(*array.shape[:-1], 2 * array.shape[-1])
    if dtype in _LONGS:
        words = array.view(np.uint32).astype(dtype)
        return words[..., ::2] | words[..., 1::2] << 32
    return array.view(dtype)


@kernel("aten.flatten.using_ints")
def flatten(self: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    shape = self.shape or (1,)
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    return jnp.reshape(self, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@kernel("aten.unflatten.int")
def unflatten(self: Array, dim: int, sizes: Shape) -> Array:
    dim %= self.ndim
    known = math.prod(size for size in sizes if size != -1)
    sizes = [self.shape[dim] // known if size == -1 else size for size in sizes]
    return jnp.reshape(self, (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))


@kernel("aten.squeeze.default", "aten.squeeze.dim", "aten.squeeze.dims")
@kernel("aten.squeeze_copy.default", "aten.squeeze_copy.dim", "aten.squeeze_copy.dims")
def squeeze(self: Array, dim: int | Shape | None = None) -> Array:
    dims = range(self.ndim) if dim is None or self.ndim == 0 else (dim,) if isinstance(dim, int) else dim
    return jnp.squeeze(self, tuple(axis for axis in dims if self.shape[axis] == 1))


@kernel("aten.unsqueeze.default", "aten.unsqueeze_copy.default")
def unsqueeze(self: Array, dim: int) -> Array:
    return jnp.expand_dims(self, dim)


@kernel("aten.permute.default", "aten.permute_copy.default")
def permute(self: Array, dims: Shape) -> Array:
    return jnp.transpose(self, dims)


@kernel("aten.transpose.int", "aten.transpose_copy.int", "aten.swapdims.default")
def transpose(self: Array, dim0: int, dim1: int) -> Array:
    return jnp.swapaxes(self, dim0, dim1) if self.ndim else self


kernel("aten.swapaxes.default")(renamed(transpose, axis0="dim0", axis1="dim1"))


@kernel("aten.movedim.int", "aten.movedim.intlist", "aten.moveaxis.int", "aten.moveaxis.intlist")
def movedim(self: Array, source: int | Shape, destination: int | Shape) -> Array:
    return jnp.moveaxis(self, source, destination) if self.ndim else self


@kernel("aten.expand.default", "aten.expand_copy.default", "aten.broadcast_to.default")
def expand(self: Array, size: Shape, implicit: bool = False) -> Array:
    return jnp.broadcast_to(self, [self.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


@kernel("aten.expand_as.default")
def expand_as(self: Array, other: Array) -> Array:
    return jnp.broadcast_to(self, other.shape)


@kernel("aten.broadcast_tensors.default")
def broadcast_tensors(tensors: Sequence[Array]) -> list[Array]:
    return jnp.broadcast_arrays(*tensors)


@kernel("aten.repeat.default")
def repeat(self: Array, repeats: Shape) -> Array:
    return jnp.tile(self, repeats)


kernel("aten.tile.default")(renamed(repeat, dims="repeats"))


@kernel("aten.repeat_interleave.self_int")
def repeat_interleave(self: Array, repeats: int, dim: int | None = None, output_size: int | None = None) -> Array:
    return jnp.repeat(self, repeats, dim if self.ndim else None)


@kernel("aten.flip.default")
def flip(self: Array, dims: Shape) -> Array:
    return jnp.flip(self, tuple(dims)) if self.ndim else self


@kernel("aten.rot90.default")
def rot90(self: Array, k: int = 1, dims: Shape = (0, 1)) -> Array:
    return jnp.rot90(self, k, (dims[0], dims[1]))


@kernel("aten.roll.default")
def roll(self: Array, shifts: Shape, dims: Shape = ()) -> Array:
    if not dims:
        return roll(self.ravel(), shifts, (0,)).reshape(self.shape)
    for shift, dim in zip(shifts, dims if self.size else ()):
        cut = -shift % self.shape[dim]
        self = jnp.concatenate(
            [lax.slice_in_dim(self, cut, None, axis=dim), lax.slice_in_dim(self, 0, cut, axis=dim)], dim
        )
    return self


@kernel("aten.resize.default")
def resize(self: Array, size: Shape) -> Array:
    """New elements, which PyTorch leaves uninitialised, are zeros."""
    kept = self.ravel()[: math.prod(size)]
    return jnp.pad(kept, (0, math.prod(size) - kept.size)).reshape(size)


@kernel("aten.resize_as.default")
def resize_as(self: Array, the_template: Array) -> Array:
    return resize(self, the_template.shape)


def _matrix_transpose(self: Array) -> Array:
    return transpose(self, -2, -1)


def _adjoint(self: Array) -> Array:
    return _matrix_transpose(self).conj()


_OF_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    "t": jnp.transpose,
    "t_copy": jnp.transpose,
    "numpy_T": jnp.transpose,
    "mT": _matrix_transpose,
    "mH": _adjoint,
    "matrix_H": _adjoint,
    "adjoint": _adjoint,
    "ravel": jnp.ravel,
    "fliplr": jnp.fliplr,
    "flipud": jnp.flipud,
}
_AT_LEAST = {name: getattr(jnp, name) for name in ("atleast_1d", "atleast_2d", "atleast_3d")}


def _of_one(fn: Callable[..., Any]) -> Callable[[Array], Array]:
    return lambda self: fn(self)


def _of_each(fn: Callable[..., Any]) -> Callable[[Sequence[Array]], list[Array]]:
    return lambda tensors: [fn(tensor) for tensor in tensors]


for _name, _fn in (_OF_ONE_TENSOR | _AT_LEAST).items():
    kernel(f"aten.{_name}.default")(_of_one(_fn))
for _name, _fn in _AT_LEAST.items():
    kernel(f"aten.{_name}.Sequence")(_of_each(_fn))


def permutation(node: Node) -> Order:
    """Where each dim of a permuting op's result comes from."""
    rank, args = node.output.tensor.rank, node.args
    dims = list(range(rank))
    if "dims" in args:
        return tuple(dim % rank for dim in args["dims"])
    if node.op == "aten.numpy_T.default" or rank < 2:
        return tuple(reversed(dims))
    first, second = [dim for name, dim in args.items() if name != "self"] or (-2, -1)
    dims[first], dims[second] = dims[second], dims[first]
    return tuple(dims)
