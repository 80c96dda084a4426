"""What a generator runs on the device: the model's methods, with the work around them, and the care of its arrays.

Numbers come in one array, since that is quicker to send than several. The care takes one array at a time, so that
all layers share one small piece of code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.sampling import best

NUMBERS_BEFORE_TOKENS = 4
_BLOCK = 32  # positions that are cleared or copied at once


def step(
    forward: Callable[..., Any], numbers: Array, cache: list[Array], state: list[Array], source: list[Array]
) -> list[Array]:
    """Gives the logits, the best tokens, the cache and the state.

    A row of `numbers` has the first position, the source's length, the index of the wanted logits, whether the row
    rests, and the tokens. A row that rests keeps its state.
    """
    start, source_length, last, rests = numbers[:, 0], numbers[:, 1], numbers[0, 2:3], numbers[:, 3] != 0
    further = ({"state": state} if state else {}) | (
        {"source": source, "source_length": source_length} if source else {}
    )
    tokens = numbers[:, NUMBERS_BEFORE_TOKENS:]
    logits, cache, *rest = forward(input_ids=tokens, start=start, last=last, cache=cache, **further)
    updated = rest[0] if state else []
    if len(numbers) > 1:
        updated = [jnp.where(rests.reshape(-1, *[1] * (old.ndim - 1)), old, new) for old, new in zip(state, updated)]
    return [logits, best(logits), *cache, *updated]


def encode(encoder: Callable[..., Any], source: Array, length: Array, cache: list[Array]) -> list[Array]:
    """Writes the keys and values of the source to `cache`, with those of its padding."""
    results = encoder(source=source, length=length)
    return [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(cache, results)]


def clear(bounds: Array, array: Array) -> list[Array]:
    """Gives the array with zeros in the positions from one bound to the other, and whether the one before is finite."""
    start, stop = bounds

    def zeros(at: Array, part: Array) -> Array:
        return jnp.where(at[:, None] < start, part, 0)

    array = _rewritten(array, np.int32(0), start, stop, zeros)
    return [array, jnp.isfinite(lax.dynamic_index_in_dim(array, jnp.maximum(start - 1, 0), 2)).all()]


def copy_positions(numbers: Array, array: Array, other: Array) -> list[Array]:
    """Gives a row of the array the first `count` positions of a row of the other, and zeros over its `stale` ones."""
    row, other_row, count, stale = numbers

    def copied(at: Array, part: Array) -> Array:
        return jnp.where(at[:, None] < count, other[other_row, :, at].swapaxes(0, 1)[None], 0)

    return [_rewritten(array, row, np.int32(0), jnp.maximum(count, stale), copied)]


def copy_state(numbers: Array, array: Array, other: Array) -> list[Array]:
    row, other_row, _, _ = numbers
    return [lax.dynamic_update_index_in_dim(array, other[other_row], row, 0)]


@partial(jax.jit, static_argnums=1)
def resized(array: Array, capacity: int) -> Array:
    """Cut off, or filled up with zeros."""
    same = 0, 0, 0
    return lax.pad(array, np.zeros((), array.dtype), [same, same, (0, capacity - array.shape[2], 0), same])


def _rewritten(array: Array, row: Any, start: Any, stop: Array, new: Callable[[Array, Array], Array]) -> Array:
    """With `new(positions, old values)` in a row, at the cost of the blocks that reach from `start` to `stop`."""
    _, heads, capacity, width = array.shape
    size, zero = min(_BLOCK, capacity), np.int32(0)

    def rewrite(block: Array, array: Array) -> Array:
        at = jnp.minimum(start + block * size, capacity - size)
        part = lax.dynamic_slice(array, (row, zero, at, zero), (1, heads, size, width))
        return lax.dynamic_update_slice(array, new(at + np.arange(size, dtype=np.int32), part), (row, zero, at, zero))

    return lax.fori_loop(zero, -((start - jnp.minimum(stop, capacity)) // size), rewrite, array)
