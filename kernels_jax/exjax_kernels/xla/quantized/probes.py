"""What calibration measures."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel


@kernel("exjax.extent")
def extent(self: Array) -> Array:
    """How far the values reach below zero and above it. NaN counts as infinity."""
    x = jnp.where(jnp.isnan(self), math.inf, cast(self, np.float32))
    return jnp.stack([-x.min(initial=0), x.max(initial=0)])


@kernel("exjax.deviation")
def deviation(actual: Array, expected: Array, axis: int | None) -> Array:
    """The sum of the relative errors, each at most 1, of the vectors along `axis`; and their number.

    Each vector counts alike, or one token with huge values would hide that all the others are lost.
    """
    actual, expected = (jnp.atleast_1d(cast(x, np.float32)) for x in (actual, expected))
    error, size = (jnp.sqrt(jnp.square(x).sum(axis)) for x in (actual - expected, expected))
    ratios = jnp.where(error == 0, 0, jnp.where(error < size, error / size, 1))
    return cast(jnp.stack([ratios.sum(), ratios.size]), np.float32)


@kernel("exjax.drift")
def drift(actual: Array, expected: Array, axis: int) -> Array:
    """The sum of the differences in each channel along `axis`."""
    differences = jnp.moveaxis(cast(actual, np.float32) - cast(expected, np.float32), axis, -1)
    return differences.sum(range(differences.ndim - 1))
