"""Gradients and training of whole models. The small ones have MiniLM's and ResNet-50's architectures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from benchmarks import models as benchmark
from benchmarks import training
from tests.zoo import models as zoo


def small(name):
    module, _, inputs = zoo.build({"minilm": "bert", "resnet50": "resnet"}[name])
    return module, inputs


def pretrained(name):
    import transformers as hf

    if name == "resnet50":
        # In float32, rounding decides a few of the ten million ReLUs: PyTorch's own gradients are then off by 3e-3.
        inputs = {"pixel_values": torch.from_numpy(benchmark.inputs(name)[0]).double()}
        return hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").double().eval(), inputs
    inputs = dict(zip(["input_ids", "attention_mask"], map(torch.from_numpy, benchmark.inputs(name))))
    return hf.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(), inputs


SIZES = [small, pytest.param(pretrained, marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
@pytest.mark.parametrize("build", SIZES)
def test_every_parameter_has_pytorchs_gradient(name, build):
    module, inputs = build(name)
    is_double = module.dtype == torch.float64
    with jax.enable_x64(is_double):
        apply, params, state = exjax.to_jax(exjax.from_torch(module, (), inputs))
    outputs = module(**inputs).to_tuple()
    cotangents = [torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype) for y in outputs]
    torch.autograd.backward(outputs, cotangents)

    def loss(params, inputs):
        return sum(jnp.vdot(y, c.numpy()) for y, c in zip(apply(params, state, **inputs)[0].to_tuple(), cotangents))

    with jax.enable_x64(is_double):
        found = jax.device_get(jax.jit(jax.grad(loss))(params, {key: value.numpy() for key, value in inputs.items()}))
    expected = {key: parameter.grad.numpy() for key, parameter in module.named_parameters()}
    assert found.keys() == expected.keys()
    # Softmax ignores a key's bias, so its true gradient is zero: its rounding noise is held to the query's scale.
    scales = {key: np.abs(expected[key.replace("key.bias", "query.bias")]).max() for key in expected}
    errors = {key: np.abs(found[key] - expected[key]).max() / scales[key] for key in expected}
    print(f"{len(errors)} parameters; the largest error is {max(errors.values()):.1e} of its gradient's maximum")
    assert {key: error for key, error in errors.items() if not error < (1e-9 if is_double else 1e-3)} == {}


@pytest.mark.parametrize("build", SIZES)
def test_twenty_sgd_steps_in_flax_follow_pytorch(build):
    module, inputs = build("minilm")
    batch = training.make_batch(*(tensor.numpy() for tensor in inputs.values()), width=module.config.hidden_size)
    layer = exjax.to_flax(exjax.from_torch(module, tuple(inputs.values())))
    flax_step, torch_step = training.flax_step(layer), training.torch_step(module)
    ours, theirs = np.array([[flax_step(*batch), torch_step(*batch)] for _ in range(20)]).T
    print(
        f"the loss falls from {theirs[0]:.4f} to {theirs[-1]:.4f}; the curves differ by {abs(ours - theirs).max():.1e}"
    )
    assert theirs[-1] < 0.9 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)

    fresh, _ = build("minilm")
    fresh.load_state_dict(exjax.to_state_dict(exjax.from_flax(layer)), strict=True)
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=1e-4)
