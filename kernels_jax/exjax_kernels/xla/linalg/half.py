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
from exjax_kernels.dtypes import HALVES, cast, compute_type

# Linear in each of two arrays. It also takes `precision` and `preferred_element_type`, as `jnp.matmul` does.
Bilinear = Callable[..., Array]


def product(function: Bilinear, a: Array, b: Array, ctx: Context, dtype: Any = None) -> Array:
    """`function(a, b)`, summed in float32 at least, and then rounded to `dtype` if that is given."""
    wide = compute_type(a.dtype)
    dtype = wide if dtype is None else np.dtype(dtype)
    if a.dtype not in HALVES or b.dtype != a.dtype:
        return cast(function(a, b, precision=ctx.precision, preferred_element_type=wide), dtype)
    function = functools.partial(function, precision=lax.Precision.DEFAULT)
    # An accelerator would write the float32 result to memory and read it back. A CPU is faster with that result.
    if dtype == a.dtype and ctx.platform != "cpu":
        return function(a, b, preferred_element_type=dtype)
    # Computed out here, since a policy of `jax.checkpoint` does not see a product inside a custom derivative.
    total = function(lax.stop_gradient(a), lax.stop_gradient(b), preferred_element_type=wide)
    return cast(_with_half_derivative(function, total, a, b), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_half_derivative(function: Bilinear, total: Array, a: Array, b: Array) -> Array:
    return total


@functools.partial(_with_half_derivative.defjvp, symbolic_zeros=True)
def _(function: Bilinear, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    """The transpose of each widening rounds the cotangent, which then meets the other operand as it is."""
    (total, a, b), (_, da, db) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if not any(isinstance(x, SymbolicZero) for x in pair)]
    terms = [function(*pair, preferred_element_type=a.dtype).astype(total.dtype) for pair in pairs]
    return _with_half_derivative(function, *primals), functools.reduce(operator.add, terms)
