"""What a generator runs on the device: the model's methods, with the work around them, and the care of its arrays.

Numbers come in one array, since that is quicker to send than several. The care takes one array at a time, so that
all layers share one small piece of code.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.sampling import best

# A call costs about a millisecond in the host and in waking XLA's threads, so one call can make this many tokens.
LONGEST_RUN = 16
MOST_END_TOKENS = 8  # that a run looks for
NO_TOKEN = -1
_BLOCK = 32  # positions that are cleared or copied at once


class Numbers(NamedTuple):
    """What a call is told of each row. A row that `rests` keeps its state."""

    start: Any
    source_length: Any
    last: Any  # the index of the token whose logits are wanted
    rests: Any = False
    moves: Any = True  # whether its position goes up in a run
    count: Any = 1  # the most tokens that a run makes

    def packed(self, tokens: np.ndarray, end_tokens: Collection[int] = ()) -> np.ndarray:
        ends = [*end_tokens, *[NO_TOKEN] * (MOST_END_TOKENS - len(end_tokens))]
        packed = np.empty((len(tokens), len(self) + len(ends) + tokens.shape[1]), np.int32)
        for column, values in enumerate(self):
            packed[:, column] = values
        packed[:, len(self) : -tokens.shape[1]], packed[:, -tokens.shape[1] :] = ends, tokens
        return packed


class _Run(NamedTuple):
    made: Any
    best: Any  # a column for each token that has been made
    start: Any
    tokens: Any
    results: Any


def step(
    forward: Callable[..., Any], packed: Array, cache: list[Array], state: list[Array], source: list[Array]
) -> list[Array]:
    """Gives the logits, the best tokens as [rows, some], the cache and the state.

    After a single token, it goes on with each best one until it has made `count`, or any row has made an end token.
    """
    columns, ends, tokens = jnp.split(packed, np.cumsum([len(Numbers._fields), MOST_END_TOKENS]), 1)
    numbers = Numbers(*columns.T)
    rests = numbers.rests != 0

    @jax.jit  # so that it is traced once, for both its shapes and the loop
    def read(tokens: Array, start: Array, cache: list[Array], state: list[Array]) -> tuple[Any, ...]:
        further: dict[str, Any] = {"source": source, "source_length": numbers.source_length} if source else {}
        further |= {"state": state} if state else {}
        logits, cache, *rest = forward(input_ids=tokens, start=start, last=numbers.last[:1], cache=cache, **further)
        updated = list(rest[0]) if state else []
        if len(tokens) > 1:
            updated = [
                jnp.where(rests.reshape(-1, *[1] * (old.ndim - 1)), old, new) for old, new in zip(state, updated)
            ]
        return logits, list(cache), updated

    def goes_on(run: _Run) -> Array:
        has_ended = ((run.tokens == ends).any(1) & ~rests).any()
        return (run.made == 0) | ((run.made < numbers.count[0]) & ~has_ended)

    def extend(run: _Run) -> _Run:
        results = read(run.tokens, run.start, *run.results[1:])
        tokens = jnp.where(rests, run.tokens[:, 0], best(results[0]))
        return _Run(
            run.made + 1, run.best.at[:, run.made].set(tokens), run.start + numbers.moves, tokens[:, None], results
        )

    if tokens.shape[1] > 1:
        logits, cache, state = read(tokens, numbers.start, cache, state)
        return [logits, best(logits)[:, None], *cache, *state]
    logits = jnp.zeros_like(read.eval_shape(tokens, numbers.start, cache, state)[0])
    none = jnp.full((len(tokens), LONGEST_RUN), NO_TOKEN, np.int32)
    run = lax.while_loop(goes_on, extend, _Run(np.int32(0), none, numbers.start, tokens, (logits, cache, state)))
    logits, cache, state = run.results
    return [logits, run.best, *cache, *state]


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
