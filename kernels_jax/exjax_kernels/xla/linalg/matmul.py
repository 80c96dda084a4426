"""Matrix products and linear layers."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import FLOATS, Scalar, cast, widen
from exjax_kernels.registry import kernel, keys
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.pointwise.arithmetic import times

# An input of any usual rank, and a matrix that is held transposed. A linear layer's bias is last, and `addmm`'s first.
_TRANSPOSED = [[tuple(range(rank)), (1, 0)] for rank in range(1, 6)]
_K_BY_N = [[*orders, *bias] for orders in _TRANSPOSED for bias in ([], [(0,)])]
_TRANSPOSED_AFTER_BIAS = [[tuple(range(rank)), (0, 1), (1, 0)] for rank in range(3)]
# XLA adds the products of one row and a matrix one by one, so a longer row is multiplied in pieces.
_LONG_ROW, _PIECE = 2**15, 2**10
_GPUS = "gpu", "cuda", "rocm"  # an export names the vendor


def dot(a: Array, b: Array, dimension_numbers: lax.DotDimensionNumbers, ctx: Context, dtype: Any = None) -> Array:
    """`lax.dot_general`, not yet rounded to a half type unless `dtype` says so. Half operands stay half backward."""
    return product(partial(lax.dot_general, dimension_numbers=dimension_numbers), a, b, ctx, dtype)


def accumulate(a: Array, b: Array, ctx: Context, dtype: Any = None) -> Array:
    """`a @ b`, as `dot` computes it."""
    if b.ndim == 2 and a.ndim > 1 and _is_one_row(a):
        return _rows_times(a, b, 0, ctx, dtype)
    return product(jnp.matmul, a, b, ctx, dtype)


def _is_one_row(a: Array) -> bool:
    return all(isinstance(size, int) and size == 1 for size in a.shape[:-1])


def _rows_times(a: Array, b: Array, contracted: int, ctx: Context, dtype: Any) -> Array:
    if ctx.platform == "cpu" and _is_one_row(a):
        is_long = contracted == 0 and isinstance(a.shape[-1], int) and a.shape[-1] > _LONG_ROW
        # A CPU has only full precision, but asking for it makes JAX 0.12 run this four times slower, in a plain loop.
        ctx = replace(ctx, precision=lax.Precision.DEFAULT)
        total = _in_pieces(a.ravel(), b, ctx) if is_long else dot(b, a.ravel(), (((contracted,), (0,)), ((), ())), ctx)
        total = (total if dtype is None else cast(total, dtype))[None]
    else:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        total = dot(rows, b, (((1,), (contracted,)), ((), ())), ctx, dtype)
    return total.reshape((*a.shape[:-1], *total.shape[1:]))


def _in_pieces(row: Array, b: Array, ctx: Context) -> Array:
    whole = len(row) - len(row) % _PIECE
    pieces = row[:whole].reshape(-1, _PIECE), b[:whole].reshape(whole // _PIECE, _PIECE, *b.shape[1:])
    return dot(*pieces, (((1,), (1,)), ((0,), (0,))), ctx).sum(0) + product(jnp.matmul, row[whole:], b[whole:], ctx)


@kernel("aten.matmul.default", "aten.linalg_matmul.default")
def matmul(self: Array, other: Array, ctx: Context) -> Array:
    return accumulate(self, other, ctx, self.dtype)


@kernel("aten.mm.default", "aten.bmm.default", "aten.mm.dtype", "aten.bmm.dtype")
def mm(self: Array, mat2: Array, ctx: Context, out_dtype: jnp.dtype | None = None) -> Array:
    return accumulate(self, mat2, ctx, out_dtype or self.dtype)


@kernel("aten.addmm.default", "aten.addmm.dtype")
def addmm(
    self: Array,
    mat1: Array,
    mat2: Array,
    ctx: Context,
    beta: Scalar = 1,
    alpha: Scalar = 1,
    out_dtype: jnp.dtype | None = None,
) -> Array:
    if mat1.dtype == jnp.float16 and alpha != 1:  # only there does it matter where a gradient meets `alpha`
        total = product(jnp.matmul, mat1, mat2, ctx, scale=alpha)
    else:
        total = times(accumulate(mat1, mat2, ctx), alpha)
    return cast(add_scaled(total, self, beta), out_dtype or mat1.dtype)


def add_scaled(total: Array, self: Array, beta: Scalar) -> Array:
    """`total + beta * self`. With `beta` 0, `self` is not read, so its NaNs do not spread."""
    return total if beta == 0 else total + times(cast(self, total.dtype), beta)


@kernel("aten.linear.default")
def linear(input: Array, weight: Array, bias: Array | None, ctx: Context) -> Array:
    return _affine(input, weight, weight.ndim - 1, bias, ctx)


@kernel("aten.linear.default", keys=keys(FLOATS, *_K_BY_N), platforms=["cpu"])
def linear_k_by_n(input: Array, weight: Array, bias: Array | None, ctx: Context) -> Array:
    return _affine(input, weight, 0, bias, ctx)


# For one row and a K × N matrix, XLA may write all the terms to a GPU's memory, and then add them. N × K avoids that.
@kernel("aten.matmul.default", keys=keys(FLOATS, *_TRANSPOSED), platforms=_GPUS)
def matmul_n_by_k(self: Array, other: Array, ctx: Context) -> Array:
    return linear(self, other, None, ctx)


@kernel("aten.mm.default", keys=keys(FLOATS, [(0, 1), (1, 0)]), platforms=_GPUS)
def mm_n_by_k(self: Array, mat2: Array, ctx: Context) -> Array:
    return linear(self, mat2, None, ctx)


@kernel("aten.addmm.default", keys=keys(FLOATS, *_TRANSPOSED_AFTER_BIAS), platforms=_GPUS)
def addmm_n_by_k(self: Array, mat1: Array, mat2: Array, ctx: Context, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    total = product(partial(lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ()))), mat1, mat2, ctx, scale=alpha)
    return cast(add_scaled(total, self, beta), mat1.dtype)


def _affine(input: Array, weight: Array, contracted: int, bias: Array | None, ctx: Context) -> Array:
    if bias is None:
        return _rows_times(input, weight, contracted, ctx, input.dtype)
    return cast(_rows_times(input, weight, contracted, ctx, None) + widen(bias), input.dtype)
