"""The caller's settings of JAX change neither whether a program runs, nor what it gives."""

import contextlib
import functools

import chex
import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from tests.selection import slow

SETTINGS = [
    (jax.default_prng_impl, "rbg"),
    (jax.numpy_rank_promotion, "raise"),
    (jax.numpy_dtype_promotion, "strict"),
    (jax.legacy_prng_key, "error"),
    (jax.check_tracer_leaks, True),
]
IDS, X = np.array([[1, 2, 3], [4, 0, 1]], np.int32), np.linspace(-1, 1, 96, dtype=np.float32).reshape(2, 3, 16)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear, self.norm = nn.Embedding(5, 16, padding_idx=0), nn.Linear(16, 16), nn.BatchNorm1d(3)

    def forward(self, ids, x):
        y = self.norm(self.linear(self.table(ids) + x)) * ids[..., None]
        y = torch.cond(x.sum() > 1, torch.sin, torch.sigmoid, (y,))
        return nn.functional.dropout(y, 0.5) + torch.lgamma(y + 2)


@functools.cache
def program():
    torch.manual_seed(0)
    return exjax.from_torch(Model(), (torch.tensor(IDS).long(), torch.tensor(X)))


def compiled():
    run = exjax.compile(program(), cache=False)
    first = run(IDS, X)
    run.state = {"_rng_key": 7}
    return first, run(IDS, X), dict(run.state)


def differentiated():
    apply, params, state = exjax.to_jax(program())
    return jax.jit(jax.grad(lambda params: jax.jit(apply)(params, state, IDS, X)[0].sum()))(params)


def exported():
    result = exjax.to_stablehlo(program(), ["cpu", "cuda"])
    zeros = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.tree.unflatten(result.in_tree, result.in_avals)[0][0]
    )
    with jax.enable_x64(True):
        return result.call(zeros, IDS.astype(np.int64), X)[0]


def quantized():
    return [
        exjax.compile(exjax.quantize(program(), *how), cache=False)(IDS, X)
        for how in [([(IDS, X)],), (None, "int8-weights")]
    ]


@pytest.mark.parametrize("use", [compiled, exported, slow(differentiated), slow(quantized)])
@pytest.mark.filterwarnings("ignore:.*eval")
def test_the_settings_change_nothing(use):
    with contextlib.ExitStack() as stack:
        for setting, value in SETTINGS:
            stack.enter_context(setting(value))
        results = use()
    chex.assert_trees_all_close(results, use(), atol=1e-5)
