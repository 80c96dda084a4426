"""`scan=True` on small models. Each is compared with its unrolled form, which other tests compare with PyTorch."""

import copy
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import exjax
from exjax.flax import Frozen, Trainable
from exjax_ir.stacks import members, stack_name, unstacked
from tests.jax_native.models import gradients
from tests.support import assert_same

slow = pytest.mark.slow


class Model(nn.Module):
    """`run(self, x)` is its forward."""

    def __init__(self, run, count=4, layer=lambda index: nn.Linear(4, 4)):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(map(layer, range(count)))
        self.gates, self.shared = nn.Parameter(torch.randn(count)), nn.Linear(4, 4)

    def forward(self, x):
        return self.run(self, x)


def residual(model, x):
    for layer in model.layers:
        x = x + layer(x).tanh()
    return x


def hidden_states(model, x):
    states = [x]
    for layer in model.layers:
        states.append(layer(states[-1]).tanh())
    return states


def two_carried(model, x):
    before, total = x.cos(), torch.zeros(())
    for layer in model.layers:
        x, before = layer(x).tanh() + before, x
        total = total + x.mean()
    return x, total


def numbers(model, x):
    for index, layer in enumerate(model.layers):
        y = layer(x)[None, None]
        y = nn.functional.scaled_dot_product_attention(y, y, y, scale=1 / (index + 1))[0, 0]
        x = x * (1 + index / 10) + model.gates[index] * y / (index + 1)
    return x


def spelled_out(model, x, rates=(0, 0, 0, 0)):
    for index, layer in enumerate(model.layers):
        y = layer(x)[None, None]
        x = x + (nn.functional.dropout((y @ y.mT / (index + 1)).softmax(-1), rates[index]) @ y)[0, 0]
    return x


def taking_turns(model, x):
    masks = x > 0, x < 1
    for index, layer in enumerate(model.layers):
        x = x + layer(x).masked_fill(masks[index % 2], 0)
    return x


def with_shared_layer(model, x):
    start = x
    for layer in model.layers:
        x = model.shared(layer(x).tanh()) + start
    return x + model.layers[2].bias


def one_layer_again(model, x):
    for _ in range(3):
        x = model.shared(x).tanh()
    return x


def with_skips(model, x):
    skips = []
    for layer in model.layers[:3]:
        skips.append(x := layer(x).tanh())
    for layer in model.layers[3:]:
        x = layer(x).sin() + skips.pop()
    return x


def with_constants(model, x):
    for index, layer in enumerate(model.layers):
        x = layer(x) + torch.tensor([1.0, 2.0, 3.0, index])
    return x


def drop_path(model, x):
    for index, layer in enumerate(model.layers):
        kept, y = 1 - index / 10, layer(x)
        x = x + (y * x.new_empty(x.shape[0], 1).bernoulli_(kept).div_(kept) if index else y)
    return x


def normed(index):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1 * (index + 1)))


def half_frozen(index):
    return nn.Linear(4, 4).requires_grad_(index > 1)


def one_unlike(index):
    return nn.Sequential(nn.LayerNorm(4, eps=1.0 if index == 2 else 1e-5), nn.Linear(4, 4))


def one_wired_otherwise(model, x):
    for index, layer in enumerate(model.layers):
        x = layer(x).tanh() - x if index == 3 else x - layer(x).tanh()
    return x


def exported(model, x=None):
    x = torch.randn(6, 4) if x is None else x
    return exjax.from_torch(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), x


def apart(arrays, program):
    return dict(unstacked(arrays, program.weights))


def step(program, x, **options):
    """The result, the gradients and the new state, with stacks taken apart; and the names of those stacks."""
    apply, params, state = exjax.to_jax(program, **options)

    def loss(params):
        out, new_state = apply(params, state, x.numpy())
        return sum(jnp.sin(leaf.astype(np.float32)).sum() for leaf in jax.tree.leaves(out)), (out, new_state)

    grads, (out, state) = jax.jit(jax.grad(loss, has_aux=True))(params)
    return (out, apart(grads, program), apart(state, program)), {name.split(".")[1] for name in params if ":" in name}


def scans(program, x, **options):
    apply, params, state = exjax.to_jax(program, scan=True, **options)
    return [eqn for eqn in jax.make_jaxpr(apply)(params, state, x.numpy()).eqns if eqn.primitive.name == "scan"]


@pytest.mark.parametrize(
    ("run", "options", "stacks"),
    [
        (numbers, {}, {"0:4"}),
        pytest.param(spelled_out, {}, {"0:4"}, marks=slow),
        pytest.param(with_shared_layer, {}, {"0:4"}, marks=slow),
        pytest.param(hidden_states, {}, {"0:4"}, marks=slow),
        pytest.param(two_carried, {}, {"0:4"}, marks=slow),
        pytest.param(taking_turns, {"count": 5}, {"0:3:2", "1:4:2"}, marks=slow),
        pytest.param(one_layer_again, {}, set(), marks=slow),
        pytest.param(with_skips, {"count": 6}, {"0:3", "3:6"}, marks=slow),
        pytest.param(with_constants, {}, {"0:4"}, marks=slow),
        pytest.param(residual, {"layer": half_frozen}, {"0:2", "2:4"}, marks=slow),
        pytest.param(residual, {"count": 5, "layer": one_unlike}, {"0:2", "3:5"}, marks=slow),
        pytest.param(one_wired_otherwise, {}, {"0:3"}, marks=slow),
    ],
)
@pytest.mark.filterwarnings("error:scan=True")
def test_values_and_gradients_are_pytorchs(run, options, stacks):
    program, x = exported(model := Model(run, **options))
    (out, grads, _), found = step(program, x, scan=True)
    assert found == stacks
    expected = model(x)
    sum(leaf.sin().sum() for leaf in jax.tree.leaves(expected)).backward()
    assert_same(out, expected, atol=1e-5, rtol=1e-4)
    wanted = {name: gradient.numpy() for name, gradient in gradients(model).items()}
    chex.assert_trees_all_close(grads, wanted, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    ("run", "options", "stacks"),
    [
        (drop_path, {}, {"1:4"}),
        (residual, {"layer": normed}, {"0:4"}),
        (partial(spelled_out, rates=(0.1, 0.2, 0.2, 0.2)), {}, {"1:4"}),
    ],
)
def test_draws_and_statistics_are_as_unrolled(run, options, stacks, remat):
    program, x = exported(Model(run, **options))
    ours, found = step(program, x, scan=True, remat=remat)
    assert found == stacks
    chex.assert_trees_all_close(ours, step(program, x)[0], atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize(("run", "length"), [(residual, 4), (hidden_states, 3), (two_carried, 4)])
def test_a_carried_value_has_the_types_that_it_has_unrolled(run, length):
    program, x = exported(Model(run))
    assert [scan.params["length"] for scan in scans(program, x, dtype="bfloat16")] == [length]
    ours, unrolled = (step(program, x, dtype="bfloat16", scan=scan)[0] for scan in (True, False))
    chex.assert_trees_all_equal_dtypes(ours, unrolled)
    chex.assert_trees_all_close(*jax.tree.map(lambda x: np.float32(x), (ours, unrolled)), atol=0.05, rtol=0.05)


@slow
def test_attention_whose_scale_differs_by_layer_keeps_no_scores():
    program, _ = exported(Model(spelled_out))
    (scan,) = scans(program, torch.zeros(4100, 4), native=False)
    assert "4100,4100" not in str(scan)


@pytest.fixture(scope="module")
def plain():
    return exported(Model(residual))


def test_stacks_go_back_into_the_program(plain):
    program, _ = plain
    _, params, _ = exjax.to_jax(program, scan=True)
    assert params["layers.0:4.weight"].shape == (4, 4, 4)
    doubled = program.with_weights(jax.tree.map(lambda x: 2 * x, params))
    chex.assert_trees_all_equal(dict(doubled.weights), {name: 2 * w for name, w in program.weights.items()})
    with pytest.raises(
        exjax.InputError, match=r"`layers\.0:4\.bias` is a stack of 4 weights, but its shape is \(3, 4\)"
    ):
        program.with_weights({"layers.0:4.bias": np.ones((3, 4), np.float32)})
    with pytest.raises(exjax.InputError, match=r"would hold `layers\.4\.bias`"):
        program.with_weights({"layers.0:999999999.bias": np.ones((3, 4), np.float32)})
    with pytest.raises(exjax.InputError, match=r"`layers\.1\.bias` is given twice"):
        program.with_weights(params | {"layers.1.bias": np.ones(4, np.float32)})


def test_a_layer_within_a_stack_says_where_it_is(plain):
    layers = exjax.to_flax(plain[0], scan=True).layers
    with pytest.raises(exjax.InputError, match=r"\[2\] are row 2 of those in \[0:4\]"):
        layers[2]
    with pytest.raises(exjax.InputError, match=r"no weights under \[0:2\]; it has 0:4$"):
        layers[0:2]


@pytest.mark.parametrize(
    ("names", "stack"),
    [
        (["a.0.fc1.w", "a.1.fc1.w"], "a.0:2.fc1.w"),
        (["block1.w", "block4.w", "block7.w"], "block1:8:3.w"),
        (["a.1.w", "a.0.w"], None),
        (["a.0.w", "a.1.w", "a.3.w"], None),
        (["a.0.0.w", "a.1.1.w"], None),
        (["a.00.w", "a.01.w"], None),
        (["a.0.w", "b.0.w"], None),
    ],
)
def test_a_stacks_name_gives_those_of_its_weights(names, stack):
    assert stack_name(names) == stack
    assert stack is None or list(members(stack)) == names


@pytest.mark.parametrize("remat", [False, True, pytest.param("layers.*", marks=slow)])
def test_a_gradient_makes_no_copy_of_a_half_stack(plain, remat):
    program, x = plain
    apply, params, state = exjax.to_jax(program, scan=True, dtype="bfloat16", remat=remat)
    halves = {name: jax.ShapeDtypeStruct(weight.shape, jnp.bfloat16) for name, weight in params.items()}
    jaxpr = jax.make_jaxpr(jax.grad(lambda x, params: apply(params, state, x)[0].sum()))(x.numpy(), halves)
    assert [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert not [value for eqn in jaxpr.eqns for value in eqn.outvars if value.aval.shape == (4, 4, 4)]


def test_remat_checkpoints_the_body_even_if_that_is_no_module(plain):
    ((scan,), (unchecked,)) = (scans(*plain, remat=remat) for remat in (True, False))
    assert "prevent_cse" in str(scan.params["jaxpr"])
    assert "prevent_cse" not in str(unchecked.params["jaxpr"])


def backwards(model, x):
    for layer in reversed(model.layers):
        x = layer(x).tanh()
    return x


def with_host_op(model, x):
    for layer in model.layers:
        x = layer(x)
        x = x + x[torch.arange(x.shape[0]) > 2].sum()
    return x


def with_float64_numbers(model, x):
    for index, layer in enumerate(model.layers):
        x = (layer(x).double() + (1e9 + index / 7) - 1e9).float()
    return x


@pytest.mark.parametrize(
    "run", [backwards, pytest.param(with_host_op, marks=slow), pytest.param(with_float64_numbers, marks=slow)]
)
def test_what_cannot_be_scanned_runs_unrolled(run):
    program, x = exported(model := Model(run))
    with pytest.warns(UserWarning, match="scan=True has no effect"):
        apply, params, state = exjax.to_jax(program, scan=True)
    assert_same(jax.jit(apply)(params, state, x.numpy())[0], model(x), atol=1e-4, rtol=1e-4)


def test_bad_options_are_refused(plain):
    with pytest.raises(exjax.InputError, match="scan= must be True or False"):
        exjax.to_jax(plain[0], scan="layers")
    with pytest.raises(exjax.InputError, match="trainable=False packs each"):
        exjax.to_jax(plain[0], scan=True, trainable=False)
    with pytest.raises(exjax.InputError, match=r"save_only_these_names is no policy.*call it first"):
        exjax.to_jax(plain[0], remat=jax.checkpoint_policies.save_only_these_names)


@slow
def test_a_failed_check_in_any_turn_shows():
    def look_up(model, ids):
        for layer in model.layers:
            ids = layer(ids).argmax(-1) + ids
        return ids

    model, ids = Model(look_up, layer=lambda _: nn.Embedding(8, 2)), torch.tensor([0, 3])
    with torch.no_grad():
        for layer in model.layers:
            layer.weight[:, 1] += 100
    program, _ = exported(model, ids)
    apply, params, state = exjax.to_jax(program, scan=True)
    assert "layers.0:4.weight" in params
    np.testing.assert_array_equal(jax.jit(apply)(params, state, ids.numpy())[0], model(ids))
    with pytest.raises(exjax.ExecutionError, match=r"layers\.0:4.*8"):
        apply(params, state, np.array([0, 6]))


@slow
def test_forward_mode_vmap_and_export(plain):
    program, x = plain
    results = []
    for scan in (True, False):
        apply, params, state = exjax.to_jax(program, scan=scan)
        function = jax.jit(lambda x: apply(params, state, x)[0])  # noqa: B023
        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b + 2, 4"), np.float32)
        call = jax.export.export(function)(any_batch).call
        results.append([jax.jacfwd(function)(x.numpy()), jax.vmap(function)(x.numpy()[None]), call(x.numpy()[:3])])
    chex.assert_trees_all_close(*results, atol=1e-5, rtol=1e-4)


@slow
def test_a_flax_module_trains_in_both_modes_and_goes_back(tmp_path):
    import orbax.checkpoint as ocp

    def first_undropped(index):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1 * index))

    model, x = Model(residual, layer=first_undropped), torch.randn(6, 4)
    scanned, unrolled = (exjax.to_flax(model, (x,), scan=scan) for scan in (True, False))
    assert scanned.layers[0][0].weight.shape == (4, 4)
    assert scanned.layers[1:4][0].weight.shape == (3, 4, 4)
    assert isinstance(scanned.layers[1:4][1].running_mean, nnx.BatchStat)

    @nnx.jit
    def train(layer):
        grads = nnx.grad(lambda layer: jnp.sin(layer(x.numpy())).sum())(layer)
        nnx.update(layer, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(layer, Trainable), grads))

    for layer in (scanned, unrolled):
        train(layer)
        layer.eval()
    torch.testing.assert_close(exjax.to_state_dict(scanned), exjax.to_state_dict(unrolled), atol=1e-4, rtol=1e-4)
    trained = copy.deepcopy(model).eval()
    trained.load_state_dict(exjax.to_state_dict(scanned))
    assert_same(scanned(x.numpy()), trained(x), atol=1e-4, rtol=1e-4)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state := nnx.state(scanned, Trainable))
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "orbax", state), state)
    scanned.layers[1:4][0].bias = Frozen(scanned.layers[1:4][0].bias[...])
    exjax.save(scanned, tmp_path / "trained.exjax")
    loaded = exjax.load(tmp_path / "trained.exjax")
    assert_same(exjax.compile(loaded)(x), trained(x), atol=1e-4, rtol=1e-4)
    in_each_mode = (exjax.to_jax(loaded.method(name), scan=True)[1] for name in ("forward", "train"))
    chex.assert_trees_all_equal(*in_each_mode)
    frozen = {spec.name for spec in loaded.graph_signature.input_specs if not spec.trainable and "bias" in spec.name}
    assert frozen == {f"layers.{index}.0.bias" for index in (1, 2, 3)}
