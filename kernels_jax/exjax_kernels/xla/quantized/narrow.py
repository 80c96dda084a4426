"""A linear layer on floats whose weight is narrower, and the rounding of its input."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.quantization import Quantization
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.matmul import linear
from exjax_kernels.xla.quantized.affine import dequantize
from exjax_kernels.xla.tables import only_tangent

LINEAR, ROUND = "exjax.narrow_linear", "exjax.round_groups"
# By bits. Sixteen stop where they are still two signed bytes.
MOST_STEPS = {8: 127, 16: 127 * 256}
LEAST_RANGE = 1e-30
# The arguments that make up a narrow matrix. Each has a row for each output channel.
ARRAYS = "weight", "scales", "zero_points", "offsets", "super_scales", "super_offsets"


@kernel(ROUND)
def round_groups(self: Array, bits: int, group_size: int, dim: int = -1) -> Array:
    """Each group along `dim`, to whole steps of its own. The last may be short. Gradients pass straight through."""
    rows = jnp.moveaxis(lax.stop_gradient(widen(self)), dim, -1)
    *batch, depth = rows.shape
    padded = jnp.pad(rows, [*[(0, 0)] * len(batch), (0, -depth % group_size)])
    groups = padded.reshape(*batch, padded.shape[-1] // group_size, group_size)
    largest = jnp.where(jnp.isnan(groups), np.inf, jnp.abs(groups)).max(-1, keepdims=True)
    most = MOST_STEPS[bits]
    rounded = jnp.round(groups * (most / jnp.maximum(largest, LEAST_RANGE))) * (largest * (1 / most))
    return cast(jnp.moveaxis(rounded.reshape(padded.shape)[..., :depth], -1, dim), self.dtype) + only_tangent(self)


@kernel(LINEAR)
def narrow_linear(
    input: Array,
    bias: Array | None,
    input_bits: int | None,
    input_group: int,
    steps: Array | None,
    ctx: Context,
    **matrix: Any,
) -> Array:
    """The input is float32 or a half type, and the result has its type."""
    floats = cast(narrow_floats(**matrix), input.dtype)
    return linear(rounded_input(input, input_bits, input_group, steps), floats, bias, ctx)


def rounded_input(input: Array, input_bits: int | None, input_group: int, steps: Array | None) -> Array:
    """An input that comes with its rows' `steps` is whole multiples of them, and needs no rounding.

    With bfloat16 weights there are no groups, and `input_bits` only allows a kernel to round the input to that type.
    """
    return round_groups(input, input_bits, input_group) if input_bits and input_group and steps is None else input


def narrow_floats(
    weight: Array,
    quantization: Quantization,
    scales: Array | None = None,
    zero_points: Array | None = None,
    offsets: Array | None = None,
    table_quantization: Quantization | None = None,
    super_scales: Array | None = None,
    super_offsets: Array | None = None,
) -> Array:
    """Of a matrix, or of a stack of them."""
    scales, offsets = float_tables(scales, offsets, table_quantization, super_scales, super_offsets)
    return _dequantize_rows(weight, quantization, scales, zero_points, offsets)


def float_tables(
    scales: Array | None,
    offsets: Array | None,
    table_quantization: Quantization | None,
    super_scales: Array | None,
    super_offsets: Array | None,
) -> tuple[Array | None, Array | None]:
    """With `table_quantization`, the scales and the offsets are integers, which have scales of their own."""
    if table_quantization and scales is not None:
        scales = _dequantize_rows(scales, table_quantization, super_scales)
    if table_quantization and offsets is not None:
        offsets = _dequantize_rows(offsets, table_quantization, super_offsets)
    return scales, offsets


def _dequantize_rows(integers: Array, quantization: Quantization, *tables: Array | None) -> Array:
    block = quantization.block and (1,) * (integers.ndim - 2) + quantization.block
    return dequantize(integers, replace(quantization, block=block), np.float32, *tables)
