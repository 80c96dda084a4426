"""What programs lower to for devices that need not be here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, special

import exjax
from exjax_kernels import features
from tests.devices import faults
from tests.devices.absent import with_cudnn
from tests.support import Fn, assert_same


def special_functions(x):
    unary = torch.lgamma, torch.erfinv, torch.digamma, special.erfcx, special.ndtri, special.airy_ai, special.bessel_j0
    unary += special.bessel_y1, special.modified_bessel_k0, special.scaled_modified_bessel_k1, special.log_ndtr
    others = torch.polygamma(2, x), torch.igamma(x, x), special.zeta(x + 1, x), torch.mvlgamma(x + 1, 2)
    return [*(function(x) for function in unary), *others, torch.view_as_real(torch.matrix_exp(x * 1j))]


def draws(x):
    sequence = x[None], x[None], [x, x] * 2
    return [
        F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
        torch.rnn_tanh(sequence[0], torch.stack([x, x]), sequence[2], False, 2, 0.5, True, False, False)[0],
        *(F.dropout(x), F.rrelu(-x, training=True), torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x)),
        *(torch.randint(-5, 99, (8,)), torch.randint_like(x, 7), torch.randperm(8), torch.multinomial(x, 4, True)),
    ]


def draws_by_rejection(x):
    return [torch.poisson(x), torch.binomial(x * 0 + 40, x), torch._standard_gamma(x), torch._sample_dirichlet(x)]


DRAWS = [draws, pytest.param(draws_by_rejection, marks=pytest.mark.slow)]


@pytest.mark.parametrize("function", [special_functions, *DRAWS])
def test_float32_needs_no_wider_type_on_a_tpu(function):
    text = exjax.to_stablehlo(exjax.from_torch(Fn(function), (torch.rand(3, 3),)), ["tpu"]).mlir_module()
    assert not faults.beyond_a_tpu(text) and "complex<f64>" not in text


def test_an_export_for_all_platforms_keeps_its_digits_on_the_others():
    x = torch.tensor([1.0001, 1.9999])  # near its zeros, float32 leaves few
    result = exjax.to_stablehlo(exjax.from_torch(Fn(torch.lgamma), (x,))).call(x.numpy())
    assert_same(result, torch.lgamma(x), atol=0, rtol=1e-6)


@pytest.mark.parametrize("function", DRAWS)
def test_compile_and_to_jax_draw_the_same(function):
    x = torch.linspace(0.1, 0.9, 9).reshape(3, 3)
    program = exjax.from_torch(Fn(function), (x,))
    apply, params, state = exjax.to_jax(program)
    pure = jax.jit(apply)(params, state, x.numpy())[0]
    for index, (compiled, expected) in enumerate(zip(exjax.compile(program)(x), pure, strict=True)):
        np.testing.assert_allclose(compiled, expected, atol=1e-5, err_msg=f"output {index}")


TRANSFORMS = {
    "jvp": lambda f, q: jax.jit(lambda q: jax.jvp(f, (q,) * 3, (q,) * 3)).trace(q).lower(lowering_platforms=("cuda",)),
    "jacrev": lambda f, q: (
        jax.jit(jax.jacrev(lambda q: f(q, q, q)[0, 0, 0, :2])).trace(q).lower(lowering_platforms=("cuda",))
    ),
    "vmap": lambda f, q: (
        jax.jit(jax.vmap(f, (0, None, None))).trace(jnp.stack([q] * 3), q, q).lower(lowering_platforms=("cuda",))
    ),
}


@pytest.mark.parametrize(("transform", "trainable"), [*((name, True) for name in TRANSFORMS), ("vmap", False)])
@with_cudnn()
def test_to_jax_transforms_the_jax_kernel_where_it_cannot_transform_cudnn_s(transform, trainable):
    examples = tuple(torch.zeros(2, 2, 8, 16).bfloat16() for _ in range(3))
    program = exjax.from_torch(Fn(F.scaled_dot_product_attention), examples)
    apply, params, state = exjax.to_jax(program, platform="cuda", trainable=trainable)
    lowered = TRANSFORMS[transform](
        lambda *args: apply(params, state, *args)[0], jnp.zeros((2, 2, 8, 16), jnp.bfloat16)
    )
    text = lowered.as_text()
    assert "dot_general" in text and "fmhaSoftmaxBackward" not in text
    assert ("fmha" in text) == (transform == "jvp")  # which also gives the value


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int8-weights"])
def test_int8_with_a_dynamic_batch_exports_for_a_cpu_with_vnni(scheme, monkeypatch, on_cpu):
    monkeypatch.setitem(features.FEATURES, "vnni", lambda: True)
    x = torch.randn(4, 64)
    program = exjax.from_torch(nn.Sequential(nn.Linear(64, 64)), (x,), dynamic_shapes=[{0: torch.export.Dim("b")}])
    small = exjax.quantize(program, [(x,)] if scheme == "int8" else None, scheme)
    exported = exjax.to_stablehlo(small, ["cpu"])
    for rows in (x[:1].numpy(), x[:3].numpy()):
        np.testing.assert_allclose(exported.call(rows), exjax.compile(small)(rows), atol=0.03)


def test_a_view_as_or_of_int64_needs_no_bitcast_of_64_bits():
    def views(floats, longs):
        as_longs = [x.view(torch.int64) for x in (floats, floats.view(torch.uint8))]
        return [*as_longs, longs.view(torch.int32), longs.view(torch.int8)]

    inputs = torch.randn(3, 4), torch.tensor([[-1, 2**40 + 3], [-(2**63), 2**31]])
    program = exjax.from_torch(Fn(views), inputs)
    assert not faults.beyond_a_tpu(exjax.to_stablehlo(program, ["tpu"]).mlir_module())
    for result, expected in zip(exjax.compile(program)(*inputs), views(*inputs), strict=True):
        np.testing.assert_array_equal(result, expected)
