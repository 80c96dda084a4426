"""Products of vectors, matrices and tensors, other than the plain matrix product."""

import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import (
    HALVES,
    Scalar,
    cast,
    compute_type,
    index_dtype,
    is_inexact,
    promote,
    result_type,
    widen,
)
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import map_in_blocks
from exjax_kernels.xla.linalg import matmul
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.matmul import add_scaled

Axes = tuple[int, ...]
# The rank and the dims with which PyTorch decomposes `bilinear`.
_BILINEAR = 4, (1, 3), (0,), (1, 2), (2, 3)


def contract(equation: str, *operands: Array, ctx: Context, rounded: bool = False) -> Array:
    """An einsum that is left in the type in which it accumulates. With `rounded`, the caller will round it at once."""
    dtype = result_type(*operands)
    operands = tuple(cast(operand, dtype) for operand in operands)
    if dtype not in HALVES:
        return jnp.einsum(equation, *operands, precision=ctx.precision, preferred_element_type=compute_type(dtype))

    def multiply(a: Array, b: Array, dimension_numbers: lax.DotDimensionNumbers, *_: Any, **__: Any) -> Array:
        """An operand that was summed or multiplied before is rounded in between, as in PyTorch."""
        return matmul.dot(cast(a, dtype), cast(b, dtype), dimension_numbers, ctx, dtype if rounded else None)

    return jnp.einsum(equation, *operands, preferred_element_type=compute_type(dtype), _dot_general=multiply)


@kernel("aten.einsum.default")
def einsum(equation: str, tensors: Sequence[Array], ctx: Context, path: Axes | None = None) -> Array:
    """`path` only suggests an order of contraction, and JAX finds its own."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if arrow and "..." in inputs and "..." not in output:  # PyTorch sums over an ellipsis that the output lacks
        result = contract(f"{inputs}->...{output}", *tensors, ctx=ctx)
        result = result.sum(range(result.ndim - len(output)), dtype=result.dtype)
    else:
        result = contract(inputs + arrow + output, *tensors, ctx=ctx, rounded=True)
    return cast(result, result_type(*tensors))


@kernel("aten.tensordot.default")
def tensordot(self: Array, other: Array, dims_self: Axes, dims_other: Axes, ctx: Context) -> Array:
    left, right = list(string.ascii_lowercase[: self.ndim]), list(string.ascii_uppercase[: other.ndim])
    for mine, theirs in zip(dims_self, dims_other):
        right[theirs] = left[mine]
    output = [label for label in left + right if (label in left) != (label in right)]
    return einsum("{},{}->{}".format(*map("".join, (left, right, output))), [self, other], ctx)


@kernel("aten.inner.default")
def inner(self: Array, other: Array, ctx: Context) -> Array:
    if self.ndim == 0 or other.ndim == 0:
        return jnp.multiply(*promote(self, other))
    return tensordot(self, other, (-1,), (-1,), ctx)


@kernel("aten.dot.default")
def dot(self: Array, tensor: Array, ctx: Context) -> Array:
    return einsum("i,i", [self, tensor], ctx)


@kernel("aten.vdot.default")
def vdot(self: Array, other: Array, ctx: Context) -> Array:
    return dot(self.conj(), other, ctx)


@kernel("aten.linalg_vecdot.default")
def vecdot(x: Array, y: Array, dim: int, ctx: Context) -> Array:
    if x.ndim == y.ndim == 1:
        return vdot(x, y, ctx)
    return cast(widen(x.conj() * y).sum(dim), x.dtype)


@kernel("aten.mv.default")
def mv(self: Array, vec: Array, ctx: Context) -> Array:
    return einsum("ij,j", [self, vec], ctx)


@kernel("aten.outer.default", "aten.ger.default")
def outer(self: Array, vec2: Array) -> Array:
    self, vec2 = promote(self, vec2)
    return cast(jnp.outer(widen(self), widen(vec2)), self.dtype)  # its gradients are sums


@kernel("aten.kron.default")
def kron(self: Array, other: Array) -> Array:
    dtype = result_type(self[None], other[None])  # both get the same rank first
    return cast(jnp.kron(*(cast(x, jnp.uint8 if dtype.kind == "b" else dtype) for x in (self, other))), dtype)


@kernel("aten.addmv.default")
def addmv(self: Array, mat: Array, vec: Array, beta: Scalar, alpha: Scalar, ctx: Context) -> Array:
    return cast(add_scaled(product(jnp.matmul, mat, vec, ctx, scale=alpha), self, beta), vec.dtype)


@kernel("aten.addr.default")
def addr(self: Array, vec1: Array, vec2: Array, beta: Scalar, alpha: Scalar) -> Array:
    dtype = result_type(self, vec1, vec2)
    return add_scaled(outer(cast(alpha, dtype) * cast(vec1, dtype), vec2), self, beta)


@kernel("aten.baddbmm.default", "aten.baddbmm.dtype")
def baddbmm(
    self: Array,
    batch1: Array,
    batch2: Array,
    beta: Scalar,
    alpha: Scalar,
    ctx: Context,
    out_dtype: jnp.dtype | None = None,
) -> Array:
    total = product(jnp.matmul, batch1, batch2, ctx, scale=alpha)
    return cast(add_scaled(total, self, beta), batch1.dtype if out_dtype is None else out_dtype)


@kernel("aten.addbmm.default")
def addbmm(self: Array, batch1: Array, batch2: Array, beta: Scalar, alpha: Scalar, ctx: Context) -> Array:
    total = product(partial(jnp.einsum, "bij,bjk->ik"), batch1, batch2, ctx, scale=alpha)
    return cast(add_scaled(total, self, beta), batch1.dtype)


@kernel("aten.bilinear.default")
def bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None, ctx: Context) -> Array:
    def feature(matrix: Array) -> Array:
        return einsum("...j,...j->...", [einsum("...i,ij->...j", [input1, matrix], ctx), input2], ctx)

    output = jnp.moveaxis(map_in_blocks(feature, weight, input2.size), 0, -1)
    return output if bias is None else cast(widen(output) + widen(bias), output.dtype)


@kernel("aten._trilinear.default")
def trilinear(
    i1: Array,
    i2: Array,
    i3: Array,
    expand1: Axes,
    expand2: Axes,
    expand3: Axes,
    sumdim: Axes,
    unroll_dim: int,
    ctx: Context,
) -> Array:
    rank = i1.ndim + len(expand1)
    if (rank, expand1, expand2, expand3, sumdim) == _BILINEAR:
        return bilinear(i1, i3, i2, None, ctx)

    def labels(without: Axes) -> str:
        return "".join(string.ascii_letters[axis] for axis in range(rank) if {axis, axis - rank}.isdisjoint(without))

    return einsum(f"{labels(expand1)},{labels(expand2)},{labels(expand3)}->{labels(sumdim)}", [i1, i2, i3], ctx)


@kernel("aten.linalg_multi_dot.default")
def multi_dot(tensors: Sequence[Array], ctx: Context) -> Array:
    return jnp.linalg.multi_dot(
        tensors, precision=lax.Precision.DEFAULT if tensors[0].dtype in HALVES else ctx.precision
    )


@kernel("aten.chain_matmul.default")
def chain_matmul(matrices: Sequence[Array], ctx: Context) -> Array:
    return multi_dot(matrices, ctx) if len(matrices) > 1 else matrices[0]


@kernel("aten.linalg_cross.default", "aten.cross.default")
def cross(self: Array, other: Array, dim: int | None) -> Array:
    return jnp.cross(self, other, axis=self.shape.index(3) if dim is None else dim)


@kernel("aten.trace.default")
def trace(self: Array) -> Array:
    dtype = self.dtype if is_inexact(self.dtype) else index_dtype()
    return cast(jnp.diagonal(self).sum(dtype=compute_type(dtype)), dtype)


@kernel("aten.linalg_vander.default")
def linalg_vander(x: Array, N: int | None) -> Array:
    x = x if is_inexact(x.dtype) else cast(x, index_dtype())
    x = jnp.atleast_1d(x)
    columns = jnp.arange(x.shape[-1] if N is None else N)
    return jnp.cumprod(jnp.where(columns == 0, 1, x[..., None]), axis=-1)


@kernel("aten.vander.default")
def vander(x: Array, N: int | None, increasing: bool) -> Array:
    return linalg_vander(x, N)[:, :: 1 if increasing else -1]
