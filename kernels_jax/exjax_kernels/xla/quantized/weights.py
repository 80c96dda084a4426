"""Ops on floats whose weights are integers, perhaps several to a byte: embeddings and products."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from exjax_ir.quantization import UNPACK, unpack
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import checked, take_rows
from exjax_kernels.xla.linalg.matmul import linear, matmul
from exjax_kernels.xla.quantized.affine import dequantize_per_group, quantized

EMBEDDING_BITS = {
    op: bits
    for name, bits in {"byte": 8, "4bit": 4, "2bit": 2}.items()
    for op in quantized(f"embedding_{name}.default,dtype")
}


@kernel(UNPACK)
def unpack_int4(packed: Array) -> Array:
    return unpack(packed, 4)


def dequantize_rows(rows: Array, scales: Array, zero_points: Array | None, groups: int, dtype: Any) -> Array:
    return dequantize_per_group(rows, scales, zero_points, rows.shape[-1] // groups, dtype)


def embedding(
    bits: int,
    weight: Array,
    weight_scales: Array,
    weight_zero_points: Array | None,
    indices: Array,
    ctx: Context,
    dtype: Any = None,
    **_: Any,
) -> Array:
    """Only the rows that are asked for are dequantized."""
    rows = checked(indices, weight.shape[0], ctx, what="an embedding table of size")
    zero_points = None if weight_zero_points is None else take_rows(weight_zero_points, rows)
    groups = weight_scales.shape[1] if weight_scales.ndim == 2 else 1
    stored, scales = take_rows(weight, rows), take_rows(weight_scales, rows)
    return dequantize_rows(
        stored if bits == 8 else unpack(stored, bits), scales, zero_points, groups, dtype or scales.dtype
    )


for _op, _bits in EMBEDDING_BITS.items():
    kernel(_op)(partial(embedding, _bits))


@kernel(*quantized("mixed_mm"))
def mixed_mm(
    input: Array, weight: Array, weight_scales: Array, weight_zero_points: Array | None, ctx: Context
) -> Array:
    return matmul(input, dequantize_rows(weight, weight_scales, weight_zero_points, 1, input.dtype), ctx)


@kernel(*quantized("mixed_linear"))
def mixed_linear(
    input: Array, weight: Array, weight_scales: Array, weight_zero_points: Array | None, dtype: Any, ctx: Context
) -> Array:
    """The last group of a row may be shorter than the others."""
    groups, width = weight_scales.size // weight.shape[0], weight.shape[1]
    padded = jnp.pad(weight, [(0, 0), (0, -width % groups)])
    floats = dequantize_rows(padded, weight_scales, weight_zero_points, groups, input.dtype)[:, :width]
    return cast(linear(input, floats, None, ctx), dtype or input.dtype)
