"""Scales and zero points that are chosen from a tensor's own range, as a program runs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.errors import UnsupportedError
from exjax_kernels.dtypes import cast, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import true_divide
from exjax_kernels.xla.quantized.affine import quantized


@promoting("a", "b")
def over(a: Array, b: Any) -> Array:
    return true_divide(a, b)


def extremes(x: Array, axes: Any = None, keepdims: bool = False) -> tuple[Array, Array]:
    """The range of `x`, widened to hold zero."""
    return x.min(axes, keepdims=keepdims, initial=0), x.max(axes, keepdims=keepdims, initial=0)


def _at_least(scale: Array, eps: float) -> Array:
    return jnp.maximum(cast(scale, np.float32), np.float32(eps)).reshape(1)


@kernel(*quantized("choose_qparams.tensor"))
def choose_qparams(input: Array, quant_min: int, quant_max: int, eps: float, dtype: Any) -> tuple[Array, Array]:
    low, high = extremes(input)
    scale = _at_least(over(high - low, float(quant_max - quant_min)), eps)
    zero_point = jnp.clip(quant_min - jnp.round(over(low.reshape(1), scale)), quant_min, quant_max)
    return cast(scale, np.float64), cast(zero_point, np.int64)


@kernel(*quantized("choose_qparams_symmetric.tensor"))
def choose_symmetric(input: Array, quant_min: int, quant_max: int, eps: float, dtype: Any) -> tuple[Array, Array]:
    scale = _at_least(over(jnp.abs(input).max(initial=0), (quant_max - quant_min) / 2), eps)
    return cast(scale, np.float64), cast(128 if dtype == np.uint8 else 0, np.int64).reshape(1)


@kernel(*quantized("choose_qparams_per_token"))
def choose_per_token(input: Array, dtype: Any) -> tuple[Array, Array]:
    if dtype != np.int8:
        raise UnsupportedError(f"PyTorch defines it for int8 only, not {dtype}")
    largest = jnp.abs(input).max(-1, keepdims=True)
    scales = over(jnp.maximum(cast(largest, np.float32) if input.dtype == np.float16 else largest, 1e-5), 127)
    return scales, jnp.zeros_like(scales)


@kernel(*quantized("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl"))
def choose_per_token_asymmetric(input: Array, dtype: Any) -> tuple[Array, Array]:
    """PyTorch takes the range of int8, whatever the dtype."""
    low, high = extremes(input, -1, keepdims=True)
    scales = jnp.maximum(over(high - low, 255.0), float(np.finfo(np.float32).eps))
    low, high = over(low, scales), over(high, scales)
    # Its test adds two rounded sums, which XLA would otherwise regroup.
    from_low = (low - 128) > -(high + 127)
    zero_points = jnp.round(jnp.clip(jnp.where(from_low, -128 - low, 127 - high), -128, 127))
    return cast(scales, np.float64), cast(zero_points, np.int64)
