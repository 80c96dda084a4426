import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan, while_loop

import exjax
from tests.support import Fn, assert_matches_torch, assert_same, delegate_count, needs_recent_torch

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 0.25, -4.0]])


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x.sin(), x * 2), lambda x: (x.cos(), x - 1), (x,))


def loop(x):
    return while_loop(
        lambda i, y: y.abs().sum() < 100, lambda i, y: (i + 1, branch(y)[0] + 2 * y + x), (torch.tensor(0), x + 1)
    )


def counted_loop(x):
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]


def no_grad(x):
    with torch.no_grad():
        y = x * 2
        y[0] = 1
    return y + x


def autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = F.linear(x * 1.001, x / 3)
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.T
        return y, y.softmax(0) + exact, F.mse_loss(y, exact)


INSIDE_THE_DELEGATE = {
    "cond": branch,
    "while_loop": loop,
    "map": lambda x: torch_map(lambda row, other: (row * other).cumsum(0), x, x[0] + 1),
    "scan": lambda x: scan(lambda carry, row: (carry + row, carry * row), torch.ones(2), x, dim=1, reverse=True),
    "no_grad": no_grad,
    "autocast": autocast,
    "masked_write": lambda x: x.clone().index_put_((x > 0,), torch.tensor(9.0)),
}
SPLITTING = {
    "nonzero": (lambda x: (x > 0).nonzero() * 2, 2),
    "two_selections": (lambda x: x[x > 0].sum() + x.masked_select(x < 1).sum(), 2),
    "selection_of_a_selection": (lambda x: (y := x[x > -3] * 2)[y > 1] + 1, 3),
    "unique": (lambda x: torch.unique(x.abs().ceil(), return_counts=True), 1),
    "item_as_a_size": (lambda x: torch.ones((x > 0).sum().item()) * 3, 2),
    "item_as_a_result": (lambda x: (x.max().item(), (x > 0).sum().item()), 1),
    "selection_in_a_branch": (lambda x: torch.cond(x.sum() > 0, lambda x: x[x > 0].sum(), lambda x: x.sum(), (x,)), 1),
    "branches_of_two_sizes": (lambda x: torch.cond(x.sum() > 0, lambda x: x[:1] * 2, lambda x: x * 3, (x,)) + 1, 2),
    "counted_loop": (counted_loop, 0),
}


@functools.cache
def exported(fn):
    return torch.export.export(Fn(fn), (X,))


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", INSIDE_THE_DELEGATE)
def test_control_flow_stays_inside_one_delegate(tmp_path, name, decomposed):
    fn = INSIDE_THE_DELEGATE[name]
    torch.export.save(exported(fn).run_decompositions() if decomposed else exported(fn), tmp_path / "m.pt2")
    run = exjax.compile(exjax.load(tmp_path / "m.pt2"))
    for x in (X, -X):
        assert_same(run(x), fn(x))
    assert delegate_count(run) == len(run.program.graph.nodes) == 1


@pytest.mark.parametrize("name", SPLITTING)
@needs_recent_torch
def test_data_dependent_sizes_split_into_the_fewest_delegates(name):
    fn, delegates = SPLITTING[name]
    program = exjax.from_torch(Fn(fn), (X,))
    run = exjax.compile(program)
    for x in (X, -X, X * 0):
        assert_same(run(x), fn(x))
    assert delegate_count(run) == delegates
    with jax.enable_x64(True):
        apply, params, state = exjax.to_jax(program)
        assert_same(apply(params, state, X)[0], fn(X))
    with pytest.raises(exjax.UnsupportedError, match="cannot be one pure JAX function"):
        exjax.to_stablehlo(program)


def test_an_item_that_is_only_an_operand_needs_no_split():
    def scale(x):
        return x * x.max().item() - (x > 0).sum().item()

    assert delegate_count(assert_matches_torch(scale, X)) == 1


def test_weights_are_used_inside_branches():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1)

        def forward(self, x):
            y = self.left(x)
            return torch.cond(x.sum() > 0, self.left, self.right, (y,))

    model, x = Gated(), torch.rand(1, 2, 3, 4)
    run = assert_matches_torch(model, x)
    with torch.no_grad():
        assert_same(run(-x), model(-x))


def test_runtime_asserts_hold():
    def first(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 3)
        torch._assert_async(x.min() > -5, "too low")
        return x[:, :n] * 2

    run = exjax.compile(exjax.from_torch(Fn(first), (X, torch.tensor(2))))
    assert_same(run(X, 1), X[:, :1] * 2)
    for args, message in [((X, 4), "<= 3"), ((X * 2, 1), "too low")]:
        with pytest.raises(exjax.ExecutionError, match=message):
            run(*args)


def test_only_the_branch_that_is_taken_can_fail():
    def pick(x, index):
        return torch.cond(x.sum() > 0, lambda x, i: x.index_select(0, i), lambda x, i: x[:1].clone(), (x, index))

    run = exjax.compile(exjax.from_torch(Fn(pick), (X, torch.tensor([0]))))
    assert_same(run(X, [5]), X[:1])
    with pytest.raises(exjax.ExecutionError, match="5"):
        run(-X, [5])


def test_a_loop_ends_at_a_bad_index():
    def chase(links):
        return while_loop(lambda i: i[0] != 0, lambda i: (links.index_select(0, i),), (torch.tensor([1]),))

    with pytest.raises(exjax.ExecutionError, match="9"):
        exjax.compile(exjax.from_torch(Fn(chase), (torch.tensor([0, 0]),)))(np.array([1, 9]))
