"""Norms of vectors."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.dtypes import cast, promoting, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import power
from exjax_kernels.xla.pointwise.casts import to
from exjax_kernels.xla.pointwise.elementary import absolute
from exjax_kernels.xla.reduction.reductions import Dims, amax, amin, safe_root, total
from exjax_kernels.xla.tables import aten


def _sum_of_powers(x: Array, ord: float, dim: Dims, keepdim: bool) -> Array:
    if ord == 2:
        return total((x * x.conj()).real, dim, keepdim)
    powers = power(jnp.where(x == 0, 1, absolute(x)), float(ord))  # a zero gets no gradient, whatever the order
    return total(jnp.where(x == 0, math.inf if ord < 0 else 0, powers), dim, keepdim)


@kernel("aten.linalg_vector_norm.default")
def vector_norm(
    self: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None
) -> Array:
    self = to(self, dtype)
    x = widen(self)
    if math.isinf(ord):
        norm = (amax if ord > 0 else amin)(absolute(x), dim, keepdim)
    else:
        norm = _sum_of_powers(x, ord, dim, keepdim)
        norm = norm if ord in (0, 1) else safe_root(norm, ord)
    return cast(norm, self.real.dtype)


@kernel("aten.linalg__powsum.default")
def powsum(
    self: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None
) -> Array:
    self = to(self, dtype)
    return cast(_sum_of_powers(widen(self), ord, dim, keepdim), self.real.dtype)


@kernel(*aten("norm.Scalar,ScalarOpt_dim,ScalarOpt_dtype,ScalarOpt_dim_dtype frobenius_norm.dim"))
def norm(
    self: Array, p: float | None = None, dim: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None
) -> Array:
    return vector_norm(self, 2 if p is None else p, dim, keepdim, dtype)


def _slice_norms(x: Array, ord: float, dim: int) -> Array:
    others = tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)
    return vector_norm(x, ord, others, keepdim=True) if others else vector_norm(x[..., None], ord, -1)


@kernel("aten.norm_except_dim.default")
def norm_except_dim(v: Array, pow: int = 2, dim: int = 0) -> Array:
    """Here the dim -1 stands for no dim."""
    return vector_norm(v, pow) if dim == -1 else _slice_norms(v, pow, dim)


@kernel("aten.renorm.default")
@promoting()
def renorm(self: Array, p: float, dim: int, maxnorm: float) -> Array:
    norms = _slice_norms(self, p, dim)
    return self * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)
