"""A batch is split only where its rows never mix."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exjax
from exjax.runtime.sizes import batches
from tests.support import Fn, as_module, assert_same

TABLE = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


class Last(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[1][0]


APART = {
    "convolution": nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(4, 2)),
    "transformer": nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "lstm": Last(4, 2, batch_first=True),
    "merged": lambda x: (x.reshape(-1, 4).softmax(1), x.transpose(0, 1), TABLE.sum()),
    "picked": lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)],
    "joined": lambda x: F.pad(torch.cat([TABLE[None, :1].expand(x.shape[0], -1, -1), x], 1), (1, 1))[:, 1:].cumsum(1),
    "products": lambda x: torch.einsum("bij,bkj->bik", x, x) @ x + torch.ones_like(x),
}
MIXED = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip([-3]),
    "roll": lambda x: x.roll(1),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T @ x[:, 1],
    "size": lambda x: x / x.shape[0],
    "filled with the size": lambda x: torch.full_like(x, x.shape[0]),
    "positions": lambda x: x + TABLE[: x.shape[0], None],
    "numbers": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "gathered": lambda x: TABLE.gather(1, x[:, :, 0].argmax(1, keepdim=True)),
    "picked": lambda x: x[x[:, :1, 0].argmax(1)],
    "picked from merged rows": lambda x: x.flatten(0, 1)[torch.arange(x.shape[0])[:, None].expand(-1, 3).flatten()],
    "shuffled": lambda x: x.transpose(0, 1).reshape(x.shape),
    "interleaved": lambda x: x.transpose(0, 1).reshape(-1, 4),
    "tiled": lambda x: x.repeat(2, 1, 1),
    "shifted": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "einsum": lambda x: torch.einsum("a,b->b", x[:, 0, 0], x[:, 0, 1]),
    "triangle": lambda x: x[:, 0].tril(),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
}


def exported(fn):
    module = as_module(fn).eval().requires_grad_(False)
    sizes = ({0: Dim.DYNAMIC},)
    return module, exjax.from_torch(
        module, (torch.ones(5, 3, 4),), dynamic_shapes={"args": sizes} if isinstance(module, Fn) else sizes
    )


@pytest.mark.parametrize("name", APART)
def test_new_batch_sizes_compile_nothing(name, work, monkeypatch):
    monkeypatch.setattr(batches, "_PATIENCE_SECONDS", np.inf)
    module, program = exported(APART[name])
    run = exjax.compile(program)
    for size in (4, 1, 3, 11):
        assert_same(run(x := torch.randn(size, 3, 4)), module(x))
    assert work.count("compile") == 1


@pytest.mark.parametrize("name", MIXED)
def test_rows_that_mix_are_never_split(name):
    assert not exjax.compile(exported(MIXED[name])[1])._methods["forward"].has_buckets


def test_a_users_kernel_may_mix_rows():
    registry = exjax.kernels.Registry()
    registry.register("aten.neg.default")(lambda self: self[::-1])
    run = exjax.compile(exported(torch.neg)[1], registry=registry)
    for size in (2, 5):
        assert_same(run(x := torch.randn(size, 3, 4)), x.flip(0))


def test_a_power_of_two_is_compiled_once_it_is_worth_it(work, monkeypatch):
    run = exjax.compile(exported(torch.neg)[1])
    for size, patience, count in [(1, np.inf, 1), (30, np.inf, 1), (30, 0, 2), (31, 0, 2), (8000, np.inf, 3)]:
        monkeypatch.setattr(batches, "_PATIENCE_SECONDS", patience)
        assert_same(run(x := torch.randn(size, 3, 4)), -x)
        assert work.count("compile") == count
