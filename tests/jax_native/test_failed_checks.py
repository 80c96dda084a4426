"""Where PyTorch raises on a value, a pure function gives no plausible result."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from tests.support import Fn, assert_same

X, GOOD = torch.arange(12.0).view(3, 4), torch.tensor([0, 1, 2])
FLOAT_RESULTS = {
    "bag": lambda x, i: F.embedding_bag(i[None], x, mode="mean"),
    "read, then compared": lambda x, i: (F.embedding(i, x) > 3).float(),
    "integer read": lambda x, i: GOOD.gather(0, i).float(),
    "one_hot": lambda x, i: F.one_hot(i, 3).float(),
    "write": lambda x, i: x.index_add(0, i, x),
    "sorter": lambda x, i: torch.searchsorted(x[:, 0].contiguous(), x[0], sorter=i).float(),
    "lengths": lambda x, i: torch.segment_reduce(x, "sum", lengths=i),
    "assertion": lambda x, i: (torch._assert_async((i == GOOD).all()), x + 1)[1],
}


def pure(fn):
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), (X, GOOD)))
    return lambda x, i: apply(params, state, x, i)[0]


@pytest.mark.parametrize("name", FLOAT_RESULTS)
def test_floats_turn_nan_in_the_calls_that_fail(name):
    indices = np.array([[0, 1, 2], [0, -1, 2], [0, 7, 2]])
    found = jax.jit(jax.vmap(pure(FLOAT_RESULTS[name]), (None, 0)))(X.numpy(), indices)
    assert_same(found[0], FLOAT_RESULTS[name](X, GOOD))
    assert np.isnan(found[1:]).all()


def test_the_gradient_of_a_bad_target_is_nan():
    assert np.isnan(jax.grad(pure(F.cross_entropy))(X.numpy(), np.array([0, 4, 2]))[::2]).all()


def test_integer_results_raise_or_turn_lowest_when_traced():
    run, bad = pure(lambda x, i: x[i].argmax(1)), np.array([0, 7, 2])
    with pytest.raises(exjax.ExecutionError, match=r"aten.index.*index 7 is out of range"):
        run(X.numpy(), bad)
    assert jax.jit(run)(X.numpy(), bad).tolist() == [-(2**31)] * 3


def test_bool_results_raise_even_when_traced():
    run = jax.jit(pure(lambda x, i: x[i] > 3))
    assert_same(run(X.numpy(), GOOD.numpy()), X > 3)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        run(X.numpy(), np.array([0, 7, 2])).block_until_ready()
