"""Orthogonal polynomials, by their three-term recurrences. Each element has its own degree."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import cast, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import true_divide
from exjax_kernels.xla.tables import Formula, aten

State = tuple[Array, Array, Array]


def _recur(n: Array, first: Array, step: Callable[[Array, Array, Array], Array]) -> Array:
    """p[n], where p[0] = 1, p[1] = `first`, and p[k + 1] = step(k, p[k], p[k - 1])."""

    def unfinished(state: State) -> Array:
        k, current, _ = state
        return (cast(k, n.dtype) < n) & ~jnp.isnan(current)

    def advance(state: State) -> State:
        k, current, previous = state
        return k + 1, jnp.where(unfinished(state), step(cast(k, n.dtype), current, previous), current), current

    start = (cast(1, np.int64), first, jnp.ones_like(first))
    _, result, _ = lax.while_loop(lambda state: unfinished(state).any(), advance, start)
    return jnp.where(n < 0, 0, jnp.where(n == 0, 1, result))


def _chebyshev(first: Formula, wave: Formula) -> Formula:
    def formula(x: Array, n: Array) -> Array:
        oscillates = (n > 6) & (jnp.abs(x) < 1)
        recurred = _recur(jnp.where(oscillates, 0, n), first(x), lambda _, p, q: 2 * x * p - q)
        return jnp.where(oscillates, wave(n, jnp.arccos(x)), recurred)

    return formula


def _hermite(factor: int) -> Formula:
    def formula(x: Array, n: Array) -> Array:
        too_high = n > (512 if x.dtype == np.float64 else 128)
        return jnp.where(
            too_high, math.nan, _recur(jnp.where(too_high, 0, n), factor * x, lambda k, p, q: factor * (x * p - k * q))
        )

    return formula


def _laguerre(x: Array, n: Array) -> Array:
    return _recur(n, 1 - x, lambda k, p, q: true_divide((2 * k + (1 - x)) * p - k * q, k + 1))


def _legendre(x: Array, n: Array) -> Array:
    return _recur(n, x, lambda k, p, q: true_divide((2 * k + 1) * x * p - k * q, k + 1))


def _register(name: str, formula: Formula, shifted: bool = False) -> None:
    @kernel(*aten(f"special_{name}.default,n_scalar,x_scalar"))
    @promoting("x", "n", floating=True)
    def polynomial(x: Array, n: Array) -> Array:
        x, n = jnp.broadcast_arrays(lax.stop_gradient(x), jnp.trunc(lax.stop_gradient(n)))
        return formula(2 * x - 1 if shifted else x, jnp.where(jnp.isfinite(n), n, -1))


_CHEBYSHEV = {
    "t": _chebyshev(lambda x: x, lambda n, angle: jnp.cos(n * angle)),
    "u": _chebyshev(lambda x: 2 * x, lambda n, angle: jnp.sin((n + 1) * angle) / jnp.sin(angle)),
    "v": _chebyshev(lambda x: 2 * x - 1, lambda n, angle: jnp.cos((n + 0.5) * angle) / jnp.cos(angle / 2)),
    "w": _chebyshev(lambda x: 2 * x + 1, lambda n, angle: jnp.sin((n + 0.5) * angle) / jnp.sin(angle / 2)),
}
for _kind, _formula in _CHEBYSHEV.items():
    _register(f"chebyshev_polynomial_{_kind}", _formula)
    _register(f"shifted_chebyshev_polynomial_{_kind}", _formula, shifted=True)
_register("hermite_polynomial_h", _hermite(2))
_register("hermite_polynomial_he", _hermite(1))
_register("laguerre_polynomial_l", _laguerre)
_register("legendre_polynomial_p", _legendre)
