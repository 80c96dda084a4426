"""Whether elements are among others. NaN is among none, and -0.0 equals 0.0."""

import math

import jax.numpy as jnp
from jax import Array

from exjax_kernels.dtypes import is_inexact, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.sorting import bucketize
from exjax_kernels.xla.spellings import renamed

# With so few on either side, comparing every pair is faster than sorting.
_MOST_COMPARED = 32


@kernel("aten.isin.Tensor_Tensor")
@promoting("elements", "test_elements")
def isin(elements: Array, test_elements: Array, assume_unique: bool = False, invert: bool = False) -> Array:
    if any(isinstance(x.size, int) and x.size <= _MOST_COMPARED for x in (elements, test_elements)):
        return jnp.isin(elements, test_elements, invert=invert)
    ordered = jnp.sort(test_elements.ravel())
    # NaNs come last, but would mislead the bisection.
    boundaries = jnp.where(jnp.isnan(ordered), math.inf, ordered) if is_inexact(ordered.dtype) else ordered
    nearest = jnp.take(ordered, bucketize(elements, boundaries), mode="clip")
    return nearest != elements if invert else nearest == elements


kernel("aten.isin.Tensor_Scalar")(renamed(isin, test_element="test_elements"))
kernel("aten.isin.Scalar_Tensor")(renamed(isin, element="elements"))
