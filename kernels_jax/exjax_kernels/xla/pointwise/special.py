"""Error functions, gamma functions and entropies."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.dtypes import cast, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import Formula, aten, precisely, register_binary, register_unary, with_derivative


def _plain_erfcx(x: Array) -> Array:
    # Beyond 5, where erfc nears underflow, its continued fraction has converged within 20 terms.
    fraction = functools.reduce(lambda tail, k: x + k / 2 / tail, range(20, 0, -1), x)
    return jnp.where(x > 5, 1 / (math.sqrt(math.pi) * fraction), jnp.exp(x * x) * lax.erfc(x))


_erfcx = with_derivative(_plain_erfcx, lambda x, result: 2 * x * result - 2 / math.sqrt(math.pi))


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


def _log_density(x: Array) -> Array:
    return -(x * x + math.log(2 * math.pi)) / 2


def _ndtri(p: Array) -> Array:
    from jax.scipy.special import ndtri  # slow to import, and rarely needed

    return jnp.where((p < 0) | (p > 1), math.nan, ndtri(p))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(math.inf, -x), lax.digamma(x))


def _polygamma(n: int, x: Array) -> Array:
    def formula(x: Array) -> Array:
        if n == 0:
            return precisely(_digamma)(x)
        if n == 1:  # reflected in the operand's own precision, as in PyTorch
            tail = precisely(_zeta)(cast(2, x.dtype), jnp.where(x < 0.5, 1 - x, x))
            return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * x)) ** 2 - tail, tail)
        factorial = jnp.exp(cast(math.lgamma(n + 1), x.dtype))
        return (-1) ** (n + 1) * factorial * precisely(_zeta)(cast(n + 1, x.dtype), x)

    return with_derivative(formula, lambda x, _: _polygamma(n + 1, x))(x)


@jax.custom_jvp
def _zeta(x: Array, q: Array) -> Array:
    """XLA's series does not converge for a negative `q`, whose negative terms are therefore summed in mirror image."""
    x, q = jnp.broadcast_arrays(x, q)
    fraction = q - jnp.floor(q)
    right, left, beyond = lax.zeta(jnp.stack([x] * 3), jnp.stack([jnp.where(q < 0, fraction, q), 1 - fraction, 1 - q]))
    value = right + jnp.where(q < 0, (-1) ** x * (left - beyond), 0)
    pole = (x == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.where(x < 1, math.nan, jnp.where(pole, math.inf, value))


_zeta.defjvps(None, lambda tangent, _, x, q: -tangent * x * _zeta(x + 1, q))


def _times_log(x: Array, y: Array, log: Formula) -> Array:
    """`x * log(y)`, but 0 where `x` is, even if the logarithm is not finite."""
    void = (x == 0) & ~jnp.isnan(y) & ~jnp.isfinite(log(y))
    return jnp.where(void, 0, x * log(jnp.where(void, 1, y)))


def _entr(x: Array) -> Array:
    return jnp.where(x < 0, -math.inf, -_times_log(x, x, jnp.log))


register_unary(
    {
        "digamma special_digamma special_psi": functools.partial(_polygamma, 0),
        "erf special_erf": lax.erf,
        "erfc special_erfc": lax.erfc,
        "erfinv special_erfinv": precisely(lax.erf_inv),
        "lgamma special_gammaln": precisely(with_derivative(lax.lgamma, lambda x, _: _polygamma(0, x))),
        "special_entr": with_derivative(_entr, lambda x, _: -1 - jnp.log(x)),
        "special_erfcx": precisely(_erfcx),
        "special_log_ndtr": precisely(with_derivative(_log_ndtr, lambda x, result: jnp.exp(_log_density(x) - result))),
        "special_ndtr": lambda x: (1 + lax.erf(x * math.sqrt(0.5))) / 2,
        "special_ndtri": precisely(with_derivative(_ndtri, lambda _, result: jnp.exp(-_log_density(result)))),
    },
    floating=True,
)
register_binary(
    {
        "igamma special_gammainc": precisely(
            lambda a, x: jnp.where((a == 0) & (x > 0), 1, lax.igamma(*jnp.broadcast_arrays(a, x)))
        ),
        "igammac special_gammaincc": precisely(lambda a, x: lax.igammac(*jnp.broadcast_arrays(a, x))),
        "special_xlog1py.default,self_scalar,other_scalar": functools.partial(_times_log, log=jnp.log1p),
        "special_xlogy.default,self_scalar,other_scalar": functools.partial(_times_log, log=jnp.log),
        "special_zeta.default,self_scalar,other_scalar": precisely(_zeta),
        "xlogy.Tensor,Scalar_Self,Scalar_Other": functools.partial(_times_log, log=jnp.log),
    },
    floating=True,
)


@kernel(*aten("polygamma special_polygamma"))
@promoting("self", floating=True)
def polygamma(n: int, self: Array) -> Array:
    return _polygamma(n, self)


@kernel(*aten("mvlgamma special_multigammaln"))
@promoting(floating=True)
def mvlgamma(self: Array, p: int) -> Array:
    terms = precisely(lax.lgamma)(self[..., None] - jnp.arange(p, dtype=self.dtype) / 2)
    return terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@kernel(*aten("logit special_logit"))
@promoting(floating=True)
def logit(self: Array, eps: float | None = None) -> Array:
    if eps is not None and eps >= 0:
        self = jnp.where(self < eps, eps, jnp.where(self > 1 - eps, 1 - eps, self))
    return with_derivative(
        lambda p: jnp.log(p / (1 - p)), lambda p, _: jnp.where((p < 0) | (p > 1), math.nan, 1 / (p * (1 - p)))
    )(self)
