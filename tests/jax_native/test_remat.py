import collections

import chex
import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

import exjax
from exjax.passes.blocks import repeated_blocks
from tests.support import assert_same


class Block(nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        self.fc1, self.fc2, self.drop = nn.Linear(4, 64), nn.Linear(64, 4), nn.Dropout(0.2)
        self.norm, self.skip = nn.BatchNorm1d(4), nn.Linear(4, 4) if projects else nn.Identity()

    def forward(self, x):
        return self.norm(self.skip(x) + self.fc2(self.drop(self.fc1(x).tanh()))).view(x.shape[0], -1)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(collections.OrderedDict(inner=Block(), last=nn.Tanh()))

    def forward(self, x):
        return self.shared(self.shared(self.shared(x)))


def stage():
    return nn.Sequential(Block(projects=True), Block())


@pytest.fixture(scope="module")
def staged():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 4), stage(), stage(), nn.Linear(4, 2)), torch.randn(6, 4)
    return exjax.from_torch(module, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), x.numpy()


def gradient_of(program, x, **options):
    apply, params, state = exjax.to_jax(program, **options)

    def loss(params):
        out, new_state = apply(params, state, x)
        return jnp.sin(out).sum(), new_state

    return jax.grad(loss, has_aux=True), params


def checkpoints(program, x, **options):
    apply, params, state = exjax.to_jax(program, **options)
    with jax.disable_jit():
        return sum("prevent_cse" in eqn.params for eqn in jax.make_jaxpr(apply)(params, state, x).eqns)


def test_gradients_draws_and_statistics_are_as_without(staged):
    (plain, params), (again, _) = (gradient_of(*staged, remat=remat) for remat in (False, True))
    chex.assert_trees_all_close(jax.jit(again)(params), jax.jit(plain)(params), atol=1e-5, rtol=1e-4)


def test_blocks_may_pass_on_images_in_any_layout():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(2))
    module, x = nn.Sequential(*blocks), torch.randn(2, 4, 4, 4)
    gradient, params = gradient_of(exjax.from_torch(module, (x,)), x, remat=True)
    module(x).sin().sum().backward()
    assert_same(jax.jit(gradient)(params)[0]["0.0.weight"], module[0][0].weight.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("remat", "count"), [(True, 4), ("1.*", 2), ("?", 4), (["2", "1.0.fc?"], 3), ("skip", 2)])
def test_patterns_choose_the_outermost_modules(staged, remat, count):
    assert checkpoints(*staged, remat=remat) == count


def test_repeated_blocks_are_found_by_their_structure(staged):
    assert repeated_blocks(staged[0].graph) == ["1.0", "1.1", "2.0", "2.1"]
    x = torch.randn(6, 4)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)
    program = exjax.from_torch(nn.Sequential(nn.Linear(4, 4), encoder, nn.Linear(4, 2)), (x,))
    assert repeated_blocks(program.graph) == ["1.layers.0", "1.layers.1"]
    looped = exjax.from_torch(Looped(), (x,))
    assert repeated_blocks(looped.graph) == ["shared"]
    assert checkpoints(looped, x.numpy(), remat=True, dtype="bfloat16") == 3


def test_what_would_do_nothing_is_said(staged):
    with pytest.raises(exjax.InputError, match=r"'encoder\.\*' matches no module.*include 1\.0, 1\.1"):
        exjax.to_jax(staged[0], remat="encoder.*")
    with pytest.raises(exjax.InputError, match="remat= must be"):
        exjax.to_jax(staged[0], remat=1)
    with pytest.warns(UserWarning, match="no repeated blocks"):
        exjax.to_flax(exjax.from_torch(nn.Linear(2, 2), (torch.ones(2),)), remat=True)


def temporary_bytes(program, x, **options):
    apply, params, state = exjax.to_jax(program, **options)
    gradient = jax.jit(jax.grad(lambda x, params: jnp.sin(apply(params, state, x)[0]).sum()))
    return gradient.lower(x, params).compile().memory_analysis().temp_size_in_bytes


def test_xla_holds_one_block_at_a_time(on_cpu):
    program = exjax.from_torch(nn.Sequential(*(Block() for _ in range(10))).eval(), (torch.ones(4096, 4),))
    x = jnp.ones((4096, 4))
    assert temporary_bytes(program, x, remat=True) < temporary_bytes(program, x) / 2


class Wide(nn.Module):
    """Large enough for a native kernel."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 512), nn.Linear(512, 64)

    def forward(self, x):
        return x + self.down(self.up(x).sin())


@pytest.fixture(scope="module")
def wide():
    return exjax.from_torch(nn.Sequential(Wide(), Wide()), (torch.ones(128, 64),))


@pytest.mark.parametrize(
    "options",
    [{}, {"scan": True, "dtype": "bfloat16"}]
    + [pytest.param(options, marks=pytest.mark.slow) for options in ({"scan": True}, {"dtype": "bfloat16"})],
)
def test_a_policy_says_what_is_saved(wide, options):
    def inner_values_saved(remat):
        apply, params, state = exjax.to_jax(wide, remat=remat, **options)
        pull_back = jax.eval_shape(lambda x: jax.vjp(lambda p: apply(p, state, x)[0], params)[1], jnp.ones((128, 64)))
        return sum(saved.size for saved in jax.tree.leaves(pull_back) if saved.shape[-2:] == (128, 512)) / (128 * 512)

    policies = jax.checkpoint_policies
    assert inner_values_saved(policies.dots_with_no_batch_dims_saveable) == 2
    assert inner_values_saved(policies.save_only_these_names("nothing")) == 0


@pytest.mark.slow
def test_a_policy_changes_no_gradient(wide):
    x = jax.random.normal(jax.random.key(0), (128, 64))
    remats = False, jax.checkpoint_policies.dots_saveable
    (plain, params), (again, _) = (gradient_of(wide, x, remat=remat) for remat in remats)
    chex.assert_trees_all_close(jax.jit(again)(params), jax.jit(plain)(params), atol=1e-4, rtol=1e-4)
