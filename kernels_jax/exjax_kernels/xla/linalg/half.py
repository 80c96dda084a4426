"""Products whose operands stay half, in their derivatives too.

JAX's own gradient of a half product with a float32 result multiplies the float32 cotangent, and so widens the other
operand. XLA always sums a half product in float32, so one that is asked for a half result only rounds at its end.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from exjax_kernels.context import Context
from exjax_kernels.dtypes import HALVES, Scalar, cast, compute_type, widen
from exjax_kernels.xla.pointwise.arithmetic import times

# Linear in each of two arrays. It also takes `precision` and `preferred_element_type`, as `jnp.matmul` does.
Bilinear = Callable[..., Array]


def product(function: Bilinear, a: Array, b: Array, ctx: Context, dtype: Any = None, scale: Scalar = 1) -> Array:
    """`scale * function(a, b)`, summed in float32 at least, and then rounded to `dtype` if that is given."""
    wide = compute_type(a.dtype)
    dtype = wide if dtype is None else np.dtype(dtype)
    if a.dtype not in HALVES or b.dtype != a.dtype:
        return cast(times(function(a, b, precision=ctx.precision, preferred_element_type=wide), scale), dtype)
    function = functools.partial(function, precision=lax.Precision.DEFAULT)
    # An accelerator would write the float32 result to memory and read it back. A CPU is faster with that result.
    if dtype == a.dtype and ctx.platform != "cpu" and _is_one(scale):
        return function(a, b, preferred_element_type=dtype)
    # Computed out here, since a policy of `jax.checkpoint` does not see a product inside a custom derivative.
    total = function(lax.stop_gradient(a), lax.stop_gradient(b), preferred_element_type=wide)
    return cast(_with_half_derivative(function, scale, times(total, scale), a, b), dtype)


def _is_one(scale: Scalar) -> bool:
    return isinstance(scale, Scalar) and scale == 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_half_derivative(function: Bilinear, scale: Scalar, total: Array, a: Array, b: Array) -> Array:
    return total


@functools.partial(_with_half_derivative.defjvp, symbolic_zeros=True)
def _(function: Bilinear, scale: Scalar, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    """Transposed, this rounds the cotangent, multiplies, and only then scales, so that float16 underflows late."""
    (total, a, b), (_, da, db) = primals, tangents

    def scaled(tangent: Array) -> Array:
        return tangent if _is_one(scale) else cast(times(widen(tangent), scale), a.dtype)

    pairs = [] if isinstance(da, SymbolicZero) else [(scaled(da), b)]
    pairs += [] if isinstance(db, SymbolicZero) else [(a, scaled(db))]
    terms = [cast(function(*pair, preferred_element_type=a.dtype), total.dtype) for pair in pairs]
    return _with_half_derivative(function, scale, *primals), functools.reduce(operator.add, terms)


def reused(weight: Array) -> Callable[[], Array]:
    """For a loop to call at each turn. It gives `weight`, whose gradient is then summed over the turns in float32."""
    if weight.dtype not in HALVES:
        return lambda: weight
    return functools.partial(_with_tangent_of, widen(weight), lax.stop_gradient(weight))


@jax.custom_jvp
def _with_tangent_of(wide: Array, half: Array) -> Array:
    return half


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), cast(tangents[0], primals[1].dtype)))
