"""Comparisons, logic, bitwise ops, and the choice between elements."""

import jax.numpy as jnp
from jax import Array

from exjax_kernels.dtypes import Operand, cast, float_type, promote, promoting, result_type
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import aten, register_binary, register_unary

register_unary(
    {
        "bitwise_not": jnp.invert,
        "isfinite": jnp.isfinite,
        "isinf": jnp.isinf,
        "isnan": jnp.isnan,
        "isneginf": jnp.isneginf,
        "isposinf": jnp.isposinf,
        "isreal": jnp.isreal,
        "logical_not": lambda x: x == 0,
        "signbit": jnp.signbit,
    }
)
register_binary(
    {
        "eq.Tensor,Scalar": jnp.equal,
        "ne.Tensor,Scalar not_equal.Tensor,Scalar": jnp.not_equal,
        "lt.Tensor,Scalar less.Tensor,Scalar": jnp.less,
        "le.Tensor,Scalar less_equal.Tensor,Scalar": jnp.less_equal,
        "gt.Tensor,Scalar greater.Tensor,Scalar": jnp.greater,
        "ge.Tensor,Scalar greater_equal.Tensor,Scalar": jnp.greater_equal,
        "logical_and": jnp.logical_and,
        "logical_or": jnp.logical_or,
        "logical_xor": jnp.logical_xor,
        "bitwise_and.Tensor,Scalar,Scalar_Tensor __and__.Tensor,Scalar": jnp.bitwise_and,
        "bitwise_or.Tensor,Scalar,Scalar_Tensor __or__.Tensor,Scalar": jnp.bitwise_or,
        "bitwise_xor.Tensor,Scalar,Scalar_Tensor __xor__.Tensor,Scalar": jnp.bitwise_xor,
        "bitwise_left_shift.Tensor,Tensor_Scalar,Scalar_Tensor __lshift__.Tensor,Scalar": jnp.left_shift,
        "bitwise_right_shift.Tensor,Tensor_Scalar,Scalar_Tensor __rshift__.Tensor,Scalar": jnp.right_shift,
        "maximum max.other": jnp.maximum,
        "minimum min.other": jnp.minimum,
        "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
        "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    }
)


@kernel(*aten("where.self,Scalar,ScalarSelf,ScalarOther"))
def where(condition: Array, self: Operand, other: Operand) -> Array:
    chosen, otherwise = promote(self, other)
    return jnp.where(condition, chosen, otherwise)


@kernel("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(self: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(mask, cast(value, self.dtype), self)


@kernel(*aten("clamp.default,Tensor clip.default,Tensor clamp_min.default,Tensor clamp_max.default,Tensor"))
@promoting("self", "min", "max")
def clamp(self: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """Selects, since at a bound the whole gradient goes to `self`, where `jnp.clip` would halve it."""
    if min is not None:
        self = jnp.where((self < min) | jnp.isnan(min), min, self)
    if max is not None:
        self = jnp.where((self > max) | jnp.isnan(max), max, self)
    return self


@kernel("aten.heaviside.default")
def heaviside(self: Array, values: Array) -> Array:
    return jnp.where(self == 0, values, cast(self > 0, self.dtype))


@kernel("aten.isclose.default")
def isclose(self: Array, other: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    same = (self == other) | (equal_nan & jnp.isnan(self) & jnp.isnan(other))
    dtype = float_type(result_type(self, other))
    error = jnp.abs(cast(self, dtype) - cast(other, dtype))
    return same | (jnp.isfinite(error) & (error <= atol + jnp.abs(rtol * cast(other, dtype))))


@kernel("aten.allclose.default")
def allclose(self: Array, other: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(self, other, rtol, atol, equal_nan).all())


@kernel("aten.equal.default")
def equal(self: Array, other: Array) -> bool:
    return self.shape == other.shape and bool(jnp.equal(*promote(self, other)).all())
