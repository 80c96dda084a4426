"""What the fused linear layers and convolutions share: the terms for each output channel, and the last steps."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.quantization import Quantization
from exjax_kernels.dtypes import Operand, cast
from exjax_kernels.registry import KernelKey, TensorMeta, kernel
from exjax_kernels.xla.quantized.affine import quantize

BYTES = (np.int8, np.uint8)


@kernel("exjax.channel_terms")
def channel_terms(weight: Array, scale: Array | float, bias: Array | None) -> tuple[Array, Array, Array]:
    """The scale, the sum of the weights and the bias of each output channel. They fold into constants."""
    scales, bias = (
        jnp.broadcast_to(cast(x, np.float32), weight.shape[:1]) for x in (scale, 0 if bias is None else bias)
    )
    return scales, weight.sum(range(1, weight.ndim), np.int32), bias


def layer_key(dtype: Any, input: tuple[int, ...], weight: tuple[int, ...], *more: TensorMeta) -> KernelKey:
    """For an input, an int8 weight and the three `channel_terms`."""
    terms = (TensorMeta(np.dtype(term), (0,)) for term in (np.float32, np.int32, np.float32))
    return KernelKey([TensorMeta(dtype, input), TensorMeta(np.dtype(np.int8), weight), *terms, *more])


def finish(total: Array, scales: Array, bias: Array, output: Quantization | None, scale: Operand = 1.0) -> Array:
    """From sums of products, with the channels last, to the layer's result: bytes, or with no `output` float32.

    `scales` are the weight's, and `scale` is the input's. A layer's kernel passes these arguments on as its `scaling`.
    """
    result = cast(total, np.float32) * (scales * scale) + bias
    return quantize(result, output) if output else result
