"""Native layers under JAX's transformations. With no least size, small models get them too."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exjax
from exjax.backends.cpu.kernels import training
from tests.jax_native import models
from tests.support import assert_same


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch, on_cpu):
    monkeypatch.setattr(training, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(training, "FEWEST_PRODUCTS", 1)


class Text(nn.Module):
    def __init__(self, dropout=0.0, learns_mask=False):
        super().__init__()
        self.embed, self.norm, self.project = nn.Embedding(9, 8, padding_idx=0), nn.LayerNorm(8), nn.Linear(8, 16)
        self.out, self.shift, self.dropout = nn.Parameter(torch.randn(8, 3)), nn.Parameter(torch.randn(3)), dropout
        self.bias = nn.Parameter(torch.randn(5, 5)) if learns_mask else None

    def forward(self, ids):
        heads = self.project(self.norm(self.embed(ids))).view(2, 5, 4, 4).transpose(1, 2)
        mask = (ids > 1)[:, None, None] if self.bias is None else self.bias
        x = F.scaled_dot_product_attention(*heads.split([2, 1, 1], 1), mask, self.dropout, enable_gqa=True)
        return torch.addmm(self.shift, F.gelu(x).transpose(1, 2).reshape(10, 8), self.out)


def text(**options):
    torch.manual_seed(0)
    return Text(**options), torch.randint(0, 9, (2, 5))


def loss_of(module, x, **options):
    apply, params, state = exjax.to_jax(exjax.from_torch(module, (x,)), **options)

    def loss(params):
        out, new_state = apply(params, state, x.numpy())
        return jnp.sin(out).sum(), new_state

    return loss, params


def native_calls(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("custom_call")


@pytest.mark.parametrize("build", [text, models.cnn, lambda: text(learns_mask=True)], ids=["text", "cnn", "bias"])
def test_gradients_and_statistics_are_pytorchs(build):
    module, x = build()
    loss, params = loss_of(module, x)
    assert native_calls(jax.grad(loss, has_aux=True), params) > 10
    found, state = jax.jit(jax.grad(loss, has_aux=True))(params)
    module(x).sin().sum().backward()
    expected = models.gradients(module) | {name: b for name, b in module.named_buffers() if b.is_floating_point()}
    assert_same([(found | state)[name] for name in expected], list(expected.values()), atol=3e-5, rtol=1e-4)


TRANSFORMATIONS = {
    "jvp": lambda f, p: jax.jvp(f, [p], [p]),
    "grad": lambda f, p: jax.grad(f)(p),
    "second derivative": lambda f, p: jax.grad(lambda p: jax.grad(f)(p)["out"].sum())(p),
    "vmap of grad": lambda f, p: jax.vmap(jax.grad(f))(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), p)),
    "checkpoint in scan": lambda f, p: jax.grad(
        lambda p: jax.lax.scan(lambda total, _: (total + jax.checkpoint(f)(p), None), np.float32(0), length=2)[0]
    )(p),
}


@pytest.fixture(scope="module")
def pair():
    (native, params), (plain, _) = (loss_of(*text(dropout=0.3), native=native) for native in (True, False))
    return lambda params: native(params)[0], lambda params: plain(params)[0], params


@pytest.mark.parametrize(
    "name", ["jvp", *(pytest.param(name, marks=pytest.mark.slow) for name in list(TRANSFORMATIONS)[1:])]
)
def test_every_transformation_gives_what_xlas_kernels_do(pair, name):
    *functions, params = pair
    results = (jax.jit(TRANSFORMATIONS[name], static_argnums=0)(function, params) for function in functions)
    chex.assert_trees_all_close(*results, atol=1e-4, rtol=1e-3)


def test_an_export_holds_no_native_call(pair):
    native, plain, params = pair
    assert native_calls(plain, params) == 0 < native_calls(native, params)
    exported = jax.export.export(jax.jit(native), platforms=["cpu"])(params)
    assert "custom_call" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(params), jax.jit(native)(params), atol=1e-5)


def test_a_linear_layer_runs_outside_jit_and_can_be_transposed():
    module, x = nn.Linear(3, 2, bias=False), torch.ones(4, 3)
    apply, params, state = exjax.to_jax(exjax.from_torch(module, (x,)))
    with jax.disable_jit():
        assert_same(apply(params, state, x)[0], module(x))
    (found,) = jax.linear_transpose(lambda x: apply(params, state, x)[0], x.numpy())(np.ones((4, 2), np.float32))
    assert_same(found, torch.ones(4, 2) @ module.weight)
