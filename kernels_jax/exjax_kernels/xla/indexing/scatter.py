"""Writing elements at positions that tensors give. None of these ops leaves the jit, not even with a mask."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Operand, Scalar, cast, index_dtype, is_inexact
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import Indices, checked, clamped, is_mask, subscript, take_rows
from exjax_kernels.xla.pointwise.arithmetic import times
from exjax_kernels.xla.spellings import renamed

Subscript = tuple[Any, ...]


def combine(x: Array, at: Subscript, values: Operand, reduce: str = "set", include_self: bool = True) -> Array:
    """`x[at] = values`, or a reduction over all that meets in one element. Positions out of range are dropped."""
    x, values = jnp.asarray(x), cast(values, x.dtype)
    if x.size == 0:
        return x
    if not include_self:
        x = combine(x, at, identity(reduce, x.dtype))
    if reduce == "mean":
        counts = combine(jnp.full(x.shape, include_self, np.int32), at, 1, "sum")
        total, counts = combine(x, at, values, "sum"), cast(jnp.maximum(counts, 1), x.dtype)
        return total / counts if is_inexact(x.dtype) else cast(total // counts, x.dtype)
    if x.dtype == np.bool_:
        reduce = {"sum": "amax", "prod": "amin"}.get(reduce, reduce)
    if reduce == "prod" and is_inexact(x.dtype):
        places = lax.iota(index_dtype(), x.size).reshape(x.shape).at[at].get(mode="fill", fill_value=x.size)
        return _multiply_at(x.ravel(), places, jnp.broadcast_to(values, places.shape)).reshape(x.shape)
    method = {"set": "set", "sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    return getattr(x.at[at], method)(values, mode="drop")


def identity(reduce: str, dtype: np.dtype) -> Scalar:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == np.bool_:
        return reduce == "amin"
    lowest, highest = (-np.inf, np.inf) if is_inexact(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return highest if reduce == "amin" else lowest


@jax.custom_jvp
def _multiply_at(x: Array, places: Array, factors: Array) -> Array:
    """JAX has no derivative for this when places repeat."""
    return x.at[places].multiply(factors, mode="drop")


@_multiply_at.defjvp
def _multiply_at_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, places, factors), (dx, _, dfactors) = primals, tangents
    product = _multiply_at(x, places, factors)
    is_zero = factors == 0
    nonzero = jnp.where(is_zero, 1, factors)
    other_zeros = take_rows(jnp.zeros(x.shape, np.int32).at[places].add(is_zero, mode="drop"), places) - is_zero
    others = jnp.where(other_zeros == 0, take_rows(_multiply_at(x, places, nonzero), places) / nonzero, 0)
    return product, (dx * _multiply_at(jnp.ones_like(x), places, factors)).at[places].add(
        others * dfactors, mode="drop"
    )


def _along(self: Array, dim: int, index: Array, values: Operand, ctx: Context, *how: Any, wrap: bool = False) -> Array:
    """Write whole slices along `dim`."""
    x = jnp.atleast_1d(self)
    dim %= x.ndim
    positions = checked(index.ravel(), x.shape[dim], ctx, wrap=wrap)
    shape = (*x.shape[:dim], positions.size, *x.shape[dim + 1 :])
    values = jnp.broadcast_to(cast(values, x.dtype), shape)
    return combine(x, (slice(None),) * dim + (positions,), values, *how).reshape(self.shape)


@kernel("aten.index_copy.default")
def index_copy(self: Array, dim: int, index: Array, source: Array, ctx: Context) -> Array:
    return _along(self, dim, index, source, ctx)


@kernel("aten.index_add.default")
def index_add(self: Array, dim: int, index: Array, source: Array, ctx: Context, alpha: Scalar = 1) -> Array:
    return _along(self, dim, index, times(source, alpha), ctx, "sum")


@kernel("aten.index_reduce.default")
def index_reduce(
    self: Array, dim: int, index: Array, source: Array, reduce: str, ctx: Context, include_self: bool = True
) -> Array:
    return _along(self, dim, index, source, ctx, reduce, include_self)


@kernel("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def index_fill(self: Array, dim: int, index: Array, value: Operand, ctx: Context) -> Array:
    return _along(self, dim, index, value, ctx, wrap=True)


@kernel("aten.put.default")
def put(self: Array, index: Array, source: Array, ctx: Context, accumulate: bool = False) -> Array:
    reduce = "sum" if accumulate else "set"
    return _along(self.ravel(), 0, index, source.ravel(), ctx, reduce, wrap=True).reshape(self.shape)


@kernel("exjax.put_where")
def put_where(self: Array, index: Array, source: Array, mask: Array) -> Array:
    """`put`, of those elements alone for which `mask` holds."""
    return combine(self.ravel(), (jnp.where(mask, index, self.size),), source).reshape(self.shape)


@kernel("aten.scatter.src", "aten.scatter.reduce", "aten.scatter_reduce.two")
def scatter(
    self: Array, dim: int, index: Array, src: Operand, ctx: Context, reduce: str = "set", include_self: bool = True
) -> Array:
    if index.size == 0:
        return self
    x, index, values = jnp.atleast_1d(self), jnp.atleast_1d(index), cast(src, self.dtype)
    at = list(jnp.indices(index.shape, index_dtype(), sparse=True))
    at[dim] = checked(index, x.shape[dim], ctx)
    values = lax.slice(values, [0] * index.ndim, index.shape) if values.ndim else values
    reduce = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(reduce, reduce)
    return combine(x, tuple(at), values, reduce, include_self).reshape(self.shape)


kernel("aten.scatter.value", "aten.scatter.value_reduce")(renamed(scatter, value="src"))
kernel("aten.scatter_add.default")(functools.partial(scatter, reduce="sum"))


@kernel("aten.index_put.default", "aten._unsafe_index_put.default", "aten._index_put_impl.default")
def index_put(
    self: Array, indices: Indices, values: Operand, ctx: Context, accumulate: bool = False, unsafe: bool = False
) -> Array:
    values, reduce = cast(values, self.dtype), "sum" if accumulate else "set"
    if not any(map(is_mask, indices)):
        return combine(self, subscript(indices, self.shape, ctx), values, reduce)
    # A mask of k dims stands for k index vectors, whose length is the number of its true elements.
    spans = [index.ndim if index is not None and is_mask(index) else 1 for index in indices]
    given = [place for place, index in enumerate(indices) if index is not None]
    adjacent = given[-1] - given[0] == len(given) - 1
    later_dims = self.ndim - (sum(spans[: given[-1] + 1]) if adjacent else sum(spans[place] for place in given))
    length = values.shape[-later_dims - 1] if values.ndim > later_dims else 1
    if len(given) == 1 and length == 1:
        (mask,) = (index for index in indices if index is not None)
        return _put_where(self, cast(mask, np.bool_), values, later_dims, accumulate)
    return combine(self, _unmasked(indices, self.shape, length, ctx), values, reduce)


def _put_where(x: Array, mask: Array, values: Array, later_dims: int, accumulate: bool) -> Array:
    """The same `values` for every true element of `mask`, whose last dim is followed by `later_dims` of `x`."""
    if values.ndim > later_dims:
        cut = values.ndim - later_dims
        shape = (*values.shape[: cut - 1], *[1] * mask.ndim, *values.shape[cut:])
        values = values.reshape(shape[max(len(shape) - x.ndim, 0) :])
    return jnp.where(mask.reshape(mask.shape + (1,) * later_dims), x + values if accumulate else values, x)


def _unmasked(indices: Indices, shape: tuple[int, ...], length: int, ctx: Context) -> Subscript:
    """A subscript with index vectors of a static length in place of the masks.

    The values or another index give that length, unless they broadcast. Then it is an upper bound, and the spare
    entries are out of range.
    """
    masks = [index for index in indices if index is not None and is_mask(index)]
    lengths = [length, *(i.shape[-1] for i in indices if i is not None and not is_mask(i) and i.ndim)]
    counts = [jnp.count_nonzero(mask) for mask in masks]
    used: Array | int
    if known := [n for n in lengths if n != 1]:
        used = bound = known[0]
    else:
        used = functools.reduce(lambda a, b: jnp.where(a == 1, b, a), counts)
        bound = functools.reduce(max_dim, (mask.size for mask in masks))
    at: list[Any] = []
    for index in indices:
        if index is None or not is_mask(index):
            at += subscript([index], shape[len(at) :], ctx)
            continue
        count = jnp.count_nonzero(index)
        ctx.check((count == used) | (count == 1), "a mask with {} true elements does not fit what is written", count)
        for positions, size in zip(jnp.nonzero(index, size=bound, fill_value=index.shape), index.shape):
            positions = jnp.where(count == 1, positions[:1], positions)
            at.append(jnp.where(jnp.arange(bound) < used, positions, size))
    return tuple(at)


@kernel("aten._unsafe_masked_index_put_accumulate.default")
def masked_index_put_accumulate(self: Array, mask: Array, indices: Indices, values: Array) -> Array:
    values = jnp.where(mask, values, jnp.zeros_like(values))
    return index_put(self, clamped(indices, self.shape), values, Context(), accumulate=True)


@kernel("aten.masked_scatter.default")
def masked_scatter(self: Array, mask: Array, source: Array, ctx: Context) -> Array:
    self, mask = jnp.broadcast_arrays(self, cast(mask, np.bool_))
    count = jnp.count_nonzero(mask)
    ctx.check(count <= source.size, f"the mask has {{}} true elements, but the source only {source.size}", count)
    positions = jnp.cumsum(mask.ravel(), dtype=index_dtype()).reshape(mask.shape) - 1
    return jnp.where(mask, take_rows(source.ravel(), jnp.where(mask, positions, source.size)), self)
