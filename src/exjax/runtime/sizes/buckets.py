"""The sizes that a dynamic dim is padded up to."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exjax_ir.errors import InputError

# Sizes for every padded dim; or by an input's name, for its padded dims or for each by its number.
Buckets = Sequence[int] | Mapping[str, Sequence[int] | Mapping[int, Sequence[int]]]

# How far `warm_up` goes along a dim that the export does not bound. A bound past the second counts as none.
_USUAL_LIMIT, _USUAL_BATCH, _NO_BOUND = 512, 64, 2**24


@dataclass(frozen=True)
class Ladder:
    """The buckets of one symbol: those `chosen`, and beyond them powers of two.

    A `fine` one has three more steps in each of its last four doublings, where padding would cost most.
    """

    lower: int
    upper: int | None
    chosen: tuple[int, ...] = ()
    is_batch: bool = False
    fine: bool = False

    def from_size(self, least: int) -> Iterator[int]:
        last = max(self.chosen, default=0)
        sizes = itertools.chain(self.chosen, (size for size in self._default() if size > last))
        return (size for size in sizes if size >= max(least, self.lower))

    def to_warm_up(self) -> list[int]:
        sizes = list(itertools.takewhile(lambda size: size <= self._top, self.from_size(1)))
        return list(self.chosen) or sizes or [next(self.from_size(1))]

    @property
    def _top(self) -> int:
        if self.upper is not None and self.upper <= _NO_BOUND:
            return self.upper
        return _USUAL_BATCH if self.is_batch else _USUAL_LIMIT

    def _default(self) -> Iterator[int]:
        size = 1 if self.is_batch else 8
        while self.upper is None or size < self.upper:
            yield size
            power = 1 << size.bit_length() - 1
            size += max(power // 4, min(power, 16)) if self.fine and 16 * size >= self._top else power
        yield self.upper


def checked_sizes(sizes: Any) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str | Mapping) else []
    if not listed or not all(
        isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in listed
    ):
        raise InputError(
            f"buckets= takes sizes from 1 up, such as [32, 128], or a dict of them by input, not {sizes!r}"
        )
    return sorted(set(map(int, listed)))
