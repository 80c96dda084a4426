"""What a generator runs on the device: the model's methods, with the work around them, and the care of its arrays.

Numbers come in one array, since that is quicker to send than several. A copy takes one array at a time, so that all
layers share one small piece of code for each pair of capacities.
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


class _Results(NamedTuple):
    logits: Any
    cache: list[Array]
    state: list[Array]


class _Run(NamedTuple):
    """It has `made` so many tokens, which are the first columns of `best`. `tokens` are the next to read."""

    made: Any
    best: Array
    tokens: Array
    results: _Results


def step(
    forward: Callable[..., Any], packed: Array, cache: list[Array], state: list[Array], source: list[Array]
) -> list[Array]:
    """Gives the logits, the best tokens as [rows, some], the cache and the state. A single token begins a run."""
    columns, end_tokens, tokens = jnp.split(packed, np.cumsum([len(Numbers._fields), MOST_END_TOKENS]), 1)
    numbers = Numbers(*columns.T)

    @jax.jit  # so that a run traces it once, for both its shapes and its loop
    def read(tokens: Array, start: Array, cache: list[Array], state: list[Array]) -> _Results:
        further: dict[str, Any] = {"source": source, "source_length": numbers.source_length} if source else {}
        further |= {"state": state} if state else {}
        logits, cache, *updated = forward(input_ids=tokens, start=start, last=numbers.last[:1], cache=cache, **further)
        kept = [_unless(numbers.rests, old, new) for old, new in zip(state, *updated)] if state else []
        return _Results(logits, list(cache), kept)

    if tokens.shape[1] > 1:
        results = read(tokens, numbers.start, cache, state)
        chosen = best(results.logits)[:, None]
    else:
        logits = jnp.zeros_like(read.eval_shape(tokens, numbers.start, cache, state).logits)
        _, chosen, _, results = _run(read, numbers, end_tokens, tokens, _Results(logits, cache, state))
    return [results.logits, chosen, *results.cache, *results.state]


def _run(read: Callable[..., _Results], numbers: Numbers, end_tokens: Array, tokens: Array, given: _Results) -> _Run:
    """Reads each best token in turn, until it has made `count` of them or any row has made an end token."""

    def goes_on(run: _Run) -> Array:
        has_ended = ((run.tokens == end_tokens).any(1) & (numbers.rests == 0)).any()
        return (run.made == 0) | ((run.made < numbers.count[0]) & ~has_ended)

    def extend(run: _Run) -> _Run:
        results = read(run.tokens, numbers.start + run.made * numbers.moves, run.results.cache, run.results.state)
        chosen = _unless(numbers.rests, run.tokens[:, 0], best(results.logits))
        return _Run(run.made + 1, run.best.at[:, run.made].set(chosen), chosen[:, None], results)

    nothing = jnp.full((len(tokens), LONGEST_RUN), NO_TOKEN, np.int32)
    return lax.while_loop(goes_on, extend, _Run(np.int32(0), nothing, tokens, given))


def _unless(rests: Array, old: Array, new: Array) -> Array:
    """The `new` rows, but for those that rest. A row that is alone never does."""
    return new if len(new) == 1 else jnp.where(rests.reshape(-1, *[1] * (new.ndim - 1)) != 0, old, new)


def encode(encoder: Callable[..., Any], source: Array, length: Array, cache: list[Array]) -> list[Array]:
    """Writes the keys and values of the source to `cache`, with those of its padding."""
    results = encoder(source=source, length=length)
    return [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(cache, results)]


def clear(bounds: Array, arrays: list[Array]) -> list[Array]:
    """Gives whether the position before `bounds` is finite, and the arrays with zeros from one bound to the other."""
    start, stop = bounds
    arrays = _rewritten(arrays, np.int32(0), start, stop, lambda at, old: jnp.where(at[:, None] < start, old, 0))
    last = [lax.dynamic_index_in_dim(array, jnp.maximum(start - 1, 0), 2).ravel() for array in arrays]
    return [jnp.isfinite(jnp.concatenate(last)).all(), *arrays]


def copy_positions(numbers: Array, array: Array, other: Array) -> list[Array]:
    """Gives a row of the array the first `count` positions of a row of the other, and zeros over its `stale` ones."""
    (row, other_row, count, stale), other = numbers, _bits(other)

    def copied(at: Array, old: Array) -> Array:
        return jnp.where(at[:, None] < count, other[other_row, :, at].swapaxes(0, 1)[None], 0)

    return _rewritten([array], row, np.int32(0), jnp.maximum(count, stale), copied)


def copy_state(numbers: Array, array: Array, other: Array) -> list[Array]:
    row, other_row, _, _ = numbers
    return [lax.dynamic_update_index_in_dim(array, other[other_row], row, 0)]


@partial(jax.jit, static_argnums=1)
def resized(array: Array, capacity: int) -> Array:
    """Cut off, or filled up with zeros."""
    same = 0, 0, 0
    return lax.pad(array, np.zeros((), array.dtype), [same, same, (0, capacity - array.shape[2], 0), same])


def _rewritten(arrays: list[Array], row: Any, start: Any, stop: Array, new: Callable[..., Array]) -> list[Array]:
    """With `new(positions, old values)` in a row, at the cost of the blocks that reach from `start` to `stop`."""
    capacity = arrays[0].shape[2]
    size, zero = min(_BLOCK, capacity), np.int32(0)

    def rewrite(block: Array, arrays: list[Array]) -> list[Array]:
        at = jnp.minimum(start + block * size, capacity - size)
        corner, positions = (row, zero, at, zero), at + np.arange(size, dtype=np.int32)
        parts = [lax.dynamic_slice(array, corner, (1, array.shape[1], size, array.shape[3])) for array in arrays]
        return [lax.dynamic_update_slice(array, new(positions, part), corner) for array, part in zip(arrays, parts)]

    blocks = -((start - jnp.minimum(stop, capacity)) // size)
    rewritten = lax.fori_loop(zero, blocks, rewrite, [*map(_bits, arrays)])
    return [bits.view(array.dtype) for bits, array in zip(rewritten, arrays)]


def _bits(array: Array) -> Array:
    """On a CPU, XLA would widen a whole array of bfloat16 to write each block of it."""
    return array.view(np.uint16) if array.dtype == jnp.bfloat16 else array
