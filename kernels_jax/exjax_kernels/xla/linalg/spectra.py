"""Singular values and eigenvalues. The signs of vectors, and the order of the values of `eig`, are up to LAPACK."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, index_dtype
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.factorizations import Results, adjoint, hermitian_from, nothing
from exjax_kernels.xla.spellings import one_result

Tolerance = Array | float | None


def _finite(A: Array, ctx: Context) -> Array:
    """LAPACK may never return from an infinity, but it gives up at a NaN."""
    ctx.check(jnp.isfinite(A), "the matrix holds a NaN or an infinity")
    return jnp.where(jnp.isinf(A), jnp.nan, A)


@jax.custom_jvp
def _full_svd(A: Array) -> Results:
    return tuple(jnp.linalg.svd(A, full_matrices=True))


@_full_svd.defjvp
def _full_svd_jvp(primals: Results, tangents: Results) -> tuple[Results, Results]:
    """The vectors that only complete a basis are arbitrary, and get no gradient."""
    full = _full_svd(*primals)
    thin = jax.jvp(partial(jnp.linalg.svd, full_matrices=False), primals, tangents)[1]
    return full, tuple(jnp.pad(t, [(0, n - k) for n, k in zip(x.shape, t.shape)]) for x, t in zip(full, thin))


@kernel("aten.linalg_svdvals.default")
def svdvals(A: Array, ctx: Context, driver: str | None = None) -> Array:
    return jnp.linalg.svd(_finite(A, ctx), compute_uv=False)


@kernel("aten.linalg_svd.default", "aten._linalg_svd.default")
def linalg_svd(
    A: Array, full_matrices: bool, ctx: Context, compute_uv: bool = True, driver: str | None = None
) -> Results:
    """`driver` only picks one of cuSOLVER's algorithms."""
    if not compute_uv:
        return nothing(A.dtype), svdvals(A, ctx), nothing(A.dtype)
    return _full_svd(_finite(A, ctx)) if full_matrices else tuple(jnp.linalg.svd(_finite(A, ctx), full_matrices=False))


@kernel("aten.svd.default")
def svd(self: Array, some: bool, compute_uv: bool, ctx: Context) -> Results:
    if not compute_uv:
        U, V = (jnp.zeros((*self.shape[:-2], size, size), self.dtype) for size in self.shape[-2:])
        return U, svdvals(self, ctx), V
    U, S, Vh = linalg_svd(self, not some, ctx)
    return U, S, adjoint(Vh)


@kernel("aten.linalg_eigh.default")
def eigh(self: Array, UPLO: str = "L") -> Results:
    upper = UPLO.upper() == "U"
    vectors, values = lax.linalg.eigh(hermitian_from(self, upper), lower=not upper, symmetrize_input=False)
    return values, vectors


eigvalsh = kernel("aten.linalg_eigvalsh.default")(one_result(eigh))


@kernel("aten._linalg_eigh.default")
def eigh_or_values(A: Array, UPLO: str, compute_v: bool) -> Results:
    return eigh(A, UPLO) if compute_v else (eigvalsh(A, UPLO), nothing(A.dtype))


def _general(A: Array, ctx: Context) -> Array:
    if ctx.platform == "tpu":
        raise UnsupportedError("on a TPU, JAX has eigenvalues only of Hermitian matrices; use eigh, or another device")
    return _finite(A, ctx)


@kernel("aten.linalg_eig.default")
def eig(self: Array, ctx: Context) -> Results:
    return tuple(lax.linalg.eig(_general(self, ctx), compute_left_eigenvectors=False, enable_eigvec_derivs=True))


@kernel("aten.linalg_eigvals.default", "aten._linalg_eigvals.default")
def eigvals(self: Array, ctx: Context) -> Array:
    return jnp.linalg.eigvals(_general(self, ctx))


def _significant(sizes: Array, A: Array, atol: Tolerance, rtol: Tolerance) -> Array:
    """Which singular values count. The default relative tolerance applies only without an absolute one."""
    absolute = cast(0 if atol is None else atol, sizes.dtype)
    default = jnp.where(absolute > 0, 0, cast(float(jnp.finfo(sizes.dtype).eps) * max(A.shape[-2:]), sizes.dtype))
    relative = cast(default if rtol is None else rtol, sizes.dtype)
    return sizes > jnp.maximum(absolute, relative * sizes.max(-1, initial=0))[..., None]


@kernel("aten.linalg_matrix_rank.default", "aten.linalg_matrix_rank.tol_tensor")
@kernel("aten.linalg_matrix_rank.atol_rtol_float", "aten.linalg_matrix_rank.atol_rtol_tensor")
def matrix_rank(
    self: Array, hermitian: bool, ctx: Context, atol: Tolerance = None, rtol: Tolerance = None, tol: Tolerance = None
) -> Array:
    sizes = abs(eigvalsh(self)) if hermitian else svdvals(self, ctx)
    return _significant(sizes, self, *((atol, rtol) if tol is None else (tol, 0))).sum(-1, dtype=index_dtype())


@kernel("aten.linalg_pinv.default", "aten.linalg_pinv.rcond_tensor", "aten.pinverse.default")
@kernel("aten.linalg_pinv.atol_rtol_float", "aten.linalg_pinv.atol_rtol_tensor")
def pinv(
    self: Array,
    ctx: Context,
    hermitian: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    rcond: Tolerance = None,
) -> Array:
    A, matmul = lax.stop_gradient(self), partial(jnp.matmul, precision=ctx.precision)
    if hermitian:
        S, U = eigh(A)
        Vh = adjoint(U)
    else:
        U, S, Vh = linalg_svd(A, False, ctx)
    reciprocals = jnp.where(_significant(abs(S), A, atol, rtol if rcond is None else rcond), 1 / S, 0)

    @jax.custom_jvp
    def inverse(A: Array, P: Array) -> Array:
        return P

    def tangent(dA: Array, _: Array, A: Array, P: Array) -> Array:
        """Golub and Pereyra's, which unlike that of the SVD holds for repeated and zero singular values."""
        left, right = matmul(P, adjoint(matmul(dA, P))), matmul(adjoint(matmul(P, dA)), P)
        beyond_range, in_null_space = left - matmul(matmul(left, A), P), right - matmul(P, matmul(A, right))
        return beyond_range + in_null_space - matmul(matmul(P, dA), P)

    inverse.defjvps(tangent, None)
    return inverse(self, matmul(adjoint(Vh) * cast(reciprocals[..., None, :], A.dtype), adjoint(U)))
