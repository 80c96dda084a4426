import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

import exjax
from tests.jax_native import models
from tests.selection import slow
from tests.support import Fn, assert_same


class Classifier(nn.Module):
    """With the traps of real models: a table of positions, a mask of the lowest float, and a spelled-out norm."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)
        self.register_buffer("rates", torch.rand(1, 8))

    def forward(self, x, keep, labels):
        positions = (torch.arange(4) + 1001).to(self.rates.dtype)[:, None] @ self.rates
        h = self.first(x) * 300
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True)) + positions.sin()
        weights = (h @ h.T / 8).masked_fill(~keep, torch.finfo(torch.float32).min).softmax(-1)
        logits = self.last(F.gelu(self.norm(weights @ h)))
        return F.cross_entropy(logits, labels), logits


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    module, args = Classifier(), (torch.randn(4, 8), torch.ones(4, 4).tril(-1).bool(), torch.tensor([0, 1, 2, 1]))
    exact = copy.deepcopy(module).double()
    results = exact(args[0].double(), *args[1:])
    results[0].backward()
    return exjax.from_torch(module, args), [arg.numpy() for arg in args], results, models.gradients(exact)


def operand_dtypes(jaxpr, name):
    found = [eqn.invars[0].aval.dtype.name for eqn in jaxpr.eqns if eqn.primitive.name == name]
    inner = (param for eqn in jaxpr.eqns for param in eqn.params.values() if hasattr(param, "eqns"))
    return found + [dtype for jaxpr in inner for dtype in operand_dtypes(jaxpr, name)]


@pytest.mark.parametrize(
    ("dtype", "by_option"),
    [
        ("bfloat16", True),
        ("float16", False),
        ("float64", True),
        slow("bfloat16", False),
        slow("float16", True),
        slow("float64", False),
    ],
)
def test_layers_compute_in_the_type_and_the_rest_in_float32_at_least(classifier, dtype, by_option):
    """The type is that of the option `dtype=`, or else that of the parameters."""
    error = {"bfloat16": 5e-2, "float16": 5e-3, "float64": 1e-12}[dtype]
    program, args, expected, gradients = classifier
    wide = "float64" if dtype == "float64" else "float32"
    with jax.enable_x64(dtype == "float64"):
        apply, params, state = exjax.to_jax(program, dtype=dtype if by_option else None, native=False)
        assert {array.dtype.name for array in params.values()} == {"float32"}
        params = params if by_option else jax.tree.map(lambda array: array.astype(dtype), params)
        jaxpr = jax.make_jaxpr(apply)(params, state, *args)
        (loss, logits), found = jax.jit(jax.value_and_grad(lambda p: apply(p, state, *args)[0], has_aux=True))(params)
    assert operand_dtypes(jaxpr, "dot_general") == [wide] + [dtype] * 4
    assert {found for name in ("exp", "log", "rsqrt", "sin") for found in operand_dtypes(jaxpr, name)} == {wide}
    assert (loss.dtype, logits.dtype) == (wide, dtype)
    np.testing.assert_allclose(np.asarray(logits, np.float64), expected[1].detach(), atol=error, rtol=0)
    for name, gradient in gradients.items():
        assert found[name].dtype == params[name].dtype
        tolerance = max(error, 1e-7 * by_option) * max(gradient.abs().max(), 0.5)
        np.testing.assert_allclose(np.asarray(found[name], np.float64), gradient, atol=tolerance, rtol=0)


def test_a_half_model_gets_float32_master_weights_and_goes_back_as_it_came():
    module, x = models.cnn()
    module, x = module.bfloat16(), x.bfloat16()
    module[0].requires_grad_(False)
    layer = exjax.to_flax(module, (x,), dtype=torch.bfloat16)
    assert (layer[0].weight.dtype, layer[6].weight.dtype) == (jnp.bfloat16, jnp.float32)
    optimizer, before = nnx.Optimizer(layer, optax.sgd(1e-6), wrt=nnx.Param), layer[6].bias[...]
    optimizer.update(layer, nnx.jit(nnx.grad(lambda layer: layer(x).astype("float32").sum()))(layer))
    np.testing.assert_allclose(before - layer[6].bias[...], 8e-6, rtol=1e-2)
    module(x)
    torch.testing.assert_close(exjax.to_state_dict(layer), dict(module.state_dict()), atol=2e-3, rtol=2e-2)


def test_running_statistics_keep_float32_and_inference_takes_a_dtype_too():
    module, x = models.cnn()
    apply, params, state = exjax.to_jax(exjax.from_torch(module, (x,)), dtype=jnp.bfloat16)
    out, state = jax.jit(apply)(params, state, jnp.asarray(x.numpy(), jnp.bfloat16))
    assert_same(out, module(x).bfloat16(), atol=5e-2, rtol=0)
    assert_same(state["1.running_var"], module[1].running_var, atol=1e-3, rtol=0)
    apply, params, state = exjax.to_jax(exjax.from_torch(module.eval(), (x,)), dtype="bfloat16", trainable=False)
    assert_same(jax.jit(apply)(params, state, x.numpy())[0], module(x).bfloat16(), atol=5e-2, rtol=0)


def test_float64_reaches_branches_constants_and_complex_numbers():
    def fn(x):
        steps = torch.linspace(0, 1, 3) / 3 + torch.arange(3).to(x.dtype).exp()
        return torch.cond(x.sum() > 0, lambda x: x.sin() / 3, lambda x: x.cos(), (x * steps,)), torch.fft.fft(x)

    x = torch.rand(3)
    with jax.enable_x64(True):
        apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), (x,)), dtype=np.float64)
        found = apply(params, state, x)[0]
    steps = torch.linspace(0, 1, 3, dtype=torch.float64) / 3 + torch.arange(3).double().exp()
    assert_same(found, [(x.double() * steps).sin() / 3, torch.fft.fft(x.double())], atol=1e-13, rtol=0)


def test_a_type_that_cannot_be_had_is_refused(classifier):
    program, args, _, _ = classifier
    for dtype in ("int8", "half-ish", 3):
        with pytest.raises(exjax.InputError, match="dtype= must be bfloat16"):
            exjax.to_jax(program, dtype=dtype)
    apply, params, state = exjax.to_jax(program, dtype="float64")
    with pytest.raises(exjax.UnsupportedError, match="jax_enable_x64"):
        apply(params, state, *args)
