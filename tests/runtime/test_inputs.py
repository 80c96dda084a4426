import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from tests.support import Fn, assert_same

X, IDS = torch.tensor([[0.5, 1.5]]), torch.tensor([1])


class Lookup(torch.nn.Module):
    def forward(self, x, ids):
        return x[:, ids], ids + 2**40


@pytest.fixture(scope="module")
def run():
    return exjax.compile(exjax.from_torch(Lookup(), (X, IDS)))


@pytest.mark.parametrize(
    "args",
    [
        (X.clone().requires_grad_(), IDS),
        (np.array([[0.5, 1.5]]), np.array([1], np.int32)),
        (jnp.array([[0.5, 1.5]]), jnp.array([1])),
        (np.array([[1.5, 0.5]], ">f4")[:, ::-1], np.array([1], ">i8")),
        ([[0.5, 1.5]], [1]),
    ],
)
def test_inputs_of_any_library_give_pytorchs_dtypes(run, args):
    assert_same(run(*args), Lookup()(X, IDS))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X.half(), IDS), r"`x` is float16, but must be float32; convert it with .astype\('float32'\)"),
        ((X, X[0, :1]), "`ids` is float32, but must be int64"),
        ((X[0], IDS), r"`x` has the shape \(2,\), with 1 dims, but must be float32\[1, 2\]"),
        ((torch.ones(1, 3), IDS), "dim 1 of `x` is 3, but must be 2"),
        ((None, IDS), "`x` must be an array"),
        (("text", IDS), "`x` must be an array"),
        ((X.to_sparse(), IDS), "`x` must be an array"),
    ],
)
def test_a_wrong_input_is_named(run, args, message):
    with pytest.raises(exjax.InputError, match=message):
        run(*args)


def test_a_bad_index_raises_with_the_models_line(run):
    with pytest.raises(exjax.ExecutionError, match=r"return x\[:, ids\].*index 7"):
        run(X, [7])


def test_tracing_points_to_to_jax(run):
    with pytest.raises(exjax.InputError, match=r"use exjax\.to_jax"):
        jax.jit(run)(X.numpy(), IDS.numpy())


def test_a_result_does_not_share_the_callers_memory():
    x = torch.ones(64)
    results = exjax.compile(exjax.from_torch(Fn(lambda x: (x, x.clone(), x.view(8, 8))), (x,)))(x)
    x.zero_()
    assert [result.sum() for result in results] == [64] * 3


def test_an_input_that_cannot_be_written_back_is_refused_first():
    run = exjax.compile(exjax.from_torch(Fn(lambda a, b: a.add_(1) * b), (torch.ones(2), torch.ones(2))))
    x = np.ones(2, np.float32)
    with pytest.raises(exjax.InputError, match="shares memory"):
        run(x, x)
    with pytest.raises(exjax.InputError, match="read-only"):
        run(np.broadcast_to(x, 2), x.copy())
    assert run(jnp.ones(2), x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]
