"""LU, Cholesky, QR and LDL. As in LAPACK, `pivots` count from 1, and so does `info`, where 0 means success."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.spellings import renamed

Results = tuple[Array, ...]
SINGULAR = "the matrix is singular: diagonal element {} of its factorization is zero"


def adjoint(A: Array) -> Array:
    return A.mT.conj()


def diagonal(A: Array) -> Array:
    return jnp.diagonal(A, axis1=-2, axis2=-1)


def identity(A: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(A.shape[-2], A.shape[-1], dtype=A.dtype), A.shape)


def nothing(dtype: np.dtype) -> Array:
    """What PyTorch returns in place of a result that was not asked for."""
    return jnp.zeros(0, dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def hermitian_from(A: Array, upper: bool) -> Array:
    """The Hermitian matrix of which `A` holds one triangle. PyTorch spreads the gradient over both."""
    lower = adjoint(A) if upper else A
    return jnp.tril(lower) + adjoint(jnp.tril(lower, -1))


hermitian_from.defjvp(lambda upper, x, t: (hermitian_from(x[0], upper), (t[0] + adjoint(t[0])) / 2))


def _first(faults: Array) -> Array:
    return cast((~faults).cumprod(-1).sum(-1) + 1, np.int32) * faults.any(-1)


@kernel("aten._linalg_check_errors.default")
def check_info(info: Array, api_name: str, is_matrix: bool, ctx: Context) -> None:
    fault = "positive definite" if "cholesky" in api_name else "invertible"
    ctx.check(info == 0, f"{api_name}: the matrix is not {fault}; its factorization stops at row {{}}", info)


@kernel("aten.linalg_lu_factor_ex.default")
def lu_factor_ex(A: Array, check_errors: bool, ctx: Context) -> Results:
    LU, pivots, _ = lax.linalg.lu(A)
    info = _first(diagonal(LU) == 0)
    if check_errors:
        ctx.check(info == 0, SINGULAR, info)
    return LU, pivots + 1, info


@kernel("aten.linalg_lu_factor.default")
def lu_factor(A: Array, ctx: Context) -> Results:
    return lu_factor_ex(A, True, ctx)[:2]


@kernel("aten._lu_with_info.default")
def lu_with_info(self: Array, check_errors: bool, ctx: Context) -> Results:
    return lu_factor_ex(self, False, ctx)  # PyTorch ignores `check_errors` here


def permutation(pivots: Array, rows: int, ctx: Context) -> Array:
    ctx.check((pivots >= 1) & (pivots <= rows), f"pivot {{}} is not between 1 and {rows}", pivots)
    return lax.linalg.lu_pivots_to_permutation(cast(pivots - 1, np.int32), rows)


@kernel("aten.lu_unpack.default")
def lu_unpack(LU_data: Array, LU_pivots: Array, unpack_data: bool, unpack_pivots: bool, ctx: Context) -> Results:
    rows, rank = LU_data.shape[-2], min(LU_data.shape[-2:])
    P = L = U = nothing(LU_data.dtype)
    if unpack_pivots:
        P = jax.nn.one_hot(permutation(LU_pivots, rows, ctx), rows, dtype=LU_data.dtype).mT
    if unpack_data:
        L, U = (jnp.tril(LU_data, -1) + identity(LU_data))[..., :rank], jnp.triu(LU_data)[..., :rank, :]
    return P, L, U


@kernel("aten.linalg_lu.default")
def lu(A: Array, ctx: Context) -> Results:
    LU, pivots, _ = lu_factor_ex(A, False, ctx)
    return lu_unpack(LU, pivots, True, True, ctx)


def _failed_minor(A: Array) -> Array:
    """The order of the first leading minor that is not positive, which XLA's Cholesky does not tell."""

    def eliminate(rest: Array, i: Array) -> tuple[Array, Array]:
        column, pivot = rest[..., :, i, None], rest[..., i, i].real
        return rest - column * adjoint(column) / cast(pivot[..., None, None], A.dtype), pivot

    pivots = lax.scan(eliminate, A, jnp.arange(A.shape[-1]))[1]
    return _first(~(jnp.moveaxis(pivots, 0, -1) > 0))


@kernel("aten.linalg_cholesky_ex.default")
def cholesky_ex(self: Array, upper: bool, check_errors: bool, ctx: Context) -> Results:
    A = hermitian_from(self, upper)
    L, info = lax.linalg.cholesky(A, symmetrize_input=False), jnp.zeros(A.shape[:-2], np.int32)
    if A.size:
        failed = jnp.isnan(diagonal(L)).any(-1)
        order = lax.cond(failed.any(), _failed_minor, lambda _: info, lax.stop_gradient(A))
        info = jnp.where(order == 0, A.shape[-1], order) * failed  # rounding can hide a failure on the edge
    if check_errors:
        ctx.check(info == 0, "the matrix is not positive definite: see its leading minor of order {}", info)
    return adjoint(L) if upper else L, info


@kernel("aten.linalg_cholesky.default", "aten.cholesky.default")
def cholesky(self: Array, upper: bool, ctx: Context) -> Array:
    return cholesky_ex(self, upper, True, ctx)[0]


@kernel("aten.linalg_qr.default")
def linalg_qr(A: Array, mode: str) -> Results:
    Q, R = lax.linalg.qr(A, full_matrices=mode == "complete")
    return nothing(A.dtype) if mode == "r" else Q, R


@kernel("aten.qr.default")
def qr(self: Array, some: bool) -> Results:
    return linalg_qr(self, "reduced" if some else "complete")


@kernel("aten.geqrf.default")
def geqrf(self: Array) -> Results:
    reflectors, tau = jnp.linalg.qr(self, mode="raw")
    return reflectors.mT, tau


@kernel("aten.ormqr.default")
def ormqr(self: Array, input2: Array, input3: Array, left: bool, transpose: bool, ctx: Context) -> Array:
    """Multiply `input3` by the Householder reflections in `self`, whose scales are `input2`."""
    if not left:
        return adjoint(ormqr(self, input2, adjoint(input3), True, not transpose, ctx))

    def reflect(C: Array, reflection: tuple[Array, Array]) -> tuple[Array, None]:
        v, tau = reflection[0][..., None], reflection[1][..., None, None]
        return C - tau * v * jnp.matmul(adjoint(v), C, precision=ctx.precision), None

    vectors = (jnp.tril(self, -1) + identity(self))[..., : input2.shape[-1]]
    reflections = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(input2.conj() if transpose else input2, -1, 0)
    return lax.scan(reflect, input3, reflections, reverse=not transpose)[0]


@kernel("aten.linalg_householder_product.default")
def householder_product(input: Array, tau: Array, ctx: Context) -> Array:
    return ormqr(input, tau, identity(input), True, False, ctx)  # JAX's own has no derivative


kernel("aten.orgqr.default")(renamed(householder_product, input2="tau"))


def _lapack(routine: str, A: np.ndarray, hermitian: bool) -> partial:
    """XLA has no Bunch-Kaufman factorization, so it comes from SciPy."""
    from scipy.linalg import get_lapack_funcs

    family = "he" if hermitian and np.iscomplexobj(A) else "sy"
    return partial(get_lapack_funcs(family + routine, [A]), lower=True)


@kernel("aten.linalg_ldl_factor_ex.default")
def ldl_factor_ex(self: np.ndarray, hermitian: bool, check_errors: bool, ctx: Context) -> tuple[np.ndarray, ...]:
    LD, pivots, info = np.tril(self), np.zeros(self.shape[:-1], np.int32), np.zeros(self.shape[:-2], np.int32)
    for i in np.ndindex(info.shape) if self.size else ():
        LD[i], pivots[i], info[i] = _lapack("trf", self, hermitian)(LD[i])
        ctx.check(not (check_errors and info[i]), SINGULAR, info[i])
    return LD, pivots, info


@kernel("aten.linalg_ldl_factor.default")
def ldl_factor(self: np.ndarray, hermitian: bool, ctx: Context) -> tuple[np.ndarray, ...]:
    return ldl_factor_ex(self, hermitian, True, ctx)[:2]


@kernel("aten.linalg_ldl_solve.default")
def ldl_solve(LD: np.ndarray, pivots: np.ndarray, B: np.ndarray, hermitian: bool, ctx: Context) -> np.ndarray:
    batch = np.broadcast_shapes(LD.shape[:-2], B.shape[:-2])
    LD, X = (np.broadcast_to(x, batch + x.shape[-2:]).copy() for x in (LD, B))
    pivots = np.broadcast_to(pivots, LD.shape[:-1])
    # LAPACK trusts its pivots, and would read and write outside the matrix. Negative ones come in pairs.
    paired = (np.cumsum(pivots < 0, -1) % 2 == 0)[pivots > 0].all() and not ((pivots < 0).sum(-1) % 2).any()
    in_range = ((pivots != 0) & (abs(pivots.astype(float)) <= LD.shape[-1])).all()
    ctx.check(bool(paired and in_range), "the pivots are not those of an LDL factorization")
    for i in np.ndindex(batch) if X.size else ():
        X[i] = _lapack("trs", LD, hermitian)(LD[i], pivots[i], X[i])[0]
    return X
