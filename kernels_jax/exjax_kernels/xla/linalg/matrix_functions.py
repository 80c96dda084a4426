"""Norms, condition numbers, powers and exponentials of matrices."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.factorizations import identity
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.solvers import inv, inv_ex
from exjax_kernels.xla.linalg.spectra import svdvals
from exjax_kernels.xla.linalg.vector_norms import vector_norm
from exjax_kernels.xla.pointwise.casts import to
from exjax_kernels.xla.reduction.reductions import amax, amin, total
from exjax_kernels.xla.tables import precisely

Axes = tuple[int, ...]
_MOST_SQUARINGS = 64


@kernel("aten.linalg_matrix_norm.default", "aten.linalg_matrix_norm.str_ord")
def matrix_norm(
    self: Array,
    ord: float | str,
    ctx: Context,
    dim: Axes = (-2, -1),
    keepdim: bool = False,
    dtype: np.dtype | None = None,
) -> Array:
    if ord == "fro":
        return vector_norm(self, 2, dim, keepdim, dtype)
    A = jnp.moveaxis(to(self, dtype), dim, (-2, -1))
    if isinstance(ord, str):
        norm = total(svdvals(A, ctx), -1)
    else:
        sizes = svdvals(A, ctx) if abs(ord) == 2 else vector_norm(A, 1, -2 if abs(ord) == 1 else -1)
        norm = (amax if ord > 0 else amin)(sizes, -1) if sizes.shape[-1] else total(sizes, -1)
    return jnp.expand_dims(norm, dim) if keepdim else norm


@kernel("aten.nuclear_norm.default", "aten.nuclear_norm.dim")
def nuclear_norm(self: Array, keepdim: bool, ctx: Context, dim: Axes = (-2, -1)) -> Array:
    return matrix_norm(self, "nuc", ctx, dim, keepdim)


@kernel("aten.linalg_norm.default", "aten.linalg_norm.ord_str")
def linalg_norm(
    self: Array, ord: float | str | None, dim: Axes | None, keepdim: bool, dtype: np.dtype | None, ctx: Context
) -> Array:
    if isinstance(ord, str) or (ord is not None and len(dim or self.shape) == 2):
        return matrix_norm(self, ord, ctx, dim or (0, 1), keepdim, dtype)
    return vector_norm(self, 2 if ord is None else ord, dim, keepdim, dtype)


@kernel("aten.linalg_cond.default", "aten.linalg_cond.p_str")
def cond(self: Array, p: float | str | None, ctx: Context) -> Array:
    if self.size == 0:
        return jnp.zeros(self.shape[:-2], self.real.dtype)
    if p is None or p in (2, -2):
        S = svdvals(self, ctx)
        return S[..., -1] / S[..., 0] if p == -2 else S[..., 0] / S[..., -1]
    inverse, info = inv_ex(self, False, ctx)
    norms = matrix_norm(self, p, ctx) * matrix_norm(jnp.where(info[..., None, None] > 0, 0, inverse), p, ctx)
    return jnp.where((info > 0) | jnp.isnan(norms), math.inf, norms)


@kernel("aten.linalg_matrix_power.default", "aten.matrix_power.default")
def matrix_power(self: Array, n: int, ctx: Context) -> Array:
    if n <= 1:
        return self if n == 1 else identity(self) if n == 0 else matrix_power(inv(self, ctx), -n, ctx)
    even = matrix_power(product(jnp.matmul, self, self, ctx, self.dtype), n // 2, ctx)
    return product(jnp.matmul, self, even, ctx, self.dtype) if n % 2 else even


@kernel("aten.linalg_matrix_exp.default", "aten.matrix_exp.default")
def matrix_exp(self: Array, ctx: Context) -> Array:
    """Halve the matrix until its norm is 1, sum the Taylor series to rounding error, and square back."""
    if self.dtype.itemsize < 4:
        raise UnsupportedError(f"PyTorch's matrix_exp overflows in {self.dtype}; compute it in float32")
    return precisely(partial(_exponential, ctx=ctx))(self)  # each squaring doubles the error


def _exponential(A: Array, ctx: Context) -> Array:
    matmul = partial(jnp.matmul, precision=ctx.precision)
    norm = abs(lax.stop_gradient(A)).sum(-2, keepdims=True).max(-1, keepdims=True, initial=1)
    halvings = jnp.ceil(jnp.log2(norm))
    small, series = A * cast(0.5**halvings, A.dtype), identity(A)
    for k in range(18 if norm.dtype == np.float64 else 11, 0, -1):
        series = identity(A) + matmul(small, series) / k

    def square(i: Array, X: Array) -> Array:
        return lax.cond((i < halvings).any(), lambda: jnp.where(i < halvings, matmul(X, X), X), lambda: X)

    result = lax.fori_loop(0, _MOST_SQUARINGS, square, series)
    return jnp.where(halvings > _MOST_SQUARINGS, math.nan, result)
