"""The ops that exjax's own passes and frontends add to a graph to move elements about."""

import jax.numpy as jnp
from jax import Array

from exjax_kernels.dtypes import index_dtype
from exjax_kernels.registry import kernel


@kernel("exjax.reorder")
def reorder(self: Array) -> Array:
    """The evaluator gives every result the layout of its type, and that is all there is to do."""
    return self


@kernel("exjax.positions")
def positions(self: Array) -> Array:
    """The flat index of each element."""
    return jnp.arange(self.size, dtype=index_dtype()).reshape(self.shape)
