import math

import numpy as np
import pytest
import torch

import exjax
from exjax_ir.errors import ExecutionError
from tests.support import assert_gradients_match_torch, assert_matches_torch, assert_same, needs_recent_torch

aten = torch.ops.aten
NAN, INF = math.nan, math.inf


def test_wide_reductions_keep_nan():
    def extremes(x):
        return (
            (x.amax(1), x.amin(1), x.amax(0), x.max(), x.min(), x.aminmax(dim=1), x.max(1), x.min(1), x.argmax(1)),
            (x.norm(INF, 1), x.logsumexp(1), x.softmax(1)[:, 0], x.log_softmax(1)[:, 0], x.cummax(1)[0][:, -1]),
        )

    x = torch.ones(64, 8192)
    x[::2, 77] = NAN
    assert_matches_torch(extremes, x)


@needs_recent_torch
def test_nan_and_ties_in_order_statistics():
    def ordered(x):
        return (
            (x.sort(stable=True), x.sort(descending=True, stable=True), x.cummax(1), x.cummin(1), x.max(1), x.min(1)),
            (x.topk(3)[0], x.topk(3, largest=False)[0], x.kthvalue(4)[0], x.median(1), x.nanmedian(1), x[:2].mode()),
            (x.median(), x.nanmedian(), x.quantile(0.4, 1), x.nanquantile(0.4, 1), x.nansum(1), x.nanmean(1)),
            (torch.searchsorted(x.sort()[0], x), torch.bucketize(x, x[0].sort()[0], right=True)),
        )

    rows = [[2, 1, 2, 1, 0], [0, -0.0, 3, 3, 0], [1, NAN, 5, -NAN, 5], [-NAN, INF, 1, -INF, 2], [NAN] * 5]
    assert_matches_torch(ordered, torch.tensor(rows))


def test_infinite_rows():
    def normalised(x):
        return x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.logcumsumexp(1), aten._safe_softmax(x, 1)

    assert_matches_torch(normalised, torch.tensor([[-INF, -INF], [-INF, 1], [INF, 1], [1e30, -1e30]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    def sums(x):
        return x.sum(), (x * 900).mean(), x.cumsum(0)[-1], (x * 900).norm(), x.var(), x.softmax(0), x.logsumexp(0)

    assert_matches_torch(sums, torch.linspace(0, 1, 5000).to(dtype))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(), (0,), (1,)])
def test_scalars_and_empty_tensors(shape):
    def reduced(x):
        return (
            (x.sum(-1), x.prod(0), x.mean(0), x.var(0), x.norm(), x.logsumexp(0), x.any(0), x.all(), x.median()),
            (x.cumsum(0), x.cummax(0), x.softmax(0), x.sort(), x.topk(x.numel()), x.count_nonzero(0)),
        )

    assert_matches_torch(reduced, torch.full(shape, 3.0))


def test_small_integers():
    def reduced(x):
        return x.sum(), x.sum(dtype=torch.uint8), x.cumprod(1), x.any(1), aten.all.dims(x, []), x.topk(2, 1, False)

    assert_matches_torch(reduced, torch.tensor([[200, 0, 100], [255, 3, 7]], dtype=torch.uint8))


def test_gradients_at_ties_and_zeros():
    def kinks(x):
        return (
            (x.amax(1), x.max(), x.max(1)[0], x.cummax(1)[0], x.median(), x.sort(stable=True)[0], x.prod(1)),
            (x.cumprod(1), x.std(1), *(x.norm(p, 1) for p in (0.5, 1, 2, 3, INF)), x.renorm(2, 0, 1)),
        )

    assert_gradients_match_torch(kinks, torch.tensor([[0.0, 0, 0], [2, 0, 2], [-1, 1, 0.5]]))


def test_overloads_that_opinfos_do_not_reach():
    def overloads(x):
        return (
            (aten.norm.ScalarOpt_dim(x, 3, [1]), aten.linalg__powsum(x, 3, [0]), torch.norm_except_dim(x, 2, 1)),
            (aten._histogramdd_bin_edges(x, [2, 2, 3]), aten._histogramdd_from_bin_cts(x, [2, 2, 3])),
        )

    assert_matches_torch(overloads, torch.arange(12.0).reshape(4, 3).sin())


def test_covariance():
    x, counts, weights = torch.arange(12.0).reshape(3, 4).sin(), torch.tensor([1, 2, 0, 3]), torch.linspace(1, 2, 4)
    builder = exjax.ir.ProgramBuilder()
    data, frequencies, reliabilities = (builder.placeholder(f"x{i}", t) for i, t in enumerate([x, counts, weights]))
    weighted = builder.call_operator(aten.cov.default, (data,), {"fweights": frequencies, "aweights": reliabilities})
    builder.output([weighted, builder.call_operator(aten.corrcoef.default, (data,))])
    results = exjax.compile(builder.get_program())(x, counts, weights)
    assert_same(results, (x.cov(fweights=counts, aweights=weights), x.corrcoef()))


@needs_recent_torch
def test_bad_ranges_are_errors():
    run = assert_matches_torch(lambda x, q: (x.histc(3), x.quantile(q)), torch.arange(4.0), torch.tensor(0.5))
    with pytest.raises(ExecutionError, match="must be finite"):
        run(np.float32([0, 1, 2, INF]), torch.tensor(0.5))
    with pytest.raises(ExecutionError, match="between 0 and 1"):
        run(torch.arange(4.0), torch.tensor(1.5))
