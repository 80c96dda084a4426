"""The record of which tokens a row of a cache stands for, and of where it can go on from."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from exjax.generation.model import Capacity, Outputs, Source


class Snapshot(NamedTuple):
    """A copy of one row's state after so many `tokens`. Nothing writes to it, so rows and generators share it."""

    tokens: int
    state: list[Array]
    outputs: Outputs | None = None


class Held(NamedTuple):
    """Keys and values can be cut off anywhere. A state cannot be rewound, so it serves only where it was kept."""

    tokens: Sequence[int] = ()
    source: bytes = b""
    source_length: int = 0
    written: int = 0  # from this position on, the row's keys and values are zeros
    state_at: int | None = None  # how many tokens the row's state has read, if the model has one
    snapshots: Sequence[Snapshot] = ()

    def shared(self, tokens: Sequence[int], source: Source | None) -> int:
        """How many of these tokens, from the first on."""
        if self.source != (source.digest if source else b""):
            return 0
        if self.tokens == tokens[: len(self.tokens)]:  # the usual case, in one comparison
            return len(self.tokens)
        return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self.tokens, tokens)))

    def reusable(self, tokens: Sequence[int], source: Source | None) -> int:
        """How many of these tokens need not be read again. The last one must, unless its outputs were kept."""
        shared = self.shared(tokens, source)
        before_last = min(shared, len(tokens) - 1)
        if self.state_at is None:
            return before_last
        kept = [kept.tokens for kept in self.snapshots if kept.tokens <= (shared if kept.outputs else before_last)]
        return max([0, *kept, self.state_at if self.state_at <= before_last else 0])

    def lacks_only_last(self, tokens: Sequence[int], source: Source | None) -> bool:
        """As at each token of an answer."""
        count = len(tokens) - 1
        return 0 < count == len(self.tokens) == self.shared(tokens, source) and self.state_at in (None, count)

    def after_unknown_token(self) -> Held:
        """A state that is past the `tokens` serves no prompt."""
        return self if self.state_at is None else self._replace(state_at=self.state_at + 1)

    def within(self, capacity: Capacity) -> Held:
        """What is left in arrays of that capacity."""
        if self.source_length > capacity.source:
            return self.forgotten()
        return self._replace(tokens=self.tokens[: capacity.own])

    def forgotten(self) -> Held:
        return Held(written=self.written)
