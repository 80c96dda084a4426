"""Linear systems, inverses and determinants."""

import math

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.factorizations import Results, adjoint, identity, lu_factor_ex, permutation
from exjax_kernels.xla.spellings import renamed


def _same_batch(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


@kernel("aten.linalg_solve_triangular.default")
def solve_triangular(self: Array, B: Array, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    A, B = _same_batch(self, B)
    return lax.linalg.triangular_solve(A, B, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@kernel("aten.triangular_solve.default")
def triangular_solve(self: Array, A: Array, upper: bool, transpose: bool, unitriangular: bool) -> Results:
    X = solve_triangular(A.mT if transpose else A, self, upper != transpose, True, unitriangular)
    return X, _same_batch(A, self)[0]


@kernel("aten.cholesky_solve.default")
def cholesky_solve(self: Array, input2: Array, upper: bool, ctx: Context) -> Array:
    L, B = _same_batch(adjoint(input2) if upper else input2, self)

    def multiply(X: Array) -> Array:
        return jnp.matmul(L, jnp.matmul(adjoint(L), X, precision=ctx.precision), precision=ctx.precision)

    def solve(_: object, B: Array) -> Array:
        return solve_triangular(adjoint(L), solve_triangular(L, B, upper=False), upper=True)

    # Differentiating `multiply` gives the unread triangle a gradient too, as PyTorch does.
    return lax.custom_linear_solve(multiply, B, solve, lambda _, B: solve(_, B.conj()).conj())


@kernel("aten.cholesky_inverse.default")
def cholesky_inverse(self: Array, upper: bool, ctx: Context) -> Array:
    ctx.check(jnp.diagonal(self, 0, -2, -1) != 0, "the Cholesky factor is singular: its diagonal has a zero")
    return cholesky_solve(identity(self), self, upper, ctx)


def _lu_solve(LU: Array, rows: Array, B: Array, of_adjoint: bool) -> Array:
    LU, rows, B = _same_batch(LU, rows[..., None], B)
    if of_adjoint:
        X = solve_triangular(adjoint(LU), solve_triangular(adjoint(LU), B, False), True, unitriangular=True)
        return jnp.take_along_axis(X, jnp.argsort(rows, -2), -2)
    return solve_triangular(LU, solve_triangular(LU, jnp.take_along_axis(B, rows, -2), False, unitriangular=True), True)


@kernel("aten.linalg_lu_solve.default")
def linalg_lu_solve(LU: Array, pivots: Array, B: Array, left: bool, adjoint: bool, ctx: Context) -> Array:
    rows = permutation(pivots, LU.shape[-1], ctx)
    return _lu_solve(LU, rows, B, adjoint) if left else _lu_solve(LU, rows, B.mT.conj(), not adjoint).mT.conj()


@kernel("aten.lu_solve.default")
def lu_solve(self: Array, LU_data: Array, LU_pivots: Array, ctx: Context) -> Array:
    return linalg_lu_solve(LU_data, LU_pivots, self, True, False, ctx)


@kernel("aten._linalg_solve_ex.default")
def solve_with_factors(A: Array, B: Array, left: bool, check_errors: bool, ctx: Context) -> Results:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        X, *factors = solve_with_factors(A if left else A.mT, B[..., None], True, check_errors, ctx)
        return X[..., 0], *factors
    X = jnp.linalg.solve(A, B) if left else jnp.linalg.solve(A.mT, B.mT).mT
    return X, *lu_factor_ex(lax.stop_gradient(A), check_errors, ctx)


@kernel("aten.linalg_solve_ex.default")
def solve_ex(A: Array, B: Array, left: bool, check_errors: bool, ctx: Context) -> Results:
    X, _, _, info = solve_with_factors(A, B, left, check_errors, ctx)
    return X, info


@kernel("aten.linalg_solve.default")
def solve(A: Array, B: Array, left: bool, ctx: Context) -> Array:
    return solve_ex(A, B, left, True, ctx)[0]


@kernel("aten.linalg_inv_ex.default")
def inv_ex(A: Array, check_errors: bool, ctx: Context) -> Results:
    return solve_ex(A, identity(A), True, check_errors, ctx)


@kernel("aten.linalg_inv.default")
def inv(A: Array, ctx: Context) -> Array:
    return inv_ex(A, True, ctx)[0]


@kernel("aten.linalg_tensorinv.default")
def tensorinv(self: Array, ind: int, ctx: Context) -> Array:
    size = math.prod(self.shape[:ind])
    return inv(self.reshape(size, size), ctx).reshape(self.shape[ind:] + self.shape[:ind])


@kernel("aten.linalg_tensorsolve.default")
def tensorsolve(self: Array, other: Array, dims: tuple[int, ...] | None, ctx: Context) -> Array:
    A = jnp.moveaxis(self, dims, range(-len(dims), 0)) if dims else self
    return solve(A.reshape(other.size, other.size), other.ravel(), True, ctx).reshape(A.shape[other.ndim :])


@kernel("aten.linalg_det.default")
def det(A: Array) -> Array:
    return jnp.linalg.det(A) if A.size else jnp.ones(A.shape[:-2], A.dtype)


@kernel("aten.linalg_slogdet.default")
def slogdet(A: Array) -> Results:
    return tuple(jnp.linalg.slogdet(A))


@kernel("aten.logdet.default")
def logdet(self: Array) -> Array:
    sign, magnitude = slogdet(self)
    return jnp.log(sign) + magnitude if jnp.iscomplexobj(self) else jnp.where(sign == -1, math.nan, magnitude)


@kernel("aten._linalg_det.default")
def det_with_factors(A: Array, ctx: Context) -> Results:
    return det(A), *lu_factor_ex(lax.stop_gradient(A), False, ctx)[:2]


@kernel("aten._linalg_slogdet.default")
def slogdet_with_factors(A: Array, ctx: Context) -> Results:
    return *slogdet(A), *lu_factor_ex(lax.stop_gradient(A), False, ctx)[:2]


# The older names call the matrix `self`.
kernel("aten.inverse.default")(renamed(inv, self="A"))
kernel("aten.det.default")(renamed(det, self="A"))
kernel("aten.slogdet.default")(renamed(slogdet, self="A"))
