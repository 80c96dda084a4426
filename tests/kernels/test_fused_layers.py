"""What PyTorch's layers fuse into one op: the transformer's fast path, and the observers of fake quantization."""

import jax
import pytest
import torch
from torch import nn

import exjax
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

aten = torch.ops.aten
PADDING = torch.tensor([[False] * 4, [False, False, True, True]])
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)


class Called(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.eval(), call
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, *args):
        return self.call(self.layer, *args)


@torch.no_grad()
def check_fast_path(module, op, *args):
    program = exjax.from_torch(torch.export.export(module, args, strict=True))
    assert f"aten.{op}.default" in ops_of(program)
    assert_same(exjax.compile(program)(*args), module(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_the_encoder_layer(activation, norm_first):
    def call(layer, x, padding, future):
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, future, padding)

    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first)
    check_fast_path(Called(layer, call), "_transformer_encoder_layer_fwd", torch.randn(2, 4, 8), PADDING, FUTURE)


def test_multi_head_attention():
    def call(layer, x, y, padding, future):
        weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
        return [
            aten._native_multi_head_attention(x, x, x, 8, 2, *weights, padding, True, False, 1),
            aten._native_multi_head_attention(x, y, y, 8, 2, *weights, future, True, True, 0),
            aten._native_multi_head_attention(x, y, x, 8, 2, *weights, None, False)[0],
        ]

    args = torch.randn(2, 4, 8), torch.randn(2, 4, 8), PADDING, FUTURE
    check_fast_path(Called(nn.MultiheadAttention(8, 2), call), "_native_multi_head_attention", *args)


def test_the_smaller_fused_ops():
    def function(x, q):
        return [
            *(aten._addmm_activation(x[0], x, x, beta=2, use_gelu=use_gelu) for use_gelu in (False, True)),
            aten._scaled_dot_product_attention_math(q, q[:, :1], q[:, 1:], x, enable_gqa=True),
            aten._scaled_dot_product_flash_attention_for_cpu(q, q.sin(), q, is_causal=True),
        ]

    assert_matches_torch(function, torch.randn(3, 3), torch.randn(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("backend", "decomposed"), [("qnnpack", True), ("x86", False), slow("qnnpack", False), slow("x86", True)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_model_that_is_prepared_for_quantization_aware_training(backend, decomposed):
    """Its observers go on learning, so each call depends on those before it."""
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 3, 3), nn.ReLU(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig(backend)
    model = quantization.prepare_qat(model.train())
    model(torch.randn(2, 2, 5, 5))
    assert_matches_torch(model, 9 * torch.randn(2, 2, 5, 5), calls=3, decomposed=decomposed)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("observing", "rounding"), [(1, 1), (0, 1), (1, 0)])
def test_an_observer_chooses_pytorchs_scale(observing, rounding, symmetric):
    def observe(x, *state):
        flags = torch.tensor([observing]), torch.tensor([rounding])
        return torch.fused_moving_avg_obs_fake_quant(x, *flags, *state, 0.25, -128, 127, 0, True, symmetric)

    x = torch.tensor([[0.0, 0], [1, 3], [-3, -1], [-1e-4, 3e-4], [-5, 2], [-0.3, 70]])
    ranges = (torch.full((6,), torch.inf), torch.full((6,), -torch.inf)) if observing else x.aminmax(dim=1)
    assert_matches_torch(observe, x, *ranges, torch.ones(6), torch.zeros(6, dtype=torch.int32), calls=2)


def test_the_gradient_passes_an_observer_where_it_does_not_saturate():
    def observe(x):
        state = torch.tensor([-1.0]), torch.tensor([1.0]), torch.ones(1), torch.zeros(1, dtype=torch.int32)
        return torch.fused_moving_avg_obs_fake_quant(x, torch.tensor([0]), torch.tensor([1]), *state, 0.1, 0, 15, 0)

    x = torch.tensor([-2.0, 0.3, 0.9, 3.0])
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(observe), (x,)))
    assert jax.grad(lambda x: apply(params, state, x)[0].sum())(x.numpy()).tolist() == [0, 1, 1, 0]
