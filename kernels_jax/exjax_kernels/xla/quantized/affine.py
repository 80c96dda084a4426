"""Quantize and dequantize: our two ops, and then PyTorch's. Each rounds where PyTorch's reference does."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization
from exjax_kernels.dtypes import Operand, cast, promote, promoting, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.channels_last import along
from exjax_kernels.xla.tables import only_tangent


def quantized(names: str) -> list[str]:
    """Full names: "add add.default,scalar" is read as by `tables.aten`."""
    stems = (name.partition(".") for name in names.split())
    return [
        f"quantized_decomposed.{stem}.{o or 'default'}" for stem, _, overloads in stems for o in overloads.split(",")
    ]


def settled(x: Array) -> Array:
    """`x`, rounded here: XLA would merge a product with the next product or sum, and move a tie."""
    return jnp.where(jnp.isnan(x), math.nan, x)


@promoting("a", "b")
def times(a: Array, b: Array) -> Array:
    return settled(settled(a) * b)


def saturate(steps: Array, quant_min: Operand, quant_max: Operand, dtype: Any) -> Array:
    clamped = jnp.clip(steps, cast(quant_min, steps.dtype), cast(quant_max, steps.dtype))
    return lax.convert_element_type(clamped, dtype)


def to_steps(x: Array, scales: Array, zero_points: Array | None, rounds_last: bool = False) -> Array:
    """With `rounds_last`, the zero points are added before the rounding, which moves some ties."""
    steps = times(x, 1.0 / scales)
    if zero_points is None:
        return jnp.round(steps)
    if rounds_last:
        return jnp.round(jnp.add(*promote(steps, zero_points)))
    return jnp.add(*promote(jnp.round(steps), zero_points))


def item(value: Operand) -> Operand:
    return value.reshape(()) if isinstance(value, Array) else value


def in_blocks(x: Array, block: Sequence[int | None], *tables: Array | None) -> list[Any]:
    """`x` with each axis split into (block, place in it), and the tables shaped to match. An empty table is none."""
    pairs = [(1, size) if step is None else (size // step, step) for size, step in zip(x.shape, block, strict=True)]
    shape = [size for count, _ in pairs for size in (count, 1)]
    shaped = (None if table is None or (x.size != 0 and table.size == 0) else table.reshape(shape) for table in tables)
    return [x.reshape([size for pair in pairs for size in pair]), *shaped]


def _for_all(quantization: Quantization, scales: Array | None, zero_points: Array | None) -> tuple[Operand, Operand]:
    """The scale and the zero point of a whole tensor."""
    scale = quantization.scale if scales is None else scales
    return scale, quantization.zero_point if zero_points is None else zero_points


@kernel(QUANTIZE)
def quantize(
    input: Array,
    quantization: Quantization,
    scales: Array | None = None,
    zero_points: Array | None = None,
    rounds_last: bool = False,
) -> Array:
    (low, high), dtype = quantization.limits, quantization.dtype
    if not quantization.block:
        return quantize_per_tensor(input, *_for_all(quantization, scales, zero_points), low, high, dtype)
    blocks, scale, zero_point = in_blocks(input, quantization.block, scales, zero_points)
    return saturate(to_steps(blocks, scale, zero_point, rounds_last), low, high, dtype).reshape(input.shape)


@kernel(DEQUANTIZE)
def dequantize(
    input: Array,
    quantization: Quantization,
    dtype: Any,
    scales: Array | None = None,
    zero_points: Array | None = None,
    offsets: Array | None = None,
) -> Array:
    """Blocks are computed in the wider of `dtype` and the scales' type."""
    integers = quantization.unpack(input)
    if not quantization.block:
        return dequantize_per_tensor(integers, *_for_all(quantization, scales, zero_points), dtype)
    blocks, scale, zero_point, offset = in_blocks(integers, quantization.block, scales, zero_points, offsets)
    wide = jnp.promote_types(scale.dtype, dtype)
    steps = cast(blocks, wide) if zero_point is None else cast(blocks, wide) - cast(zero_point, wide)
    scaled = steps * cast(scale, wide)
    return cast(scaled if offset is None else scaled + cast(offset, wide), dtype).reshape(integers.shape)


@kernel(*quantized("quantize_per_tensor.default,tensor,tensor2"))
def quantize_per_tensor(
    input: Array, scale: Operand, zero_point: Operand, quant_min: Operand, quant_max: Operand, dtype: Any
) -> Array:
    inverse = 1.0 / (cast(item(scale), np.float64) if isinstance(scale, Array) else scale)
    steps = jnp.round(settled(widen(input)) * cast(inverse, np.float32)) + cast(item(zero_point), np.float32)
    return saturate(steps, item(quant_min), item(quant_max), dtype)


@kernel(*quantized("dequantize_per_tensor.default,tensor,tensor2"))
def dequantize_per_tensor(input: Array, scale: Operand, zero_point: Operand, out_dtype: Any = None, **_: Any) -> Array:
    dtype = out_dtype or np.float32
    steps = widen(cast(input, dtype) - cast(item(zero_point), dtype))
    return cast(steps * cast(item(scale), steps.dtype), dtype)


@kernel(*quantized("quantize_per_channel"))
def quantize_per_channel(
    input: Array, scales: Array, zero_points: Array, axis: int, quant_min: int, quant_max: int, dtype: Any
) -> Array:
    steps = to_steps(widen(input), along(scales, axis, input.ndim), along(zero_points, axis, input.ndim))
    return saturate(steps, quant_min, quant_max, dtype)


@kernel(*quantized("dequantize_per_channel"))
def dequantize_per_channel(
    input: Array, scales: Array, zero_points: Array | None, axis: int, out_dtype: Any = None, **_: Any
) -> Array:
    offsets = None if zero_points is None else along(zero_points, axis, input.ndim)
    return dequantize_per_token(input, along(scales, axis, input.ndim), offsets, out_dtype)


@kernel(*quantized("quantize_per_token"))
def quantize_per_token(
    input: Array, scales: Array, zero_points: Array, quant_min: int, quant_max: int, dtype: Any
) -> Array:
    return saturate(to_steps(input, scales, zero_points, rounds_last=True), quant_min, quant_max, dtype)


@kernel(*quantized("dequantize_per_token"))
def dequantize_per_token(input: Array, scales: Array, zero_points: Array | None, output_dtype: Any, **_: Any) -> Array:
    steps = input if zero_points is None else jnp.subtract(*promote(input, zero_points))
    return cast(jnp.multiply(*promote(steps, scales)), output_dtype or np.float32)


def _grouped(input: Array, group_size: int, *parameters: Array | None) -> list[Any]:
    """The groups along the last axis, and their parameters shaped to match."""
    size = min(group_size, input.shape[-1])
    groups = input.reshape(*input.shape[:-1], input.shape[-1] // size, size)
    return [groups, *(p if p is None else p.reshape((*groups.shape[:-1], 1) if p.size > 1 else 1) for p in parameters)]


@kernel(*quantized("quantize_per_channel_group"))
def quantize_per_group(
    input: Array, scales: Array, zero_points: Array, quant_min: int, quant_max: int, dtype: Any, group_size: int
) -> Array:
    groups, scales, zero_points = _grouped(input, group_size, scales, zero_points)
    return quantize_per_token(groups, scales, zero_points, quant_min, quant_max, dtype).reshape(input.shape)


@kernel(*quantized("dequantize_per_channel_group"))
def dequantize_per_group(
    input: Array, scales: Array, zero_points: Array | None, group_size: int, output_dtype: Any, **_: Any
) -> Array:
    groups, scales, zero_points = _grouped(input, group_size, scales, zero_points)
    return dequantize_per_token(groups, scales, zero_points, output_dtype).reshape(input.shape)


@kernel("aten.fake_quantize_per_tensor_affine_cachemask.default")
def fake_quantize_with_mask(
    self: Array, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> tuple[Array, Array]:
    """The gradient passes straight through where the mask is true, which is where the value does not saturate."""
    x, scale, zero_point = widen(self), cast(scale, np.float32), cast(zero_point, np.float32)
    steps = jnp.round(times(x, 1.0 / scale)) + zero_point
    clamped = jnp.clip(steps, quant_min, quant_max)
    result = lax.stop_gradient((clamped - zero_point) * scale) + jnp.where(steps == clamped, only_tangent(x), 0)
    return cast(result, self.dtype).reshape(self.shape), (steps == clamped).reshape(self.shape)


@kernel("aten.fake_quantize_per_tensor_affine.default", "aten.fake_quantize_per_tensor_affine.tensor_qparams")
def fake_quantize(self: Array, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int) -> Array:
    return fake_quantize_with_mask(self, scale, zero_point, quant_min, quant_max)[0]


@kernel("aten.fake_quantize_per_channel_affine_cachemask.default")
def fake_quantize_per_channel_with_mask(
    self: Array, scale: Array, zero_point: Array, axis: int, quant_min: int, quant_max: int
) -> tuple[Array, Array]:
    scale, zero_point = along(scale, axis, self.ndim), along(zero_point, axis, self.ndim)
    return fake_quantize_with_mask(self, scale, zero_point, quant_min, quant_max)


@kernel("aten.fake_quantize_per_channel_affine.default")
def fake_quantize_per_channel(
    self: Array, scale: Array, zero_point: Array, axis: int, quant_min: int, quant_max: int
) -> Array:
    return fake_quantize_per_channel_with_mask(self, scale, zero_point, axis, quant_min, quant_max)[0]


@kernel(*quantized("fake_quant_per_channel"))
def fake_quant(input: Array, scales: Array, zero_points: Array, axis: int, quant_min: int, quant_max: int) -> Array:
    return fake_quantize_per_channel(input, scales, zero_points, axis, quant_min, quant_max)


@kernel(*quantized("convert_element_type.no_fuse"))
def convert_element_type(input: Array, dtype: Any) -> Array:
    return cast(input, dtype)
