"""Working through a large intermediate a block at a time, since XLA may hold all of one, above all for a gradient."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

_BLOCK = 2**22  # elements


def fits_a_block(size: int) -> bool:
    """A symbolic size may be anything, so it does not."""
    return isinstance(size, int) and size <= _BLOCK


def map_in_blocks(function: Callable[[Any], Any], items: Any, item_size: int) -> Any:
    """As `jax.vmap(function)(items)`, where `function` makes `item_size` elements on its way to a smaller result.

    Work that fits one block has no loop. A gradient computes each block again, and so keeps none.
    """
    size = jax.tree.leaves(items)[0].shape[0] * item_size
    if fits_a_block(size):
        return jax.vmap(function)(items)
    batch_size = max(_BLOCK // item_size, 1) if isinstance(size, int) else None
    return lax.map(jax.checkpoint(function, prevent_cse=False), items, batch_size=batch_size)
