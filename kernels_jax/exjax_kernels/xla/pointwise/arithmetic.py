"""Sums, products, quotients and powers."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import (
    Operand,
    Scalar,
    cast,
    compute_type,
    float_type,
    is_inexact,
    promote,
    promoting,
    result_type,
    widen,
)
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import aten, register_binary


def times(x: Array, factor: Operand) -> Array:
    """`x * factor` in the dtype of `x`. The usual factor, 1, costs nothing."""
    return x if isinstance(factor, Scalar) and factor == 1 else x * cast(factor, x.dtype)


@kernel("aten.add.Tensor", "aten.add.Scalar")
@promoting("self", "other")
def add(self: Array, other: Array, alpha: Scalar = 1) -> Array:
    return self + times(other, alpha)


@kernel("aten.sub.Tensor", "aten.sub.Scalar", "aten.subtract.Tensor", "aten.subtract.Scalar")
@promoting("self", "other")
def sub(self: Array, other: Array, alpha: Scalar = 1) -> Array:
    return self - times(other, alpha)


@kernel("aten.rsub.Tensor", "aten.rsub.Scalar")
def rsub(self: Operand, other: Operand, alpha: Scalar = 1) -> Array:
    return sub(other, self, alpha)


def _is_single(operand: Operand) -> bool:
    return getattr(operand, "size", 1) == 1


def _scale(formula: Callable[[Array, Array], Array], self: Operand, other: Operand, dtype: np.dtype) -> Array:
    """PyTorch does not round a single factor or divisor to a half type: 1e5 and 1e-8 can scale a float16 tensor."""
    factor = cast(other, compute_type(dtype)) if _is_single(other) else widen(cast(other, dtype))
    return cast(formula(widen(cast(self, dtype)), factor), dtype)


@kernel("aten.mul.Tensor", "aten.mul.Scalar", "aten.multiply.Tensor", "aten.multiply.Scalar")
def mul(self: Operand, other: Operand) -> Array:
    return _scale(jnp.multiply, self, other, result_type(self, other))


def true_divide(x: Array, y: Any) -> Array:
    """`x / y`, rounded once.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, and merges successive divisions. Selects on a
    condition that it cannot see through hide both patterns. Unlike a barrier on the operands, they fuse, and survive
    `vmap`.
    """
    never = x == lax.optimization_barrier(cast(math.nan, x.dtype))
    return jnp.where(never, 0, x) / jnp.where(never, 1, cast(y, x.dtype))


@kernel(*aten("div.Tensor,Scalar divide.Tensor,Scalar true_divide.Tensor,Scalar"))
def div(self: Operand, other: Operand) -> Array:
    has_exact_reciprocal = isinstance(other, int | float) and math.frexp(other)[0] == 0.5
    return _scale(
        jnp.divide if has_exact_reciprocal else true_divide, self, other, float_type(result_type(self, other))
    )


def _check_divisor(self: Operand, other: Operand, ctx: Context) -> None:
    if not is_inexact(result_type(self, other)):
        ctx.check(other != 0, "integer division by zero")


def _floor_quotient(x: Array, y: Array) -> Array:
    """Python's `//`, which is not the floor of the rounded quotient: 1 // 0.1 is 9."""
    if not is_inexact(x.dtype):
        return jnp.floor_divide(x, y)
    rest = jnp.fmod(x, y)
    near = true_divide(x - rest, y) - cast((rest != 0) & ((y < 0) != (rest < 0)), x.dtype)
    floor = jnp.floor(near)
    whole = jnp.where(near == 0, jnp.copysign(near, x / y), jnp.where(near - floor > 0.5, floor + 1, floor))
    return jnp.where(y == 0, x / y, whole)


def _truncated_quotient(x: Array, y: Array) -> Array:
    return jnp.trunc(true_divide(x, y)) if is_inexact(x.dtype) else lax.div(*jnp.broadcast_arrays(x, y))


@kernel(*aten("div.Tensor_mode,Scalar_mode divide.Tensor_mode,Scalar_mode"))
def div_mode(self: Operand, other: Operand, rounding_mode: str | None, ctx: Context) -> Array:
    if rounding_mode is None:
        return div(self, other)
    _check_divisor(self, other, ctx)
    quotient = {"floor": _floor_quotient, "trunc": _truncated_quotient}[rounding_mode]
    if _is_single(other):
        return lax.stop_gradient(_scale(quotient, self, other, result_type(self, other)))
    return lax.stop_gradient(quotient(*promote(self, other)))  # here PyTorch rounds every step to a half type


@kernel("aten.floor_divide.default", "aten.floor_divide.Scalar")
def floor_divide(self: Operand, other: Operand, ctx: Context) -> Array:
    return div_mode(self, other, "floor", ctx)


@kernel("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def remainder(self: Operand, other: Operand, ctx: Context) -> Array:
    _check_divisor(self, other, ctx)
    return jnp.remainder(*promote(self, other))


@kernel("aten.fmod.Tensor", "aten.fmod.Scalar")
def fmod(self: Operand, other: Operand, ctx: Context) -> Array:
    _check_divisor(self, other, ctx)
    return jnp.fmod(*promote(self, other))


def _integer_power(base: Array, exponent: Array) -> Array:
    """Wraps around like repeated multiplication; `jnp.power` reads only the exponent's six lowest bits."""

    def step(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, square = state
        return jnp.where((exponent >> cast(bit, base.dtype)) & 1, result * square, result), square * square

    ones = jnp.ones(jnp.broadcast_shapes(base.shape, exponent.shape), base.dtype)
    result, _ = lax.fori_loop(0, 8 * base.dtype.itemsize, step, (ones, base))
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@promoting("base", "exponent")
def _power(base: Array, exponent: Array) -> Array:
    if base.dtype == np.bool_:
        return base | ~exponent
    if not is_inexact(base.dtype):
        return _integer_power(base, exponent)
    return jnp.where((base == 0) & (exponent == 0), 1, base) ** exponent  # JAX's gradient of 0 ** 0 is NaN


@kernel("aten.pow.Tensor_Tensor", "aten.pow.Tensor_Scalar", "aten.pow.Scalar")
def power(self: Operand, exponent: Operand) -> Array:
    dtype = result_type(self, exponent)
    if isinstance(exponent, int | float) and dtype != np.bool_:
        base = widen(cast(self, dtype))
        if exponent in (1, 2, 3) or (exponent in (-1, -2) and is_inexact(dtype)):
            return cast(lax.integer_pow(base, int(exponent)), dtype)
        if exponent in (0.5, -0.5):
            return cast(lax.sqrt(base) if exponent > 0 else lax.rsqrt(base), dtype)
    return _power(self, exponent)


@kernel("aten.square.default")
def square(self: Array) -> Array:
    return power(self, 2)


@kernel("aten.float_power.Tensor_Tensor", "aten.float_power.Tensor_Scalar", "aten.float_power.Scalar")
def float_power(self: Operand, exponent: Operand) -> Array:
    dtype = jnp.promote_types(result_type(self, exponent), np.float64)
    return power(cast(self, dtype), cast(exponent, dtype))


@kernel("aten.ldexp.Tensor")
def ldexp(self: Array, other: Array) -> Array:
    if jnp.issubdtype(self.dtype, jnp.floating) and not is_inexact(other.dtype):
        return cast(jnp.ldexp(widen(self), cast(other, np.int32)), self.dtype)
    return mul(self, power(2.0, other))


@kernel("aten.addcmul.default")
@promoting("self", "tensor1", "tensor2")
def addcmul(self: Array, tensor1: Array, tensor2: Array, value: Scalar = 1) -> Array:
    return self + times(tensor1, value) * tensor2


@kernel("aten.addcdiv.default")
@promoting("self", "tensor1", "tensor2")
def addcdiv(self: Array, tensor1: Array, tensor2: Array, value: Scalar = 1) -> Array:
    return self + true_divide(times(tensor1, value), tensor2)


@kernel("aten.lerp.Tensor", "aten.lerp.Scalar")
@promoting("self", "end")
def lerp(self: Array, end: Array, weight: Operand) -> Array:
    """Measured from the nearer end, so that the weights 0 and 1 are exact."""
    weight = cast(weight, self.dtype)
    near_start = jnp.abs(weight) < 0.5
    return jnp.where(near_start, self, end) + jnp.where(near_start, weight, weight - 1) * (end - self)


register_binary({"gcd": jnp.gcd, "lcm": lambda x, y: jnp.abs(jnp.lcm(x, y))})
