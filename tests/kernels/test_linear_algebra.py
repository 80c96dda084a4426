import math

import pytest
import torch
from torch import linalg

import exjax
from exjax_ir.errors import ExecutionError
from tests.support import Fn, assert_matches_torch, needs_recent_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("fn", "bad", "message"),
    [
        (linalg.inv, [[1.0, 2], [2, 4]], "singular: diagonal element 2"),
        (linalg.cholesky, [[1.0, 2], [2, 1]], "minor of order 2"),
        (linalg.svdvals, [[1.0, math.nan], [2, 1]], "NaN"),
        (linalg.ldl_factor, [[0.0, 0], [0, 0]], "singular"),
    ],
)
def test_bad_matrices_raise(fn, bad, message):
    run = exjax.compile(exjax.from_torch(Fn(fn), (torch.eye(2),)))
    with pytest.raises(ExecutionError, match=message):
        run(torch.tensor(bad))


def test_failures_are_reported_per_matrix():
    def reports(A):
        return linalg.cholesky_ex(A).info, linalg.inv_ex(A).info, linalg.cond(A, 1), linalg.matrix_rank(A), A.logdet()

    assert_matches_torch(reports, torch.tensor([[1.0, 2, 3], [1, 0, 1], [1, 1, -1]]).diag_embed())


def test_complex_matrices():
    def results(A, B):
        LU, pivots = linalg.lu_factor(A)
        L = linalg.cholesky(A @ A.mH, upper=True)
        return (
            [linalg.lu_solve(LU, pivots, B, left=left, adjoint=adj) for left in (False, True) for adj in (False, True)],
            [torch.ormqr(*torch.geqrf(A), B, left, adj) for left in (False, True) for adj in (False, True)],
            (L, torch.cholesky_solve(B, L, upper=True), linalg.solve(A, B, left=False)),
            (linalg.pinv(A[:2]), linalg.eigvalsh(A, "U"), linalg.matrix_exp(5 * A), A.logdet(), A[0].vdot(B[0])),
        )

    assert_matches_torch(results, *torch.randn(2, 3, 3, dtype=torch.complex128))


def test_older_names():
    def results(A):
        aten = torch.ops.aten
        return (
            (aten.inverse(A), aten.det(A), aten.slogdet(A), aten.matrix_power(A, -3), aten.matrix_exp(A)),
            (aten.nuclear_norm(A), aten.orgqr(A, A[0]), aten.ger(A[0], A[1]), aten.chain_matmul([A, A, A])),
            (torch.vander(A[0], 4), aten._euclidean_dist(A, A + 1), aten.linalg_matrix_rank(A, 1.0)),
        )

    assert_matches_torch(results, torch.randn(3, 3, dtype=torch.float64))


def test_products():
    def results(x, nans):
        return (
            torch.einsum("...ij,jk->k", x, x[0]),
            torch.einsum("bIi, bij", x, x[:1]),
            torch.einsum("...ii->...i", x),
            torch.baddbmm(nans, x, x, beta=0),
            torch.addr(nans, x[0, 0], x[0, 1], beta=0),
            torch.tensordot(x, x[:1], ([0, -1], [0, 1])),
        )

    assert_matches_torch(results, torch.randn(2, 3, 3), torch.full((3, 3), math.nan))


@needs_recent_torch
def test_a_decomposed_factorization_keeps_its_check():
    run = assert_matches_torch(torch.linalg.cholesky, 4 * torch.eye(2), decomposed=True)
    with pytest.raises(exjax.ExecutionError, match="positive definite"):
        run(-torch.eye(2))
