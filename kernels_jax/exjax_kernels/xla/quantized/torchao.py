"""torchao's affine ops, which have a scale and a zero point for each block of a tensor."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, is_inexact, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.matmul import linear
from exjax_kernels.xla.quantized.affine import in_blocks, saturate, times, to_steps
from exjax_kernels.xla.quantized.parameters import extremes, over


def _bounds(dtype: Any, quant_min: Any, quant_max: Any) -> tuple[Any, Any]:
    info: Any = jnp.finfo(dtype) if is_inexact(dtype) else jnp.iinfo(dtype)
    return int(info.min) if quant_min is None else quant_min, int(info.max) if quant_max is None else quant_max


@kernel("torchao.quantize_affine.default")
def quantize_affine(
    input: Array,
    block_size: Sequence[int],
    scale: Array,
    zero_point: Array | None,
    output_dtype: Any,
    quant_min: Any,
    quant_max: Any,
) -> Array:
    steps = to_steps(*in_blocks(input, block_size, scale, zero_point))
    return saturate(steps, *_bounds(output_dtype, quant_min, quant_max), output_dtype).reshape(input.shape)


@kernel("torchao.dequantize_affine.default")
def dequantize_affine(
    input: Array, block_size: Sequence[int], scale: Array, zero_point: Array | None, output_dtype: Any, **_: Any
) -> Array:
    blocks, scale, zero_point = in_blocks(cast(input, output_dtype), block_size, scale, zero_point)
    steps = blocks if zero_point is None else blocks - cast(zero_point, output_dtype)
    return cast(times(steps, scale), output_dtype).reshape(input.shape)


@kernel("torchao.choose_qparams_affine.default")
def choose_qparams_affine(
    input: Array,
    mapping_type: str,
    block_size: Sequence[int],
    target_dtype: Any,
    quant_min: Any,
    quant_max: Any,
    eps: float | None,
    scale_dtype: Any,
    zero_point_dtype: Any,
    keepdim: bool,
) -> tuple[Array, Array]:
    quant_min, quant_max = _bounds(target_dtype, quant_min, quant_max)
    low, high = extremes(in_blocks(input, block_size)[0], range(1, 2 * input.ndim, 2))
    if mapping_type == "ASYMMETRIC":
        scale = over(high - low, float(quant_max - quant_min))
    elif mapping_type == "SYMMETRIC":
        scale = over(jnp.maximum(-low, high), (quant_max - quant_min) / 2)
    elif mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
        below, above = over(low, float(quant_min)), over(high, float(quant_max))
        scale = jnp.where(below > above, below, above)
    else:
        raise UnsupportedError(f"the mapping type {mapping_type!r} is not known")
    scale = jnp.maximum(scale, cast(float(jnp.finfo(input.dtype).tiny) if eps is None else eps, scale.dtype))
    if mapping_type == "ASYMMETRIC":
        zero_point = jnp.clip(quant_min - jnp.round(over(low, scale)), quant_min, quant_max)
        zero_point_dtype = zero_point_dtype or np.int32
    else:
        zero_point = jnp.full_like(scale, int((quant_max + quant_min + 1) / 2))
    # An axis that is one whole block is dropped.
    whole = [axis for axis, block in enumerate(block_size) if block != 1 and block == input.shape[axis]]
    results = cast(scale, scale_dtype or input.dtype), cast(zero_point, zero_point_dtype or input.dtype)
    return results if keepdim else (results[0].squeeze(whole), results[1].squeeze(whole))


def _with_scales(x: Array, scale: Array) -> list[Any]:
    """A float8 tensor's blocks are told by the shape of its scales."""
    counts = (1,) * x.ndim if scale.size == 1 else scale.shape
    return in_blocks(cast(x, np.float32), [size // count for size, count in zip(x.shape, counts)], scale)


@kernel("torchao.quantize_affine_float8_non_decomposed.default")
def quantize_float8(tensor: Array, scale: Array, float8_dtype: Any) -> Array:
    (blocks, scale), highest = _with_scales(tensor, scale), float(jnp.finfo(float8_dtype).max)
    return cast(jnp.clip(over(blocks, scale), -highest, highest), jnp.dtype(float8_dtype)).reshape(tensor.shape)


@kernel("torchao.dequantize_affine_float8_non_decomposed.default")
def dequantize_float8(tensor: Array, scale: Array, output_dtype: Any) -> Array:
    blocks, scale = _with_scales(tensor, scale)
    return cast(blocks * scale, output_dtype).reshape(tensor.shape)


@kernel("torchao.choose_scale_float8.default")
def choose_scale_float8(
    tensor: Array,
    block_size: Sequence[int],
    float8_dtype: Any,
    scale_dtype: Any,
    hp_value_lb: float | None,
    hp_value_ub: float | None,
) -> Array:
    largest = jnp.clip(
        jnp.abs(in_blocks(tensor, block_size)[0]).max(tuple(range(1, 2 * tensor.ndim, 2))), hp_value_lb, hp_value_ub
    )
    scale = over(largest, float(jnp.finfo(float8_dtype).max))
    if scale_dtype != np.float32:  # a power of two
        scale = jnp.where(scale == 0, 0, jnp.ldexp(jnp.ones_like(scale), cast(jnp.round(jnp.log2(scale)), np.int32)))
    return cast(scale, np.float32)


@kernel("aten._weight_int8pack_mm.default")
def weight_int8pack_mm(self: Array, mat2: Array, scales: Array, ctx: Context) -> Array:
    return cast(linear(widen(self), cast(mat2, np.float32), None, ctx) * widen(scales), self.dtype)
