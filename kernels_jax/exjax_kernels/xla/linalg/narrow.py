"""Matrix products of bytes: int8, and float8 with its scales."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.matmul import accumulate
from exjax_kernels.xla.pointwise.casts import to
from exjax_kernels.xla.quantized.product import widened_product

_BLOCK = 128


@kernel("aten._int_mm.default")
def int_mm(self: Array, mat2: Array) -> Array:
    return widened_product(self, mat2, 0)


def _spread(scale: Array, shape: tuple[int, ...]) -> Array:
    """A scale for the whole matrix, for each row or column, or for each block, as one that broadcasts."""
    if scale.dtype != np.float32:
        raise UnsupportedError(
            f"scales of {scale.dtype.name} are in a GPU's own order; only float32 ones are supported"
        )
    if scale.size == 1:
        return scale.reshape(1, 1)
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count not in (1, size):
            if count != -(-size // _BLOCK):
                raise UnsupportedError(f"scales of the shape {scale.shape} do not fit a matrix of the shape {shape}")
            scale = lax.slice_in_dim(jnp.repeat(scale, _BLOCK, axis), 0, size, axis=axis)
    return scale


@kernel("aten._scaled_mm.default")
def scaled_mm(
    self: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    out_dtype: np.dtype | None,
    ctx: Context,
    scale_result: Array | None = None,
    use_fast_accum: bool = False,
) -> Array:
    """`scale_result` counts only for a float8 result."""
    left, right = _spread(scale_a, self.shape), _spread(scale_b, mat2.shape)
    if left.shape[1] == right.shape[0] == 1:  # bfloat16 holds every float8 exactly
        total = accumulate(cast(self, jnp.bfloat16), cast(mat2, jnp.bfloat16), ctx) * left * right
    else:
        total = accumulate(widen(self) * left, widen(mat2) * right, ctx)
    total, dtype = total if bias is None else total + widen(bias), np.dtype(out_dtype or self.dtype)
    if scale_result is not None and dtype.itemsize == 1:
        ctx.check(scale_result == 1, "PyTorch's devices apply scale_result differently; leave it out")
    return to(total, dtype)


@kernel("aten._scaled_mm_v2.default")
def scaled_mm_v2(
    self: Array,
    mat2: Array,
    scale_a: Sequence[Array],
    recipe_a: Sequence[int],
    scale_b: Sequence[Array],
    recipe_b: Sequence[int],
    bias: Array | None,
    out_dtype: np.dtype | None,
    contraction_dim: Sequence[int],
    ctx: Context,
    **_: Any,
) -> Array:
    """Its recipes for blocks have layouts of their own."""
    if contraction_dim or not {*recipe_a, *recipe_b} <= {0, 1}:
        raise UnsupportedError("only scales for a whole tensor, or for each row, are supported")
    return scaled_mm(self, mat2, scale_a[0], scale_b[0], bias, out_dtype, ctx)
