"""The keys and values of some rows, and the record of which tokens they stand for.

A mask gives a value a weight of zero, which does not hide a NaN, so a row is cleared for each new prompt.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.model import Arrays, Model, Source

_COPIED_AT_ONCE = 32  # positions
# A chunk is padded if the tokens fill this much of it. Fewer are quicker in smaller chunks.
_WORTH_PADDING = 0.6


class Held(NamedTuple):
    """What one row holds."""

    tokens: Sequence[int] = ()
    source: bytes = b""
    source_length: int = 0
    written: int = 0  # from this position on, the row's arrays hold zeros

    def shared(self, tokens: Sequence[int], source: Source | None) -> int:
        """How many of these tokens, from the first on."""
        if self.source != (source.digest if source else b""):
            return 0
        if self.tokens == tokens[: len(self.tokens)]:  # the usual case, in one comparison
            return len(self.tokens)
        return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self.tokens, tokens)))


class Cache:
    """Calls write over the arrays. The state is set aside while one runs, so an interrupt leaves the cache empty."""

    def __init__(self, model: Model, rows: int) -> None:
        self.model, self.rows = model, rows
        self._state: tuple[Arrays, list[Held]] | None = None

    @property
    def held(self) -> list[Held]:
        return self._state[1] if self._state else [Held()] * self.rows

    def read(self, tokens: list[int], source: Source | None) -> tuple[Array, Array]:
        """The logits after the tokens, and the best next one. A cache of one row reads only what it lacks."""
        model, (arrays, [held]) = self.model, self._take()
        done, written = min(held.shared(tokens, source), len(tokens) - 1), held.written
        if source and source.digest != held.source:
            arrays, length = model.encode(source, arrays, written)
            held = Held((), source.digest, length)
        if done == 0 or done < len(held.tokens):
            arrays, done = self._rewind(arrays, done, written)
            written = held.source_length
        may_pad = True
        while True:
            size = _chunk(len(tokens) - done, model.chunks, may_pad)
            start = min(done, model.max_length - size)  # at the end of the cache, some tokens are read again
            chunk = tokens[start : start + size]
            padded = np.array([chunk + chunk[-1:] * (size - len(chunk))])
            logits, chosen, arrays = model.step(padded, [start], len(chunk) - 1, arrays, [held.source_length])
            written = max(written, start + size)
            if len(chunk) < size and np.isnan(np.asarray(logits)).any():  # which the padding may have caused
                arrays, done = self._rewind(arrays, start, written)
                may_pad = False
            elif (done := start + len(chunk)) == len(tokens):
                self._state = arrays, [held._replace(tokens=tokens.copy(), written=written)]
                return logits, chosen
            chosen.block_until_ready()  # so that an interrupt waits for one chunk at most

    def advance(self, rows: Sequence[list[int] | None]) -> tuple[Array, Array]:
        """Like `read`, for rows that each lack their last token. `None` stands for a row that rests."""
        arrays, held = self._take()
        start = [len(row.tokens) for row in held]
        if self.model.settings.aligned:
            start = [len(next(filter(None, rows))) - 1] * self.rows
        tokens = np.array([row[-1:] if row else [0] for row in rows])
        logits, chosen, arrays = self.model.step(tokens, start, 0, arrays, [row.source_length for row in held])
        kept = (row.copy() if row else old.tokens[:at] for row, old, at in zip(rows, held, start))
        held = [old._replace(tokens=new, written=max(old.written, at + 1)) for old, new, at in zip(held, kept, start)]
        self._state = arrays, held
        return logits, chosen

    def copy_row(self, row: int, other: Cache, other_row: int) -> None:
        (arrays, held), (given, offered) = self._take(), other._take()
        new, stale = offered[other_row], held[row].written
        counts = len(new.tokens), new.source_length
        copies = [
            [_copy(*pair, np.array([row, other_row, count, stale], np.int32)) for pair in zip(targets, sources)]
            for targets, sources, count in zip(arrays, given, counts)
        ]
        new = new._replace(written=max(counts))
        self._state, other._state = (Arrays(*copies), [*held[:row], new, *held[row + 1 :]]), (given, offered)

    def forget(self, first_row: int) -> None:
        """Rows that hold nothing cost nothing to attend to."""
        if self._state:
            arrays, held = self._state
            self._state = arrays, held[:first_row] + [Held(written=old.written) for old in held[first_row:]]

    def __copy__(self) -> Cache:
        copy = Cache(self.model, self.rows)
        copy._state = self._state and (jax.tree.map(jnp.copy, self._state[0]), self._state[1])
        return copy

    def _rewind(self, arrays: Arrays, count: int, written: int) -> tuple[Arrays, int]:
        """Clears all but the first `count` positions, and says how many it has kept.

        A NaN reaches back to the tokens that were read in one call with it, and so to the last that is kept, if to any.
        """
        arrays, is_finite = self.model.clear(arrays, count, written)
        if count == 0 or is_finite:
            return arrays, count
        return self.model.clear(arrays, 0, count)[0], 0

    def _take(self) -> tuple[Arrays, list[Held]]:
        state, self._state = self._state, None
        return state or (self.model.zeros(self.rows), self.held)


def _chunk(count: int, sizes: Sequence[int], may_pad: bool) -> int:
    """The size to read next, of `count` tokens."""
    if not may_pad or len(sizes) == 1:
        return max(size for size in sizes if count >= size)
    return max(size for size in sizes if count >= (size * _WORTH_PADDING if size > sizes[1] else min(size, 2)))


@partial(jax.jit, donate_argnums=0)
def _copy(target: Array, source: Array, numbers: Array) -> Array:
    """The first `count` positions of a row, and zeros over the `stale` ones, at the cost of the filled part."""
    (row, source_row, count, stale), zero = numbers, np.int32(0)
    _, heads, length, width = source.shape
    size = min(_COPIED_AT_ONCE, length)

    def step(block: Any, target: Array) -> Array:
        at = jnp.minimum(block * size, length - size)
        part = lax.dynamic_slice(source, (source_row, zero, at, zero), (1, heads, size, width))
        part = jnp.where(at + np.arange(size)[:, None] < count, part, 0)
        return lax.dynamic_update_slice(target, part, (row, zero, at, zero))

    stop = jnp.minimum(jnp.maximum(count, stale), length)
    return lax.fori_loop(zero, -(-stop // size), step, target)
