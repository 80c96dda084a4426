"""The keys and values of some rows, and the record of which tokens they stand for."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax._support.memory import require_memory
from exjax.generation.model import Arrays, Model, Source

_COPIED_AT_ONCE = 32  # positions
# A chunk is padded if the tokens fill this much of it. Fewer are quicker in smaller chunks.
_WORTH_PADDING = 0.6


class Held(NamedTuple):
    """What one row holds."""

    tokens: Sequence[int] = ()
    source: bytes = b""
    source_length: int = 0

    def shared(self, tokens: Sequence[int], source: Source | None) -> int:
        """How many of these tokens, from the first on."""
        if self.source != (source.digest if source else b""):
            return 0
        if self.tokens == tokens[: len(self.tokens)]:  # the usual case, in one comparison
            return len(self.tokens)
        return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self.tokens, tokens)))


def row_bytes(model: Model) -> int:
    return sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in jax.tree.leaves(model.shapes(1)))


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
        done = min(held.shared(tokens, source), len(tokens) - 1)
        if source and source.digest != held.source:
            arrays, length = model.encode(source, arrays)
            held = Held((), source.digest, length)
        while True:
            size = _chunk(len(tokens) - done, model.chunks)
            start = min(done, model.max_length - size)  # at the end of the cache, some tokens are read again
            chunk = tokens[start : start + size]
            padded = np.array([chunk + chunk[-1:] * (size - len(chunk))])
            logits, chosen, arrays = model.step(padded, [start], len(chunk) - 1, arrays, [held.source_length])
            if (done := start + len(chunk)) == len(tokens):
                self._state = arrays, [held._replace(tokens=tokens.copy())]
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
        self._state = arrays, [old._replace(tokens=tokens) for old, tokens in zip(held, kept)]
        return logits, chosen

    def copy_row(self, row: int, other: Cache, other_row: int) -> None:
        (arrays, held), (given, offered) = self._take(), other._take()
        new = offered[other_row]
        copies = [
            [_copy(*pair, np.array([row, other_row, count], np.int32)) for pair in zip(targets, sources)]
            for targets, sources, count in zip(arrays, given, [len(new.tokens), new.source_length])
        ]
        self._state, other._state = (Arrays(*copies), [*held[:row], new, *held[row + 1 :]]), (given, offered)

    def forget(self, first_row: int) -> None:
        """Rows that hold nothing cost nothing to attend to."""
        if self._state:
            self._state = self._state[0], self.held[:first_row] + [Held()] * (self.rows - first_row)

    def __copy__(self) -> Cache:
        copy = Cache(self.model, self.rows)
        copy._state = self._state and (jax.tree.map(jnp.copy, self._state[0]), self._state[1])
        return copy

    def _take(self) -> tuple[Arrays, list[Held]]:
        state, self._state = self._state, None
        if state:
            return state
        if self.model.options.target.platform == "cpu":
            require_memory(
                self.rows * row_bytes(self.model), f"a cache of {self.rows} × {self.model.max_length} tokens"
            )
        shapes, sharding = self.model.shapes(self.rows), self.model.options.sharding
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=sharding), shapes), self.held


def _chunk(count: int, sizes: Sequence[int]) -> int:
    """The size to read next, of `count` tokens."""
    return max(size for size in sizes if count >= (size * _WORTH_PADDING if size > sizes[1] else min(size, 2)))


@partial(jax.jit, donate_argnums=0)
def _copy(target: Array, source: Array, numbers: Array) -> Array:
    """The first positions of a row, so that the cost is that of the filled part."""
    (row, source_row, count), zero = numbers, np.int32(0)
    sizes = 1, source.shape[1], min(_COPIED_AT_ONCE, source.shape[2]), source.shape[3]

    def step(block: Any, target: Array) -> Array:
        part = lax.dynamic_slice(source, (source_row, zero, block * sizes[2], zero), sizes)
        return lax.dynamic_update_slice(target, part, (row, zero, block * sizes[2], zero))

    return lax.fori_loop(zero, -(-count // sizes[2]), step, target)
