"""What calibration measures."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import canonical, cast
from exjax_kernels.registry import kernel

# The upper end of the sizes that have each exponent of float32. The first is for zero.
OCTAVES = np.append(0, 2.0 ** np.arange(-125, 129))


@kernel("exjax.extent")
def extent(self: Array) -> Array:
    """How far the values reach below zero and above it. NaN counts as infinity."""
    x = jnp.where(jnp.isnan(self), math.inf, cast(self, np.float32))
    return jnp.stack([-x.min(initial=0), x.max(initial=0)])


def _errors_and_sizes(actual: Array, expected: Array) -> tuple[Array, Array]:
    """An infinity or a NaN counts as a zero, which has an error only if it is not matched."""
    actual, expected = (jnp.atleast_1d(cast(x, np.float32)) for x in (actual, expected))
    is_same = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))
    return jnp.where(is_same, 0, abs(actual - expected)), jnp.where(jnp.isfinite(expected), abs(expected), 0)


@kernel("exjax.deviation")
def deviation(actual: Array, expected: Array, axis: int | None) -> Array:
    """The sum of the relative errors, each at most 1, of the vectors along `axis`; and their number.

    Each vector counts alike, or one token with huge values would hide that all the others are lost.
    """
    wide = (cast(x, canonical(np.float64)) for x in _errors_and_sizes(actual, expected))
    error, size = (jnp.sqrt(jnp.square(x).sum(axis)) for x in wide)
    ratios = jnp.where(error == 0, 0, jnp.where(error < size, error / size, 1))
    return cast(jnp.stack([ratios.sum(), ratios.size]), np.float32)


@kernel("exjax.error_histogram")
def error_histogram(actual: Array, expected: Array) -> Array:
    """For each of the `OCTAVES`: how many expected values it has, the sum of their sizes, and that of their errors."""
    errors, sizes = _errors_and_sizes(actual.ravel(), expected.ravel())
    exponents = lax.bitcast_convert_type(sizes, np.int32) >> np.finfo(np.float32).nmant
    terms = cast(jnp.stack([jnp.ones_like(sizes), sizes, errors], -1), canonical(np.float64))
    return jnp.zeros((len(OCTAVES), 3), terms.dtype).at[exponents].add(terms, mode="promise_in_bounds")


@kernel("exjax.drift")
def drift(actual: Array, expected: Array, axis: int) -> Array:
    """The sum of the differences in each channel along `axis`."""
    differences = jnp.moveaxis(cast(actual, np.float32) - cast(expected, np.float32), axis, -1)
    return differences.sum(range(differences.ndim - 1))
