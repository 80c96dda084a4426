"""One Flax module in both modes, and parameters that stay frozen."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import exjax
from exjax.flax import Frozen, Trainable
from tests.jax_native import models
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error:train")


@nnx.jit
def call(layer, x):
    return layer(x)


class Holder(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.inner(x)


@pytest.fixture(scope="module")
def both():
    module, x = models.cnn(dropout=0.5)
    return module.eval(), x.numpy(), exjax.to_flax(module, (x,))


def test_the_modes_switch_over_one_set_of_weights(both, tmp_path):
    module, x, layer = copy.deepcopy(both)
    assert_same(call(layer, x), module(torch.from_numpy(x)))
    Holder(layer).train()
    assert (call(layer, x) != call(layer, x)).any()
    for _ in range(2):
        module.train()(torch.from_numpy(x))
    torch.testing.assert_close(exjax.to_state_dict(layer), dict(module.state_dict()))
    expected = module.eval()(torch.from_numpy(x))
    assert_same(call(nnx.view(layer, deterministic=True, use_running_average=True), x), expected)

    exjax.save(layer, tmp_path / "both.exjax")
    program = exjax.load(tmp_path / "both.exjax")
    assert program.weights["0.weight"].ctypes.data == program.method("train").weights["0.weight"].ctypes.data
    assert_same(exjax.compile(program)(x), expected)
    loaded = exjax.to_flax(program)
    assert_same(call(loaded, x), expected)
    loaded.train()
    assert (call(loaded, x) != call(loaded, x)).any() and loaded[1].num_batches_tracked[...] == 4


def test_dropout_and_batch_norm_cannot_switch_apart(both):
    _, x, layer = copy.deepcopy(both)
    layer.set_attributes(deterministic=False)
    with pytest.raises(exjax.UnsupportedError, match="switch together"):
        layer(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)

    def forward(self, x):
        return self.inner(x) * torch.tensor([2.0, 3.0] if self.training else [4.0, 5.0])


@pytest.mark.parametrize("inner_trains", [True, False])
def test_a_module_starts_in_the_models_mode_and_leaves_it_as_it_was(inner_trains):
    module, x = Branching(), torch.randn(2)
    module.inner.train(inner_trains)
    layer = exjax.to_flax(module, kwargs={"x": x})
    assert (module.training, module.inner.training) == (True, inner_trains)
    assert_same(layer(x=x), module.train(inner_trains)(x))
    layer.eval() if inner_trains else layer.train()
    assert_same(layer(x=x), module.train(not inner_trains)(x))


def test_a_model_whose_modes_have_other_weights_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += int(self.training) - int(mode)
            return super().train(mode)

    module = Merging(2, 2)
    before = module.weight.clone()
    with pytest.raises(exjax.UnsupportedError, match=r"train\(\) changes 'weight'"):
        exjax.to_flax(module, (torch.ones(2),))
    torch.testing.assert_close(module.weight, before)


@pytest.mark.parametrize("nested", [False, True])
def test_an_export_in_eval_mode_refuses_to_run_in_training_mode(both, nested):
    module, x, _ = both
    layer = exjax.to_flax(exjax.from_torch(module, (torch.from_numpy(x),)))
    layer = Holder(layer) if nested else layer
    layer.eval()
    call(layer, x)
    with pytest.warns(UserWarning, match="dropout and batch norm stay as exported") as caught:
        layer.train()
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(exjax.UnsupportedError, match=r"train\(\) cannot switch on"):
        call(layer, x)
    layer.eval()
    assert_same(call(layer, x), module(torch.from_numpy(x)))
    exjax.to_flax(exjax.from_torch(nn.Linear(2, 2).eval(), (torch.ones(2),))).train()


@pytest.fixture(scope="module")
def partly_frozen():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(4, 3)
    module[0].requires_grad_(False)
    return module, x, exjax.from_torch(module, (x,))


def test_frozen_parameters_stay_as_they_are_even_under_weight_decay(partly_frozen):
    module, x, program = copy.deepcopy(partly_frozen)
    layer = exjax.to_flax(program)
    assert set(nnx.state(layer, Trainable)) == {"2"} and set(nnx.state(layer, Frozen)) == {"0"}
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.5), wrt=Trainable)
    gradient = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))
    nnx.jit(nnx.Optimizer.update)(optimizer, layer, gradient(layer))
    module(x).sum().backward()
    torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.5).step()
    torch.testing.assert_close(exjax.to_state_dict(layer), dict(module.state_dict()))

    layer[0].bias = nnx.Param(layer[0].bias[...])
    assert gradient(layer)["0"]["bias"][...].any()
    specs = exjax.from_flax(layer).graph_signature.input_specs
    assert [spec.name for spec in specs if not spec.trainable] == ["0.weight"]


def test_no_gradient_is_computed_for_a_frozen_parameter(partly_frozen):
    module, x, program = partly_frozen
    apply, params, state = exjax.to_jax(program, native=False)
    gradient = jax.grad(lambda params: apply(params, state, x)[0].sum())
    assert str(jax.make_jaxpr(gradient)(params)).count("dot_general") == 3
    module(x).sum().backward()
    found, expected = jax.jit(gradient)(params), models.gradients(module)
    assert_same([found[name] for name in expected], list(expected.values()))


def test_a_parameter_that_the_model_writes_still_trains():
    torch.manual_seed(0)
    module, ids = nn.Embedding(4, 3, max_norm=0.5), np.array([1, 2])
    program = exjax.from_torch(module, (torch.from_numpy(ids),))
    apply, params, state = exjax.to_jax(program)
    layer = exjax.to_flax(program)
    optimizer, theirs = nnx.Optimizer(layer, optax.sgd(0.1), wrt=Trainable), torch.optim.SGD(module.parameters(), 0.1)

    def loss(params, state):
        out, state = apply(params, state, ids)
        return jnp.sin(out).sum(), state

    for _ in range(3):
        theirs.zero_grad()
        module(torch.from_numpy(ids)).sin().sum().backward()
        theirs.step()
        gradients, state = jax.grad(loss, has_aux=True)(params, state)
        assert_same(gradients["weight"], module.weight.grad)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)
        optimizer.update(layer, nnx.grad(lambda layer: jnp.sin(layer(ids)).sum())(layer))
    assert_same(layer.weight[...], module.weight)
    chex.assert_trees_all_equal(program.with_weights(params | state).weights["weight"], state["weight"])
