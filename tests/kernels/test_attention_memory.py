"""Long attention needs no square of memory, by XLA's own count of its temporaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax_kernels.context import Context, Effects
from exjax_kernels.xla.nn.attention import attend
from exjax_kernels.xla.nn.llama import custom_sdpa
from tests.selection import slow_except
from tests.support import Fn

aten = torch.ops.aten


def temporaries(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


def gradient(function):
    return jax.grad(lambda *arrays: jnp.sum(function(*arrays).astype(np.float32) ** 2))


def scanned(function):
    return lambda query, *rest: jax.lax.scan(lambda x, _: (function(x, *rest), None), query, length=2)[0]


def saving_products(function):
    return jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)


TRANSFORMS = {
    "grad": gradient,
    "jvp": lambda f: lambda query, *rest: jax.jvp(lambda x: f(x, *rest), [query], [query]),
    "grad of vmap": lambda f: gradient(lambda query, *rest: jax.vmap(lambda x: f(x, *rest))(query[None])),
    "grad of grad": lambda f: gradient(gradient(f)),
    "grad of scan of remat": lambda f: gradient(scanned(saving_products(f))),
    "grad of remat of scan": lambda f: gradient(saving_products(scanned(f))),
}


@pytest.mark.parametrize("name", slow_except(TRANSFORMS, "grad of scan of remat"))
def test_padded_and_grouped_attention_with_dropout(name):
    def function(query, key, mask):
        ctx = Context(effects=Effects(jax.random.PRNGKey(0)))
        return attend(query, key, key, mask, None, True, ctx, right=0, dropout_p=0.1)

    length = 16381  # a prime
    query, key = (jax.ShapeDtypeStruct((1, heads, length, 8), np.float32) for heads in (4, 2))
    mask = jax.ShapeDtypeStruct((1, 1, 1, length), bool)
    assert temporaries(TRANSFORMS[name](function), query, key, mask) < length**2 / 2


def test_executorch_s_attention_to_its_cache():
    def function(query):
        return custom_sdpa(query, query, query, 0, None, 0.0, True, None, Context())

    length = 8000
    assert temporaries(function, jax.ShapeDtypeStruct((1, length, 1, 8), np.float32)) < length**2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1, 8000, 16), (8000, 16)])
def test_a_model_and_its_gradient(shape, dtype):
    model = Fn(lambda query: F.scaled_dot_product_attention(query, query, query, is_causal=True))
    apply, params, state = exjax.to_jax(exjax.from_torch(model, (torch.randn(shape).to(dtype),)))
    query = jax.ShapeDtypeStruct(shape, str(dtype).removeprefix("torch."))
    assert temporaries(gradient(lambda query: apply(params, state, query)[0]), query) < 20e6


@pytest.mark.slow
def test_a_fused_op_and_its_backward_op():
    def both(query):
        result, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, query, query, is_causal=True)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return result, sums, *backward(query, query, query, query, result, sums, 0.0, True)

    query = torch.randn(1, 1, 4001, 8)
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(both), (query,)))
    assert temporaries(lambda query: apply(params, state, query), query.numpy()) < 20e6
    for actual, expected in zip(apply(params, state, query.numpy())[0], both(query), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)
