import math

import pytest
import torch

import exjax
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

pytestmark = pytest.mark.usefixtures("on_cpu")

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = (torch.randn(2, 3, length, width, generator=GENERATOR) for length, width in [(9, 4), (6, 4), (6, 5)])
BIAS = torch.randn(3, 9, 6, generator=GENERATOR)
# The first query sees nothing, so its result is NaN.
HIDDEN = torch.ones(9, 6, dtype=torch.bool).triu()
FUSED = {
    "plain": lambda q, k, v, bias: (q @ k.mT).softmax(-1) @ v,
    "scaled": lambda q, k, v, bias: (q @ k.transpose(2, 3) / 2).softmax(3) @ v,
    "biased": lambda q, k, v, bias: (q @ k.mT * 0.5 + bias).softmax(-1) @ v,
    "one query": lambda q, k, v, bias: (
        (q[:, :, :1] @ k.mT + bias[:, :1].masked_fill(bias[:, :1] > -9, -math.inf)).softmax(-1) @ v
    ),
}


@pytest.mark.parametrize("decomposed", [False, True])
def test_each_becomes_one_node(decomposed):
    run = assert_matches_torch(lambda *args: [fn(*args) for fn in FUSED.values()], Q, K, V, BIAS, decomposed=decomposed)
    assert ops_of(run.program).count("exjax.attention") == len(FUSED)


def test_a_hidden_row_is_nan_on_either_kernel():
    module = Fn(lambda q, k, v, hidden: (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v)
    lowered = assert_matches_torch(module, Q, K, V, HIDDEN).program
    assert "exjax.attention" in ops_of(lowered)
    assert_same(exjax.compile(lowered, native=False)(Q, K, V, HIDDEN), module(Q, K, V, HIDDEN))


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, bias: (q @ k.mT).softmax(2) @ v,
        lambda q, k, v, bias: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v, bias: (q[:, :1] @ k[:, :1].mT + bias).softmax(-1) @ v,
        lambda q, k, v, bias: (q @ k.mT + bias.double()).softmax(-1) @ v.double(),
    ],
)
def test_what_only_resembles_it_stays(fn):
    assert "exjax.attention" not in ops_of(assert_matches_torch(fn, Q, K, V, BIAS, atol=1e-5, rtol=1e-5).program)


@pytest.mark.parametrize("native", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_dynamic_number_of_keys_may_be_zero(native):
    def both(q, k, hidden):
        return (q @ k.mT).softmax(-1) @ k, (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ k

    keys, hidden = torch.export.Dim("keys", min=0), torch.ones(6, dtype=torch.bool)
    program = exjax.from_torch(Fn(both), (Q, K, hidden), dynamic_shapes=((None, {2: keys}, {0: keys}),))
    run = exjax.compile(program, native=native)
    for args in (Q, K[:, :, :0], hidden[:0]), (Q, K, hidden):
        assert_same(run(*args), both(*args))


def test_one_head_of_queries_is_broadcast_over_repeated_keys():
    def model(query):
        keys = query[:, :, None].expand(1, 1, 3, 4, 4).reshape(1, 3, 4, 4)
        return torch.nn.functional.scaled_dot_product_attention(query, keys, keys)

    assert_matches_torch(model, torch.linspace(-1, 1, 16).view(1, 1, 4, 4))
