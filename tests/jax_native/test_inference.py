"""`to_jax(trainable=False)`: the program that `compile` runs, as a pure function."""

import chex
import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax_kernels.features import FEATURES
from tests.selection import slow
from tests.support import Fn, assert_same


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, momentum=1.0), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, 5))
    model(torch.randn(8, 3, 4, 4))
    return model.eval().requires_grad_(False)


BATCHES = torch.randn(3, 2, 3, 4, 4, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def program(model):
    return exjax.from_torch(model, (BATCHES[0],))


def under_transformations(program):
    apply, params, state = exjax.to_jax(program, trainable=False)

    def run(params, x):
        return apply(params, state, x)[0]

    xs = BATCHES.numpy()
    yield np.stack([run(params, x) for x in xs])
    yield np.stack([jax.jit(run)(params, x) for x in xs])
    yield jax.jit(jax.vmap(run, (None, 0)))(params, xs)
    yield jax.lax.scan(lambda _, x: (None, run(params, x)), None, xs)[1]


def test_the_weights_are_those_that_compile_holds(program):
    _, params, state = exjax.to_jax(program, trainable=False)
    chex.assert_trees_all_equal(params, dict(exjax.compile(program).program.weights))
    assert state == {}
    assert not any("running_mean" in name for name in params)


def test_it_gives_pytorchs_answer_under_jit_vmap_and_scan(model, program):
    for result in under_transformations(program):
        assert_same(jax.numpy.asarray(result), torch.stack([model(x) for x in BATCHES]))


@pytest.mark.parametrize(
    ("scheme", "vnni"),
    [
        ("int8", True),
        ("int8-dynamic", False),
        ("int8-weights", True),
        slow("int8", False),
        slow("int8-dynamic", True),
        slow("int8-weights", False),
    ],
)
def test_an_integer_program_multiplies_integers(program, scheme, vnni, monkeypatch):
    monkeypatch.setitem(FEATURES, "vnni", lambda: vnni)
    program = exjax.quantize(program, [(x,) for x in BATCHES], scheme, report=None)
    run = exjax.compile(program)
    for result in under_transformations(program):
        chex.assert_trees_all_close(result, np.stack([run(x) for x in BATCHES]), atol=1e-5)
    apply, params, state = exjax.to_jax(program, trainable=False, platform="cpu", native=False)
    text = jax.jit(apply).trace(params, state, BATCHES[0].numpy()).lower(lowering_platforms=("cpu",)).as_text()
    assert any("dot_general" in line and "xi8>" in line for line in text.splitlines())


def test_written_buffers_stay_in_the_state():
    module = Fn(lambda x, total, scale: total.add_(x * scale.exp()) * 2, total=torch.zeros(2), scale=torch.zeros(2))
    apply, params, state = exjax.to_jax(exjax.from_torch(module, (torch.ones(2),)), trainable=False)
    for _ in range(2):
        out, state = jax.jit(apply)(params, state, np.ones(2, "float32"))
    assert (out.tolist(), list(state), len(params)) == ([4, 4], ["total"], 1)
