"""Sums of quantized tensors."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.registry import FALLBACK, kernel, keys
from exjax_kernels.xla.channels_last import NHWC
from exjax_kernels.xla.quantized.affine import dequantize_per_tensor, quantize_per_tensor, quantized, settled
from exjax_kernels.xla.quantized.layers import BYTES


def _requantize(total: Array, dtype: Any, args: dict[str, Any]) -> Array:
    output = (args[f"out_{name}"] for name in ("scale", "zero_point", "quant_min", "quant_max"))
    return quantize_per_tensor(total, *output, dtype)  # type: ignore[call-arg]


def add(
    a: Array, a_scale: float, a_zero_point: int, b: Array, b_scale: float, b_zero_point: int, relu: bool, **args: Any
) -> Array:
    """Bytes go in and come out; between them, floats in registers are faster than fixed point, and exact."""
    terms = dequantize_per_tensor(a, a_scale, a_zero_point), dequantize_per_tensor(b, b_scale, b_zero_point)
    total = jnp.add(*map(settled, terms))
    # Without the barrier, XLA computes a chain of residual sums again for each of their readers.
    return lax.optimization_barrier(_requantize(jnp.maximum(total, 0) if relu else total, a.dtype, args))


_SAME_ORDER = [[order, order] for order in (NHWC, *(tuple(range(rank)) for rank in range(1, 6)))]
kernel(*quantized("add"), keys=[FALLBACK, *keys(BYTES, *_SAME_ORDER)])(partial(add, relu=False))
kernel(*quantized("add_relu"))(partial(add, relu=True))


@kernel(*quantized("add.scalar"))
def add_scalar(qa: Array, a_scale: float, a_zero_point: int, b: float, out_dtype: Any, **args: Any) -> Array:
    return _requantize(settled(dequantize_per_tensor(qa, a_scale, a_zero_point)) + np.float32(b), out_dtype, args)
