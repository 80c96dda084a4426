"""Sums of quantized tensors."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.dtypes import Scalar
from exjax_kernels.ops.quantized.affine import dequantize_per_tensor, quantize_per_tensor, quantized, settled
from exjax_kernels.registry import kernel


def _requantize(total: Array, dtype: Any, args: dict[str, Any]) -> Array:
    output = (args[f"out_{name}"] for name in ("scale", "zero_point", "quant_min", "quant_max"))
    return quantize_per_tensor(total, *output, dtype)  # type: ignore[call-arg]


def add(
    a: Array, a_scale: float, a_zero_point: int, b: Array, b_scale: float, b_zero_point: int, relu: bool, **args: Any
) -> Array:
    """Bytes go in and come out; between them, floats in registers are faster than fixed point, and exact."""
    terms = dequantize_per_tensor(a, a_scale, a_zero_point), dequantize_per_tensor(b, b_scale, b_zero_point)
    total = jnp.add(*map(settled, terms))
    return _requantize(jnp.maximum(total, 0) if relu else total, a.dtype, args)


kernel(*quantized("add"))(partial(add, relu=False))
kernel(*quantized("add_relu"))(partial(add, relu=True))


@kernel(*quantized("add.scalar"))
def add_scalar(qa: Array, a_scale: float, a_zero_point: int, b: Scalar, out_dtype: Any, **args: Any) -> Array:
    return _requantize(settled(dequantize_per_tensor(qa, a_scale, a_zero_point)) + np.float32(b), out_dtype, args)
