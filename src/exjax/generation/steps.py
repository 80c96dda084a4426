"""What a generator runs on the device: the model's methods, with the work that is compiled around them.

Numbers come in one array, since that is quicker to send than several.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.sampling import best

_CLEARED_AT_ONCE = 32  # positions


def step(forward: Callable[..., Any], numbers: Array, cache: list[Array], source: list[Array]) -> list[Array]:
    """Gives the logits, the best tokens and the cache.

    A row of `numbers` has the first position, the source's length, the index of the wanted logits, and the tokens.
    """
    start, source_length, last, tokens = numbers[:, 0], numbers[:, 1], numbers[0, 2:3], numbers[:, 3:]
    encoded = {"source": source, "source_length": source_length} if source else {}
    logits, cache = forward(input_ids=tokens, start=start, last=last, cache=cache, **encoded)
    return [logits, best(logits), *cache]


def encode(encoder: Callable[..., Any], source: Array, bounds: Array, cache: list[Array]) -> list[Array]:
    """Writes the keys and values of the source to `cache`, and clears `bounds`, which start at the source's length."""
    results = encoder(source=source, length=bounds[:1])
    written = [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(cache, results)]
    return _cleared(written, bounds[0], bounds[1])


def clear(bounds: Array, cache: list[Array]) -> list[Array]:
    """Gives whether the position before `bounds` is finite, and the cache with the positions in them cleared."""
    cleared = _cleared(cache, bounds[0], bounds[1])
    last = [lax.dynamic_index_in_dim(array, jnp.maximum(bounds[0] - 1, 0), 2).ravel() for array in cleared]
    return [jnp.isfinite(jnp.concatenate(last)).all(), *cleared]


def _cleared(arrays: Sequence[Array], start: Array, stop: Array) -> list[Array]:
    """With zeros from `start` to `stop` at least, at the cost of those positions."""
    length = arrays[0].shape[2]
    size = min(_CLEARED_AT_ONCE, length)

    def clear_block(block: Array, arrays: list[Array]) -> list[Array]:
        at = jnp.minimum(start + block * size, length - size)
        is_kept = at + np.arange(size)[:, None] < start
        parts = [jnp.where(is_kept, lax.dynamic_slice_in_dim(array, at, size, 2), 0) for array in arrays]
        return [lax.dynamic_update_slice_in_dim(array, part, at, 2) for array, part in zip(arrays, parts)]

    count = jnp.minimum(stop, length) - start
    return lax.fori_loop(np.int32(0), -(-count // size), clear_block, list(arrays))
