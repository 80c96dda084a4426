"""Bessel and Airy functions. JAX has only I0 and I1; the others all follow from K at a complex argument."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import Formula, aten, precisely, register_unary, with_derivative

_SERIES_RADIUS = 2  # power series inside it, quadrature outside


def _polynomial(coefficients: list[float], x: Array) -> Array:
    return jnp.polyval(jnp.asarray(coefficients[::-1], x.dtype), x)


def _far_scaled_k(order: float, z: Array) -> Array:
    """exp(z) K(z) = sqrt(pi / 2z) E[(1 + u / 2z) ^ (order - 1/2)] for u ~ Gamma(order + 1/2), by Gauss quadrature."""
    alpha, k = order - 0.5, np.arange(40)
    nodes, vectors = np.linalg.eigh(np.diag(2 * k + alpha + 1) + np.diag(np.sqrt(k * (k + alpha))[1:], -1))
    terms = (1 + jnp.asarray(nodes, z.dtype) / (2 * z[..., None])) ** alpha
    return jnp.sqrt(math.pi / (2 * z)) * (terms * jnp.asarray(vectors[0] ** 2, z.dtype)).sum(-1)


def _near_k0(z: Array) -> Array:
    weights = [1 / math.factorial(k) ** 2 for k in range(16)]
    digammas = [sum(1 / j for j in range(1, k + 1)) - np.euler_gamma for k in range(16)]
    square = z * z / 4
    return _polynomial([w * d for w, d in zip(weights, digammas)], square) - jnp.log(z / 2) * _polynomial(
        weights, square
    )


def _k(order: int, z: Array, scaled: bool = False) -> Array:
    near = _near_k0(z) if order == 0 else -jax.jvp(_near_k0, (z,), (jnp.ones_like(z),))[1]
    far = _far_scaled_k(order, z)
    near, far = (near * jnp.exp(z), far) if scaled else (near, far * jnp.exp(-z))
    return jnp.where(jnp.abs(z) < _SERIES_RADIUS, near, far)


def _modified_k(order: int, scaled: bool) -> Formula:
    return lambda x: jnp.where(x == 0, math.inf, _k(order, x, scaled))


def _hankel(order: int, x: Array) -> Array:
    """J + iY."""
    return 2 / math.pi * (-1j) ** (order + 1) * _k(order, lax.complex(jnp.zeros_like(x), -x))


def _y(order: int) -> Formula:
    return lambda x: jnp.where(x > 0, _hankel(order, x).imag, jnp.where(x == 0, -math.inf, math.nan))


def _airy_ai(x: Array) -> Array:
    coefficients = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0.0]
    for n in range(3, 40):
        coefficients.append(coefficients[n - 3] / (n * (n - 1)))
    zeta = 2 / 3 * jnp.abs(x) ** 1.5
    z = jnp.where(x > 0, zeta, 1j * zeta)
    k = _far_scaled_k(1 / 3, z) * jnp.exp(-z)
    far = jnp.sqrt(jnp.abs(x) / 3) / math.pi * jnp.where(x > 0, k.real, -2 * k.imag)
    return jnp.where(zeta < _SERIES_RADIUS, _polynomial(coefficients, x), far)


def _i1(x: Array) -> Array:
    return lax.bessel_i1e(x) * jnp.exp(jnp.abs(x))


def _i0(x: Array) -> Array:
    return lax.bessel_i0e(x) * jnp.exp(jnp.abs(x))


register_unary(
    {
        "i0 special_i0 special_modified_bessel_i0": with_derivative(_i0, lambda x, _: _i1(x)),
        "special_i0e": lax.bessel_i0e,
        "special_i1 special_modified_bessel_i1": with_derivative(
            _i1, lambda x, result: jnp.where(x == 0, 0.5, _i0(x) - result / x)
        ),
        "special_i1e": lax.bessel_i1e,
        "special_bessel_j0": precisely(lambda x: jnp.where(x == 0, 1, _hankel(0, jnp.abs(x)).real)),
        "special_bessel_j1": precisely(lambda x: jnp.where(x == 0, 0, jnp.sign(x) * _hankel(1, jnp.abs(x)).real)),
        "special_bessel_y0": precisely(_y(0)),
        "special_bessel_y1": precisely(_y(1)),
        "special_modified_bessel_k0": precisely(_modified_k(0, scaled=False)),
        "special_modified_bessel_k1": precisely(_modified_k(1, scaled=False)),
    },
    floating=True,
)

# These call their argument `x`.
for _name, _formula in {
    "special_airy_ai": precisely(_airy_ai),
    "special_scaled_modified_bessel_k0": precisely(_modified_k(0, scaled=True)),
    "special_scaled_modified_bessel_k1": precisely(_modified_k(1, scaled=True)),
    "special_spherical_bessel_j0": lambda x: jnp.where(jnp.isinf(x), 0, jnp.where(x == 0, 1, jnp.sin(x) / x)),
}.items():
    kernel(*aten(_name))(promoting("x", floating=True)(lambda x, formula=_formula: formula(x)))
