"""Signs, rounding, exponentials, logarithms and trigonometry."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import cast, is_inexact, promote, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import true_divide
from exjax_kernels.xla.tables import (
    Formula,
    aten,
    precisely,
    register_binary,
    register_unary,
    with_derivative,
    with_gradient_of,
)

_real_abs = with_derivative(jnp.abs, lambda x, _: jnp.sign(x))


def absolute(x: Array) -> Array:
    """`jnp.abs`, with PyTorch's gradient of 0 at 0."""
    return jnp.abs(x) if jnp.iscomplexobj(x) else _real_abs(x)


def _sign(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return x / cast(jnp.where(x == 0, 1, jnp.abs(x)), x.dtype)
    return x if x.dtype == np.bool_ else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)  # NaN gives 0


def _keeping_integers(rounding: Formula) -> Formula:
    return lambda x: rounding(x) if is_inexact(x.dtype) else x


def _copysign(x: Array, sign: Array) -> Array:
    return jnp.where(jnp.signbit(sign), -absolute(x), absolute(x))


def _hypot(x: Array, y: Array) -> Array:
    """Scaled by a power of two, so that the squares neither overflow nor lose exactness."""
    large = lax.stop_gradient(jnp.maximum(jnp.abs(x), jnp.abs(y)))
    step = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)
    scale = jnp.where(large > math.sqrt(step), 1 / step, jnp.where(large < 1 / math.sqrt(step), step, cast(1, x.dtype)))
    return jnp.where(jnp.isinf(x) | jnp.isinf(y), math.inf, jnp.sqrt((x * scale) ** 2 + (y * scale) ** 2) / scale)


def _log2(x: Array) -> Array:
    """Exact at powers of two, where `log(x) / log(2)` may fall just short and then be floored."""
    if jnp.iscomplexobj(x):
        return jnp.log2(x)
    mantissa, exponent = jnp.frexp(x)
    return jnp.where(mantissa == 0.5, cast(exponent - 1, x.dtype), jnp.log2(x))


def _log10(x: Array) -> Array:
    """Exact at powers of ten."""
    result = jnp.log10(x)
    return result if jnp.iscomplexobj(x) else jnp.where(10 ** jnp.round(result) == x, jnp.round(result), result)


def _atan2(y: Array, x: Array) -> Array:
    origin = (x == 0) & (y == 0)  # its gradient is 0 in PyTorch, and NaN in JAX
    return jnp.where(origin, lax.stop_gradient(jnp.arctan2(y, x)), jnp.arctan2(y, jnp.where(origin, 1, x)))


register_unary(
    {
        "abs absolute": absolute,
        "ceil": _keeping_integers(jnp.ceil),
        "floor": _keeping_integers(jnp.floor),
        "frac": lambda x: x - jnp.trunc(x),
        "neg negative": jnp.negative,
        "positive": lambda x: x,
        "round": _keeping_integers(jnp.round),
        "sign sgn": _sign,
        "trunc fix": _keeping_integers(jnp.trunc),
    }
)
register_unary(
    {
        "acos arccos": jnp.arccos,
        "acosh arccosh": jnp.arccosh,
        "asin arcsin": jnp.arcsin,
        "asinh arcsinh": jnp.arcsinh,
        "atan arctan": jnp.arctan,
        "atanh arctanh": jnp.arctanh,
        "cos": jnp.cos,
        "cosh": precisely(jnp.cosh),
        "deg2rad": jnp.deg2rad,
        "exp": jnp.exp,
        "exp2 special_exp2": lambda x: jnp.power(2.0, x),  # jnp.exp2 is not exact at integers
        "expm1 special_expm1": jnp.expm1,
        "log": jnp.log,
        "log10": with_derivative(_log10, lambda x, _: 1 / (x * math.log(10))),
        "log1p special_log1p": jnp.log1p,
        "log2": with_derivative(_log2, lambda x, _: 1 / (x * math.log(2))),
        "rad2deg": jnp.rad2deg,
        "reciprocal": jnp.reciprocal,
        "rsqrt": lax.rsqrt,
        "sin": jnp.sin,
        "sinc special_sinc": jnp.sinc,
        "sinh": precisely(jnp.sinh),
        "sqrt": jnp.sqrt,
        "tan": jnp.tan,
        "tanh": jnp.tanh,
    },
    floating=True,
)
register_binary(
    {
        "atan2 arctan2": _atan2,
        "copysign.Tensor,Scalar": _copysign,
        "hypot": _hypot,
        "logaddexp": jnp.logaddexp,
        "logaddexp2": jnp.logaddexp2,
    },
    floating=True,
)


@kernel(*aten("round.decimals special_round"))
@promoting()
def round_decimals(self: Array, decimals: int = 0) -> Array:
    if not is_inexact(self.dtype):
        return self
    scale = 10.0 ** abs(decimals)
    return jnp.round(true_divide(self, scale)) * scale if decimals < 0 else true_divide(jnp.round(self * scale), scale)


@kernel("aten.frexp.Tensor")
@promoting()
def frexp(self: Array) -> tuple[Array, Array]:
    return jnp.frexp(self)


@kernel("aten.nextafter.default")
def nextafter(self: Array, other: Array) -> Array:
    """Not widened: the step is one of the promoted dtype."""
    x, target = promote(self, other)
    step = jnp.nextafter(lax.stop_gradient(x), lax.stop_gradient(target))
    return with_gradient_of(step, jnp.where(x != target, x, 0))


@kernel("aten.nan_to_num.default")
def nan_to_num(
    self: Array, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Array:
    return jnp.nan_to_num(self, nan=nan or 0.0, posinf=posinf, neginf=neginf)
