"""The ops that exjax's own passes and frontends add to a graph to move elements about."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import index_dtype, promote
from exjax_kernels.registry import kernel


@kernel("exjax.reorder")
def reorder(self: Array) -> Array:
    """The evaluator gives every result the dim order of its type, and that is all there is to do."""
    return self


@kernel("exjax.cat")
def cat_in_order(tensors: Sequence[Array], dim: int, ctx: Context) -> Array:
    """`cat` of tensors that share a dim order. The evaluator treats it as pointwise, and leaves them in that order."""
    assert ctx.node
    return jnp.concatenate(promote(*tensors), ctx.node.output.tensor.dim_order.index(dim % tensors[0].ndim))


@kernel("exjax.positions")
def positions(self: Array) -> Array:
    """The flat index of each element."""
    return jnp.arange(self.size, dtype=index_dtype()).reshape(self.shape)
