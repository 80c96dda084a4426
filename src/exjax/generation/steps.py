"""The model's methods as a generator runs them on the device, with the work around them.

Numbers come in one array, since that is quicker to send than several. Tokens come apart from them, since they may be
on the device already.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.sampling import best

# On a CPU, a call costs about a millisecond in the host and in waking XLA's threads, so one makes this many tokens.
LONGEST_RUN = 16
MOST_END_TOKENS = 8  # that a run looks for
NO_TOKEN = -1


class Numbers(NamedTuple):
    """What a call is told of each row. A row that `rests` keeps its state, and reads the token 0."""

    start: Any
    source_length: Any
    last: Any  # the index of the token whose logits are wanted
    rests: Any = False
    moves: Any = True  # whether its position goes up in a run
    count: Any = 1  # the most tokens that a run makes

    def packed(self, rows: int, end_tokens: Collection[int] = ()) -> np.ndarray:
        packed = np.full((rows, len(self) + MOST_END_TOKENS), NO_TOKEN, np.int32)
        for column, values in enumerate([*self, *end_tokens]):
            packed[:, column] = values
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
    forward: Callable[..., Any],
    tokens: Array,
    packed: Array,
    cache: list[Array],
    state: list[Array],
    source: list[Array],
) -> list[Array]:
    """Gives the logits, the best tokens as [rows, 1], the cache and the state."""
    numbers, _ = _unpacked(packed)
    results = _read(forward, numbers, source, tokens, numbers.start, cache, state)
    return [results.logits, best(results.logits)[:, None], *results.cache, *results.state]


def run(
    forward: Callable[..., Any],
    tokens: Array,
    packed: Array,
    cache: list[Array],
    state: list[Array],
    source: list[Array],
) -> list[Array]:
    """A `step` for one token that goes on with the best ones, until it has `count` or any row has an end token."""
    numbers, end_tokens = _unpacked(packed)
    read = jax.jit(partial(_read, forward, numbers, source))  # so that it is traced once, for its shapes and the loop

    def goes_on(run: _Run) -> Array:
        has_ended = ((run.tokens == end_tokens).any(1) & (numbers.rests == 0)).any()
        return (run.made == 0) | ((run.made < numbers.count[0]) & ~has_ended)

    def extend(run: _Run) -> _Run:
        results = read(run.tokens, numbers.start + run.made * numbers.moves, run.results.cache, run.results.state)
        chosen = best(results.logits)
        return _Run(run.made + 1, run.best.at[:, run.made].set(chosen), chosen[:, None], results)

    nothing = jnp.full((len(tokens), LONGEST_RUN), NO_TOKEN, np.int32)
    given = _Results(jnp.zeros_like(read.eval_shape(tokens, numbers.start, cache, state).logits), cache, state)
    _, chosen, _, results = lax.while_loop(goes_on, extend, _Run(np.int32(0), nothing, tokens, given))
    return [results.logits, chosen, *results.cache, *results.state]


def encode(encoder: Callable[..., Any], source: Array, length: Array, cache: list[Array]) -> list[Array]:
    """Writes the keys and values of the source to `cache`, with those of its padding."""
    results = encoder(source=source, length=length)
    return [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(cache, results)]


def _unpacked(packed: Array) -> tuple[Numbers, Array]:
    """With each row's end tokens."""
    columns, end_tokens = jnp.split(packed, [len(Numbers._fields)], 1)
    return Numbers(*columns.T), end_tokens


def _read(
    forward: Callable[..., Any],
    numbers: Numbers,
    source: list[Array],
    tokens: Array,
    start: Array,
    cache: list[Array],
    state: list[Array],
) -> _Results:
    further: dict[str, Any] = {"source": source, "source_length": numbers.source_length} if source else {}
    further |= {"state": state} if state else {}
    tokens = _unless(numbers.rests, 0, tokens)
    logits, cache, *updated = forward(input_ids=tokens, start=start, last=numbers.last[:1], cache=cache, **further)
    kept = [_unless(numbers.rests, old, new) for old, new in zip(state, *updated)] if state else []
    return _Results(logits, list(cache), kept)


def _unless(rests: Array, old: Array | int, new: Array) -> Array:
    """The `new` rows, but for those that rest. A row that is alone never does."""
    return new if len(new) == 1 else jnp.where(rests.reshape(-1, *[1] * (new.ndim - 1)) != 0, old, new)
