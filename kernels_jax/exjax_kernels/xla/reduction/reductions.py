"""Sums, moments and extremes over dims."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type, index_dtype, is_inexact, promoting, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import div
from exjax_kernels.xla.pointwise.casts import to_accumulator
from exjax_kernels.xla.tables import aten

Dims = int | tuple[int, ...] | None


def reduced_axes(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dims mean all of them, and a 0-d tensor accepts the dims 0 and -1."""
    dims = (dim,) if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in dims) if dims and x.ndim else tuple(range(x.ndim))


def _count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in reduced_axes(x, dim))


def _accumulate(reduce: Callable[..., Array], x: Array, dim: Dims, keepdim: bool) -> Array:
    wide = widen(x)
    return cast(reduce(wide, reduced_axes(x, dim), wide.dtype, keepdims=keepdim), x.dtype)


@kernel("aten.sum.default", "aten.sum.dim_IntList")
def total(self: Array, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None) -> Array:
    return _accumulate(jnp.sum, to_accumulator(self, dtype), dim, keepdim)


@kernel("aten.nansum.default")
def nansum(self: Array, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None) -> Array:
    return total(jnp.where(jnp.isnan(self), jnp.zeros_like(self), self), dim, keepdim, dtype)


@kernel("aten.prod.default", "aten.prod.dim_int")
def prod(self: Array, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None) -> Array:
    return _accumulate(jnp.prod, to_accumulator(self, dtype), dim, keepdim)


@kernel("aten.count_nonzero.default", "aten.count_nonzero.dim_IntList")
def count_nonzero(self: Array, dim: Dims = None) -> Array:
    return total(self != 0, dim)


@kernel("aten.sum_to_size.default")
def sum_to_size(self: Array, size: tuple[int, ...]) -> Array:
    padded = (None,) * (self.ndim - len(size)) + size
    axes = tuple(axis for axis, length in enumerate(padded) if length != self.shape[axis])
    return total(self, axes).reshape(size) if axes else to_accumulator(self, None)


@kernel("aten.mean.default", "aten.mean.dim")
def mean(self: Array, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None) -> Array:
    dtype = self.dtype if dtype is None else dtype
    return cast(div(total(self, dim, keepdim, compute_type(dtype)), _count(self, dim)), dtype)


@kernel("aten.nanmean.default")
def nanmean(self: Array, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None) -> Array:
    return div(nansum(self, dim, keepdim, dtype), total(~jnp.isnan(self), dim, keepdim))


def safe_root(x: Array, degree: float = 2) -> Array:
    """The last step of a norm, whose gradient at 0 is 0."""
    positive = jnp.where(x == 0, 1, x)
    return jnp.where(
        x == 0, 0 if degree > 0 else math.inf, jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree)
    )


def _register_spread(name: str, finish: Callable[[Array], Array], with_mean: bool) -> None:
    @kernel(*aten(f"{name}.default,dim,correction"))
    @promoting()
    def spread(
        self: Array, dim: Dims = None, unbiased: bool = True, correction: float | None = None, keepdim: bool = False
    ) -> Array | tuple[Array, Array]:
        centre = mean(self, dim, keepdim=True)
        deviation = self - centre
        freedom = cast(_count(self, dim), deviation.real.dtype) - (int(unbiased) if correction is None else correction)
        result = finish(total((deviation * deviation.conj()).real, dim, keepdim) / jnp.maximum(freedom, 0))
        return (result, centre.reshape(result.shape)) if with_mean else result


_register_spread("var", lambda variance: variance, with_mean=False)
_register_spread("var_mean", lambda variance: variance, with_mean=True)
_register_spread("std", safe_root, with_mean=False)
_register_spread("std_mean", safe_root, with_mean=True)


def _extreme(reduce: Callable[..., Array], self: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    axes = reduced_axes(self, dim)
    result = _float_extreme(reduce, axes, self) if is_inexact(self.dtype) else reduce(self, axes, keepdims=True)
    return result if keepdim else result.squeeze(axes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _float_extreme(reduce: Callable[..., Array], axes: tuple[int, ...], x: Array) -> Array:
    # XLA's vectorised reductions on a CPU can drop a NaN.
    return jnp.where(jnp.isnan(x).any(axes, keepdims=True), math.nan, reduce(x, axes, keepdims=True))


@_float_extreme.defjvp
def _shared_among_ties(
    reduce: Callable[..., Array], axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    result = _float_extreme(reduce, axes, *primals)
    ties = cast(primals[0] == result, compute_type(result.dtype))
    shares = jnp.where(jnp.isnan(result), math.nan, cast(ties / ties.sum(axes, keepdims=True), result.dtype))
    return result, jnp.sum(tangents[0] * shares, axes, keepdims=True)


amax = kernel("aten.amax.default", "aten.max.default")(partial(_extreme, jnp.max))
amin = kernel("aten.amin.default", "aten.min.default")(partial(_extreme, jnp.min))


@kernel("aten.aminmax.default", "aten._aminmax.default", "aten._aminmax.dim")
def aminmax(self: Array, dim: Dims = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(self, dim, keepdim), amax(self, dim, keepdim)


def _position(find: Callable[..., Array], self: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return cast(find(self, dim if self.ndim else None, keepdims=keepdim), index_dtype())


kernel("aten.argmax.default")(partial(_position, jnp.argmax))
kernel("aten.argmin.default")(partial(_position, jnp.argmin))


def pick(x: Array, indices: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The elements at `indices`, which has size 1 along `dim`, and those indices. Only they get a gradient."""
    if not x.ndim:
        return x, jnp.zeros((), index_dtype())
    values, indices = jnp.take_along_axis(x, indices, dim, mode="promise_in_bounds"), cast(indices, index_dtype())
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme_with_index(find: Callable[..., Array], self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return pick(self, _position(find, self, dim, keepdim=True), dim, keepdim)


kernel("aten.max.dim")(partial(_extreme_with_index, jnp.argmax))
kernel("aten.min.dim")(partial(_extreme_with_index, jnp.argmin))


def _quantify(reduce: Callable[..., Array], self: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    """Unlike in other reductions, an empty list of dims reduces nothing, and uint8 stays uint8."""
    result = reduce(cast(self, np.bool_), () if dim == () else reduced_axes(self, dim), keepdims=keepdim)
    return cast(result, np.uint8) if self.dtype == np.uint8 else result


kernel(*aten("all.default,dim,dims _is_all_true"))(partial(_quantify, jnp.all))
kernel(*aten("any.default,dim,dims _is_any_true"))(partial(_quantify, jnp.any))


@kernel("aten.hash_tensor.default")
def hash_tensor(self: Array, ctx: Context, dim: Dims = None, keepdim: bool = False) -> Array:
    """The xor of the elements' bits, as float64 or int64."""
    if is_inexact(self.dtype) and ctx.platform == "tpu":
        raise UnsupportedError("a float's hash is made of its bits as float64, which a TPU does not have")
    bits = cast(self, np.float64).view(np.uint64) if is_inexact(self.dtype) else cast(self, np.int64).astype(np.uint64)
    axes = reduced_axes(self, dim)
    result = lax.reduce(bits, np.uint64(0), lax.bitwise_xor, axes)
    return jnp.expand_dims(result, axes) if keepdim else result
