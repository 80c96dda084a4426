"""A linear layer with int8 weights, N × K. Its input is bytes with a scale and a zero point, or floats."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import FLOATS, HALVES, Operand, cast
from exjax_kernels.registry import TensorMeta, kernel
from exjax_kernels.xla.linalg.matmul import dot, linear
from exjax_kernels.xla.quantized.layers import BYTES, finish, layer_key
from exjax_kernels.xla.quantized.product import byte_kernel, byte_product, operand

LINEAR = "exjax.quantized_linear"
_ORDERS = [tuple(range(rank)) for rank in range(1, 6)]
# The input's scale and zero point are numbers, or tensors that have its rank, or one item.
_BYTE_KEYS = dict.fromkeys(
    layer_key(dtype, order, (0, 1), *[TensorMeta(np.dtype(np.float32), parameter)] * count)
    for dtype in BYTES
    for order in _ORDERS
    for parameter, count in [((), 0), ((0,), 2), (order, 2)]
)
# Up to this many rows, converting the weight to float takes longer than three integer products.
_FEW_ROWS = 32
_DIGITS = 3


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@kernel(LINEAR)
def in_float(input: Array, weight: Array, sums: Array, zero_point: Operand, ctx: Context, **scaling: Any) -> Array:
    is_centred = isinstance(zero_point, int | float) and zero_point == 0
    if input.dtype in HALVES and is_centred and ctx.platform != "cpu":  # either half type holds a byte exactly
        return finish(dot(input, cast(weight, input.dtype), (((input.ndim - 1,), (1,)), ((), ())), ctx), **scaling)
    total = linear(cast(input, np.float32) - zero_point, cast(weight, np.float32), None, ctx)
    return finish(total, **scaling)


@byte_kernel(LINEAR, keys=_BYTE_KEYS)
def in_integers(input: Array, weight: Array, sums: Array, zero_point: Operand, byte: Any, **scaling: Any) -> Array:
    rows, zero_point = operand(_rows(input), zero_point, byte)
    total = byte_product(rows, weight, 1).reshape(*input.shape[:-1], len(sums))
    return finish(total - cast(zero_point, np.int32) * sums, **scaling)


@byte_kernel(
    LINEAR,
    keys=[layer_key(dtype, order, (0, 1)) for dtype in FLOATS if dtype.itemsize <= 4 for order in _ORDERS],
    variant="digits",
    platforms=["cpu"],
)
def in_digits(
    input: Array, weight: Array, sums: Array, zero_point: Operand, ctx: Context, byte: Any, **scaling: Any
) -> Array:
    """Each float row as 24-bit fixed point, whose three bytes are rows of one integer product: float32's precision."""
    rows = _rows(cast(input, np.float32))
    if not isinstance(rows.shape[0], int) or len(rows) > _FEW_ROWS:
        return in_float(input, weight, sums, zero_point, ctx, **scaling)
    largest = jnp.where(jnp.isnan(rows), math.inf, jnp.abs(rows)).max(-1, keepdims=True, initial=1e-30)
    step = largest * np.float32(1 / 0x7F0000)
    # With 128 added at every place, each byte is a digit from -128 to 127 whose zero point is 128.
    fixed = lax.convert_element_type(jnp.round(rows / step), np.int32) + 0x808080
    shifts = 8 * np.arange(_DIGITS, dtype=np.int32)[:, None, None]
    digits, offset = operand(_rows(lax.convert_element_type(fixed >> shifts, np.uint8)), 128, byte)
    totals = byte_product(digits, weight, 1).reshape(_DIGITS, len(rows), len(sums)) - offset * sums
    total = sum(cast(totals[place], np.float32) * 256**place for place in range(_DIGITS))
    return finish(total * step, **scaling).reshape(*input.shape[:-1], len(sums))
