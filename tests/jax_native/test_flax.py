import copy
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import exjax
from tests.jax_native import models
from tests.support import assert_same


@pytest.fixture(scope="module")
def noisy():
    module, x = models.cnn(dropout=0.5)
    return exjax.from_torch(module, (x,)), x.numpy()


@nnx.jit
def call(layer, x):
    return layer(x)


def paths(layer, kind):
    return {path for path, _ in nnx.to_flat_state(nnx.state(layer, kind))}


def test_variables_nest_by_module_path_and_statistics_follow_pytorch():
    module, x = models.cnn()
    module = torch.nn.Sequential(module)
    layer = exjax.to_flax(exjax.from_torch(module, (x,)))
    assert paths(layer, nnx.Param) == {("0", index, name) for index in (0, 1, 6) for name in ("weight", "bias")}
    assert {path[-1] for path in paths(layer, nnx.BatchStat)} == {"running_mean", "running_var", "num_batches_tracked"}
    for _ in range(2):
        layer = nnx.merge(*nnx.split(layer))
        assert_same(call(layer, x.numpy()), module(x))
        assert_same(layer[0][1].running_var[...], module[0][1].running_var)


def test_names_that_flax_has_taken_get_an_underscore():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name in ["sow", "sow_", "rngs", "deterministic", "a b", "7", "007"]:
                self.add_module(name, torch.nn.Linear(2, 2))
            self.table = torch.nn.ParameterDict({"perturb": torch.randn(2), "10": torch.randn(2)})
            self.sparse = torch.nn.ParameterDict({"999999999": torch.randn(2)})

        def forward(self, x):
            for part in self.children():
                x = part(x) if isinstance(part, torch.nn.Linear) else x + sum(part.values())
            return x

    module, x = Model(), torch.randn(2)
    layer = exjax.to_flax(exjax.from_torch(module, (x,)))
    ours = [layer.sow__.bias, layer.sow_.bias, layer.rngs_.bias, layer.table.perturb_, layer.table[10]]
    theirs = [module.sow.bias, module.sow_.bias, module.rngs.bias, module.table["perturb"], module.table["10"]]
    assert_same([variable[...] for variable in ours], theirs)
    layer.eval()
    assert_same(call(layer, x.numpy()), module(x))
    torch.testing.assert_close(exjax.to_state_dict(exjax.from_flax(layer)), dict(module.state_dict()))


def test_training_inside_a_larger_model_with_a_frozen_part():
    module, ids = models.tied()

    class Classifier(nnx.Module):
        def __init__(self, backbone):
            self.backbone, self.out = backbone, nnx.Linear(12, 1, rngs=nnx.Rngs(0))

    model = Classifier(exjax.to_flax(exjax.from_torch(module, (ids,))))
    out = torch.tensor(np.array(model.out.kernel[...]))
    trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embed")))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=trainable)

    @nnx.jit
    def step(model, optimizer, ids):
        gradient = nnx.grad(lambda m: jnp.mean(m.out(m.backbone(ids)) ** 2), argnums=nnx.DiffState(0, trainable))
        optimizer.update(model, gradient(model))

    step(model, optimizer, ids.numpy())
    (module(ids) @ out).square().mean().backward()
    assert_same(model.backbone.head.bias[...], module.head.bias - 0.1 * module.head.bias.grad)
    assert_same(model.backbone.embed.weight[...], module.embed.weight)


def test_dropout_draws_from_a_stream(noisy):
    program, x = noisy
    layer = exjax.to_flax(program, rngs=nnx.Rngs(1))
    twin = copy.deepcopy(layer)
    first = call(layer, x)
    assert (call(layer, x) != first).any() and (call(exjax.to_flax(program), x) != first).any()
    chex.assert_trees_all_equal(call(twin, x), first)
    for module in (layer, twin):
        nnx.reseed(module, dropout=3)
    chex.assert_trees_all_equal(call(twin, x), call(layer, x))


def test_eval_is_refused_for_an_export_in_training_mode(noisy):
    program, x = noisy
    layer = exjax.to_flax(program)
    call(layer, x)
    layer.eval()
    with pytest.raises(exjax.UnsupportedError, match="export it in eval mode"):
        call(layer, x)
    module, example = models.cnn(dropout=0.5)
    evaluating = exjax.to_flax(exjax.from_torch(module.eval(), (example,)))
    nnx.update(evaluating, nnx.state(layer, (nnx.Param, nnx.BatchStat)))
    module.load_state_dict(exjax.to_state_dict(exjax.from_flax(layer)))
    assert module[1].num_batches_tracked == 1
    assert_same(call(evaluating, x), module(example))


def test_orbax_restores_a_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    module, x = models.cnn(dropout=0.5)
    program = exjax.from_torch(torch.nn.Sequential(module), (x,))
    layer = exjax.to_flax(program)
    call(layer, x.numpy())
    layer[0][6].bias[...] += 1
    graph, abstract = nnx.split(nnx.eval_shape(lambda: exjax.to_flax(program)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    chex.assert_trees_all_equal(call(restored, x.numpy()), call(layer, x.numpy()))
    chex.assert_trees_all_equal(*(nnx.state(module, nnx.BatchStat) for module in (restored, layer)))


def test_a_layer_is_a_pytree():
    module, ids = models.tied()
    layer = exjax.to_flax(exjax.from_torch(module, (ids,)))
    gradient = jax.jit(jax.grad(lambda layer: layer(ids.numpy()).sum()))(layer)
    module(ids).sum().backward()
    assert_same(gradient.embed.weight[...], module.embed.weight.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("flax", r"this needs Flax: pip install 'exjax\[flax\]'"),
        ("flax.nnx", r"Flax 0\.\S+ is installed, but .* JAX 0\."),
    ],
)
def test_a_flax_that_is_missing_is_told_from_one_that_does_not_import(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(exjax.UnsupportedError, match=message):
        exjax.to_flax(None)


def test_a_mutated_input_is_written_back_or_refused():
    layer, x = exjax.to_flax(exjax.from_torch(lambda x: x.add_(1) * 2, (torch.ones(2),))), np.ones(2, np.float32)
    assert layer(x).tolist() == [4, 4] and x.tolist() == [2, 2]
    assert jax.jit(lambda x: layer(x))(x).tolist() == [6, 6] and x.tolist() == [2, 2]
    with pytest.raises(exjax.InputError, match="writes to `x`, and its new value is traced"):
        jax.jit(lambda: layer(x))()
