"""`vmap`, forward-mode derivatives, regions, and bodies that write."""

import math

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import while_loop
from torch.autograd.functional import jacobian
from torch.export import Dim
from torch.func import jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import exjax
from tests.support import Fn, assert_gradients_match_torch, assert_matches_torch, assert_same, save

X = torch.linspace(-1, 2, 12).view(3, 4)


def banded(x):
    rows, columns = torch.arange(x.shape[0]), torch.arange(x.shape[1])
    return x * vmap(vmap(lambda i, j: (j <= i) & (i - j < 2), (None, 0)), (0, None))(rows, columns)


def written_rows(x):
    y = x + 1
    return vmap(lambda row: row.mul_(row.sum()) + 1)(y), y


def with_duals(x):
    with forward_ad.dual_level():
        primal, tangent = forward_ad.unpack_dual(forward_ad.make_dual(x * 2, x.cos()).exp().sum(0))
        return primal + tangent * 2


TRANSFORMED = {
    "mask": banded,
    "several_results": lambda x: vmap(lambda row, w: (row.softmax(0) @ w, w.sum(), row.argmax()), (0, None))(x, x.T),
    "indexing": lambda x: vmap(lambda row, index: row[index[None]] + x[0, 0])(x, torch.tensor([3, 0, 1])),
    "written_rows": written_rows,
    "jvp": lambda x: jvp(lambda a, b: (F.gelu(a) * b, (a * x).sum()), (x, x + 1), (x * 2, x.sin())),
    "jvp_of_jvp": lambda x: jvp(lambda a: jvp(torch.sin, (a,), (a.exp(),))[1], (x,), (x + 1,)),
    "dual_level": with_duals,
    "jacobian": lambda x: jacobian(lambda v: v[0] * v**2, x[0]),
    "vectorized_jacobian": lambda x: jacobian(lambda a, b: a.sin() * b.sum(), (x[0], x[1]), vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformed_functions_run_from_either_file(name, tmp_path):
    exjax.save(exjax.load(save(TRANSFORMED[name], (X,), tmp_path / "m.pt2")), tmp_path / "m.exjax")
    assert_same(exjax.compile(exjax.load(tmp_path / "m.exjax"))(X * 2), TRANSFORMED[name](X * 2))


class Layers(nn.Module):
    """Layers that have native kernels, which JAX cannot transform."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 2))

    def forward(self, x):
        return vmap(self.net)(x), jvp(self.net, (x,), (x + 1,))


def test_layers_are_transformed():
    assert_matches_torch(Layers(), X)
    assert exjax.compare(Layers(), (X,)).ok


@pytest.mark.parametrize("name", ["mask", "jvp"])
def test_transformed_functions_have_gradients(name):
    assert_gradients_match_torch(TRANSFORMED[name], X)


def test_vmap_takes_dynamic_sizes():
    program = exjax.from_torch(Fn(banded), (X,), dynamic_shapes=(({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),))
    assert_same(exjax.compile(program)(X.repeat(2, 2)), banded(X.repeat(2, 2)))


def test_an_index_out_of_range_under_vmap_is_an_error():
    run = exjax.compile(exjax.from_torch(Fn(vmap(F.embedding, (0, None))), (torch.tensor([0, 1]), X)))
    with pytest.raises(exjax.ExecutionError, match="7"):
        run(torch.tensor([1, 7]), X)


@pytest.mark.parametrize(("randomness", "count"), [("same", 1), ("different", 3)])
def test_items_draw_as_vmap_says(randomness, count):
    model = Fn(vmap(lambda row: row + torch.rand(4), randomness=randomness))
    assert len(np.unique(exjax.compile(exjax.from_torch(model, (X,)))(X * 0), axis=0)) == count


def test_a_nested_compile_region_is_inlined(tmp_path):
    block = torch.compiler.nested_compile_region(lambda x, w: (torch.sin(x) * w, x.sum()))
    model = Fn(lambda x: block(block(x, x)[0] + 1, x.cos()))
    exported = torch.export.export(model, (X,), strict=True)
    assert_same(exjax.compile(exjax.from_torch(exported))(X), model(X))
    assert exjax.compare(exported, (X,)).ok


def refreshed_on_one_side(x, cache, count):
    def refresh(x, row):
        row.copy_(x[0])
        return row + 1

    def keep(x, row):
        count.add_(1)
        return row - 1

    return torch.cond(x.sum() > 0, refresh, keep, (x, cache[1])), cache * 1, count * 1


def filled_in_a_loop(x, cache, count):
    def step(index, row):
        cache.add_(row)
        return index + 1, row * count.exp()

    return while_loop(lambda index, row: index < 3, step, (torch.tensor(0), x[0].clone()))[1], cache * 1


@pytest.mark.parametrize("function", [refreshed_on_one_side, filled_in_a_loop])
@torch.no_grad()
def test_a_branch_or_a_loop_writes_a_cache(function, tmp_path):
    model = Fn(function, cache=torch.zeros(2, 4), count=torch.zeros(()))
    run = exjax.compile(exjax.load(save(model, (X,), tmp_path / "m.pt2")))
    for x in X, -X, X * 2:
        assert_same(run(x), model(x))


def test_a_dynamic_size_is_rounded():
    roundings = round, math.ceil, math.floor
    model = Fn(lambda x: [x.new_ones(rounded(x.shape[0] / 4) * 2).cumsum(0) for rounded in roundings])
    run = exjax.compile(exjax.from_torch(model, (torch.ones(17),), dynamic_shapes=(({0: Dim.DYNAMIC},),)))
    for size in 10, 14, 23:
        assert_same(run(torch.ones(size)), model(torch.ones(size)))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_a_jacobian_that_torch_cannot_export_runs_as_the_error_says(transform):
    model = Fn(transform(torch.tanh))
    with pytest.raises(exjax.UnsupportedError, match=r"make_fx\(model\)"):
        exjax.from_torch(model, (X[0],))
    assert_same(exjax.compile(exjax.from_torch(make_fx(model)(X[0]), (X[0],)))(X[1]), model(X[1]))
