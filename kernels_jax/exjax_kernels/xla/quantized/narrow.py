"""Layers on floats whose weights are narrower, in the one form that the native kernels read.

A weight is bfloat16, int8, or uint8 with two int4 in each. Scales and zero points are (rows, groups).
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import take_rows
from exjax_kernels.xla.linalg.matmul import linear
from exjax_kernels.xla.nn.embedding import table_rows
from exjax_kernels.xla.quantized.weights import dequantize_rows, unpack
from exjax_kernels.xla.tables import only_tangent

LINEAR, EMBEDDING, FILTER = "exjax.narrow_linear", "exjax.narrow_embedding", "exjax.narrow_filter"
ROUND = "exjax.round_groups"
# By bits. Sixteen stop where they are still two signed bytes.
MOST_STEPS = {8: 127, 16: 127 * 256}
LEAST_RANGE = 1e-30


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


def dequantized(weight: Array, scales: Array | None, zero_points: Array | None) -> Array:
    floats = cast(unpack(weight, 4) if weight.dtype == np.uint8 else weight, np.float32)
    if scales is None or not floats.size:
        return floats
    zeros = None if zero_points is None else cast(zero_points, np.float32)
    return dequantize_rows(floats, cast(scales, np.float32), zeros, scales.shape[-1], np.float32)


@kernel(LINEAR)
def narrow_linear(
    input: Array,
    weight: Array,
    scales: Array | None,
    zero_points: Array | None,
    bias: Array | None,
    input_bits: int | None,
    input_group: int,
    steps: Array | None,
    ctx: Context,
) -> Array:
    """An input that comes with its rows' `steps` is whole multiples of them, and needs no rounding.

    With bfloat16 weights, a kernel may round the input likewise.
    """
    rounded = round_groups(input, input_bits, input_group) if input_bits and steps is None else input
    return linear(rounded, dequantized(weight, scales, zero_points), bias, ctx)


@kernel(EMBEDDING)
def narrow_embedding(weight: Array, scales: Array, zero_points: Array | None, indices: Array, ctx: Context) -> Array:
    rows = table_rows(indices, len(weight), ctx)
    parts: list[Any] = [None if table is None else take_rows(table, rows) for table in (weight, scales, zero_points)]
    return dequantized(*parts)


@kernel(FILTER)
def narrow_filter(weight: Array, scales: Array, zero_points: Array | None, shape: tuple[int, ...], **_: Any) -> Array:
    """With an `input_group`, its convolution may round so many channels of a pixel at a time to 16 bits."""
    return dequantized(weight, scales, zero_points).reshape(shape)
