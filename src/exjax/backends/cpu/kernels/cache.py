"""Writing to a generator's cache, if it is of bfloat16. XLA updates those of other types in place."""

import jax.numpy as jnp
from jax import Array

from exjax.backends.cpu.kernels.registries import logical, native
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.native.layers import cache as layers
from exjax_kernels.xla.nn.cache import check_fits


def _writes_whole_positions(node: Node) -> bool:
    cache, new = (node.args[name].tensor for name in ("cache", "new"))
    are_alike = cache.rank == new.rank == 4 and all(cache.shape[dim] == new.shape[dim] for dim in (0, 1, 3))
    return are_alike and cache.dtype == new.dtype == jnp.bfloat16


@native("exjax.update_cache", layout=logical, condition=_writes_whole_positions)
def update_cache(cache: Array, new: Array, start: Array, ctx: Context) -> Array:
    check_fits(cache, new, start, ctx)
    return layers.update_cache(ctx.machine, cache, new, start)
