import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from tests.jax_native import models
from tests.selection import slow
from tests.support import Fn, assert_gradients_match_torch, assert_same

pytestmark = pytest.mark.filterwarnings("error:.*(truncat|overflow).*")


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(scope="module")
def tied():
    module, ids = models.tied()
    module(ids).square().mean().backward()
    return module, ids, exjax.from_torch(module, (ids,))


def test_parameters_are_pytorchs_and_a_tied_weight_is_one(tied, x64):
    module, _, program = tied
    _, params, state = exjax.to_jax(program)
    assert set(params) == set(dict(module.named_parameters())) and set(state) == {"scale", "shift"}
    assert_same(list(params.values()), [module.get_parameter(name) for name in params])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["jit", "checkpoint"])
def test_gradients_and_tangents(tied, x64, wrap):
    module, ids, program = tied
    apply, params, state = exjax.to_jax(program)

    def loss(params):
        return jnp.mean(wrap(apply)(params, state, ids.numpy())[0] ** 2)

    ones = jax.tree.map(jnp.ones_like, params)
    found, tangent = jax.jit(lambda params: (jax.grad(loss)(params), jax.jvp(loss, [params], [ones])[1]))(params)
    expected = models.gradients(module)
    assert_same([found[name] for name in expected], list(expected.values()))
    assert_same(tangent, sum(gradient.sum() for gradient in expected.values()), rtol=1e-4, atol=1e-4)


def test_vmap_over_inputs_and_over_parameters(tied, x64):
    module, ids, program = tied
    apply, params, state = exjax.to_jax(program)
    batches = torch.stack([ids, ids.flip(1)])
    assert_same(jax.jit(jax.vmap(apply, (None, None, 0)))(params, state, batches.numpy())[0], module(batches))
    ensemble = jax.tree.map(lambda array: jnp.stack([array, 0 * array]), params)
    expected = torch.stack([module(ids), torch.zeros(4, 5, 12)])
    assert_same(jax.jit(jax.vmap(apply, (0, None, None)))(ensemble, state, ids.numpy())[0], expected)


def test_integer_results_follow_the_callers_mode(x64):
    def fn(x):
        return x.argmax(1) + torch.arange(3), x.sort(1).indices, (x > 0).sum(), x.double().cumsum(1)

    x = torch.randn(3, 4)
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), (x,)))
    found = jax.jit(jax.vmap(lambda x: apply(params, state, x)[0]))(x[None].numpy())
    narrow = {torch.int64: torch.int32, torch.float64: torch.float32}
    assert_same(found, [y[None] if x64 else y[None].to(narrow[y.dtype]) for y in fn(x)])


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (Fn(lambda x, big: x + big, big=torch.tensor(2**40)), torch.ones(2, dtype=torch.int64)),
        (Fn(lambda x: x + torch.tensor([2**40, 1])), torch.ones(2, dtype=torch.int64)),
        (Fn(lambda x: x * 2**40), torch.ones(2, dtype=torch.int64)),
        (Fn(lambda x: x + 1), torch.tensor([2**40])),
        (Fn(lambda x, big: x + big, big=torch.tensor(1e300, dtype=torch.float64)), torch.ones(2, dtype=torch.float64)),
        (Fn(lambda x: x * 1e300), torch.ones(2, dtype=torch.float64)),
    ],
    ids=["buffer", "constant", "scalar", "input", "float buffer", "float scalar"],
)
def test_a_known_value_that_does_not_fit_is_refused(module, x):
    program = exjax.from_torch(module, (x,))

    def run():
        apply, params, state = exjax.to_jax(program)
        return apply(params, state, x)[0]

    with pytest.raises(exjax.ExjaxError, match=r"does not fit.*jax_enable_x64"):
        run()
    with jax.enable_x64(True):
        assert_same(run(), module(x))


def test_detach_and_no_grad_stop_gradients():
    def fn(x):
        with torch.no_grad():
            frozen = x.exp()
        return x * x.sin().detach() + frozen * x

    assert_gradients_match_torch(fn, torch.randn(3))


@pytest.mark.parametrize(
    ("decomposed", "x64"), [(False, False), (True, True), slow(False, True), slow(True, False)], indirect=["x64"]
)
def test_training_batch_norm_carries_its_statistics_through_scan(decomposed, x64):
    module, x = models.cnn()
    exported = torch.export.export(copy.deepcopy(module), (x,))
    apply, params, state = exjax.to_jax(exjax.from_torch(exported.run_decompositions() if decomposed else exported))
    batches = torch.stack([x, 2 * x + 1, -x])

    def loss(params):
        new_state, outputs = jax.lax.scan(lambda state, x: apply(params, state, x)[::-1], state, batches.numpy())
        return jnp.mean(outputs**2), new_state

    found, state = jax.jit(jax.grad(loss, has_aux=True))(params)
    torch.stack([module(x) for x in batches]).square().mean().backward()
    assert_same([found[name] for name in params], [module.get_parameter(name).grad for name in params])
    assert_same([state["1.running_mean"], state["1.running_var"]], [module[1].running_mean, module[1].running_var])
    assert state["1.num_batches_tracked"] == 3


def test_dropout_draws_from_the_state():
    x = torch.ones(2000)
    apply, params, state = exjax.to_jax(exjax.from_torch(torch.nn.Dropout(0.25), (x,)))
    run = jax.jit(apply)
    first, after = run(params, state, x.numpy())
    assert np.isclose(np.mean(first == 0), 0.25, atol=0.04) and np.isclose(first.max(), 4 / 3)
    chex.assert_trees_all_equal(run(params, state, x.numpy())[0], first)
    assert (run(params, after, x.numpy())[0] != first).any()
    assert (run(params, {"_rng_key": jax.random.key(5)}, x.numpy())[0] != first).any()
    recomputed = jax.grad(lambda x: jax.checkpoint(apply)(params, state, x)[0].sum())(x.numpy())
    chex.assert_trees_all_close(recomputed, first)


def test_a_bad_index_reads_nan(tied):
    _, ids, program = tied
    apply, params, state = exjax.to_jax(program)
    bad = ids.numpy().copy()
    bad[0, :2] = 12, -1
    is_nan = np.isnan(jax.jit(apply)(params, state, bad)[0])
    assert is_nan[0, :2].all() and is_nan.sum() == 2 * 12


def test_a_mutated_input_does_not_replace_a_buffer_of_its_name():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, total):
            return total.mul_(3) + self.total

    apply, params, state = exjax.to_jax(exjax.from_torch(Model(), (torch.ones(2),)))
    _, state = apply(params, state, np.ones(2, np.float32))
    assert {name: array.tolist() for name, array in state.items()} == {"total": [1, 1], "total (input)": [3, 3]}


def test_a_lowered_program_still_hands_over_pytorchs_shapes():
    module, x = models.cnn()
    lowered = exjax.compile(exjax.from_torch(module.eval(), (x,))).program
    apply, params, state = exjax.to_jax(lowered)
    assert_same(jax.jit(apply)(params, state, x.numpy())[0], module(x))
