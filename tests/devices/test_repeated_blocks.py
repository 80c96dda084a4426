import jax
import jax.numpy as jnp
from jax import lax

from exjax.backends.gpu.attention import cudnn_attention
from exjax.lowering.calls import traced_once
from exjax_kernels.context import Context
from tests.devices.absent import with_cudnn


@with_cudnn()
def test_a_block_that_is_traced_once_gets_cudnn():
    def layer(x):
        return cudnn_attention(x, x, x, None, 0.25, False, Context("gpu", lax.Precision.HIGHEST), fills=False)

    def model(x):
        block = traced_once(layer, x)
        return block(block(x))

    traced = jax.jit(model).trace(jnp.zeros((2, 2, 8, 16), jnp.bfloat16))
    assert "fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()
