"""Attention of a few queries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.functions import (
    across_lanes,
    first_lanes,
    fma,
    lane_sum,
    larger,
    shuffle,
    smaller,
    where,
)
from exjax_kernels.native.language.kernel import LINE, ceil_div, round_up
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import fold_vectors, pieces, vectors
from exjax_kernels.native.layers.attention.attention_kernel import HIDDEN, AttentionKernel, HeadLayout, exponentiate
from exjax_kernels.native.layers.normalization import LOWEST_MAXIMUM, inverse_total

_BLOCK = 16  # values that stay in L1 while each head of a group takes them
_AHEAD = 32  # positions


class _GroupMember(NamedTuple):
    """One head of an item: its places in the arrays, and then in the scratch."""

    member: Int
    result: Pointer
    query: Pointer
    mask: Pointer | None
    maximum: Pointer  # of the scores; and later the factor that makes its weights add up to one
    sums: Pointer
    scores: Pointer


@dataclass(frozen=True)
class RowAttention(AttentionKernel):
    """For few queries, as in decoding. An item is one query in a group of heads that share their keys and values.

    It reads each of those from memory once, where it lies.
    """

    @property
    def group(self) -> int:
        """As many heads as leave an item for each thread."""
        sharing = math.gcd(self.query.heads // self.key.heads, self.query.heads // self.value.heads)
        most = max(1, self.heads * self.query.length // self.cpu.threads)
        return max(size for size in range(1, min(sharing, most) + 1) if sharing % size == 0)

    @property
    def items(self) -> int:
        return self.heads // self.group * self.query.length

    @property
    def sums_pitch(self) -> int:
        return round_up(self.value.width, LINE)

    @property
    def scores_pitch(self) -> int:
        return round_up(self.key.length, LINE)

    @property
    def scratch(self) -> ScratchLayout:
        group = self.group
        return ScratchLayout(maxima=(group, LINE), sums=(group, self.sums_pitch), scores=(group, self.scores_pitch))

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        number, position, lanes = item // self.query.length * self.group, item % self.query.length, self.cpu.lanes
        result, query, key, value, *mask = self.locate(number, [*results, *operands])
        first, stop = self.reach(self.spans(number, operands), position, position + 1)
        key, value, count = key + first * self.key.stride, value + first * self.value.stride, Int.of(stop - first)
        result, query = result + position * self.result.stride, query + position * self.query.stride
        segments = self.segments(number, operands)
        if self.mask:
            mask[0] += position * self.mask.stride + first

        def prefetch(array: Pointer, layout: HeadLayout, start: Index, size: int, head: _GroupMember) -> None:
            """Each head of the group asks for a share of the positions, since a burst of requests would stall."""
            share = ceil_div(size, self.group)
            top = start + head.member * share
            for row in loop(top, smaller(top + share, count)):
                for line in range(0, layout.width, 4 * LINE // array.dtype.itemsize):
                    (array + row * layout.stride).prefetch(line, level=1)

        def heads() -> Iterator[_GroupMember]:
            for member in loop(0, self.group):
                yield _GroupMember(
                    member,
                    result + member * self.result.pitch,
                    query + member * self.query.pitch,
                    mask[0] + member * self.mask.pitch if self.mask else None,
                    scratch.maxima + member * LINE,
                    scratch.sums + member * self.sums_pitch,
                    scratch.scores + member * self.scores_pitch,
                )

        for head in heads():
            prefetch(key, self.key, 0, _AHEAD, head)
            head.maximum[0] = LOWEST_MAXIMUM
            for at in loop(0, self.value.width, lanes):
                head.sums[at] = 0.0
        for at in loop(0, count, lanes):
            keys = [key + smaller(at + lane, count - 1) * self.key.stride for lane in range(lanes)]
            for head in heads():
                prefetch(key, self.key, at + _AHEAD, lanes, head)
                score = self.capped(self._dots(head.query, keys))
                if head.mask is not None:
                    score = self.masked(score, head.mask.load(at, self.inside(at, count)))
                if segments:
                    theirs = segments[1].load_ints(first + at, first_lanes(count - at))
                    score = where(theirs.equals(segments[0].splat_ints(position)), score, HIDDEN)
                head.scores[at] = score = where(Mask.of(first_lanes(count - at)), score, HIDDEN)
                head.maximum[0] = larger(score, head.maximum[0])
        for head in heads():
            prefetch(value, self.value, 0, _AHEAD, head)
            maximum = across_lanes(larger, head.maximum[0])
            total = lane_sum(exponentiate(head.scores, count, lanes, maximum, ceil_div(self.key.length, lanes)))
            head.maximum[0] = inverse_total(total, self.safe)
        for start in loop(0, count, _BLOCK):
            for head in heads():
                prefetch(value, self.value, start + _AHEAD, _BLOCK, head)
                for left, width in pieces(self.value.width, self.cpu.registers // 2 * lanes):
                    self._mix(head.scores, value + left, start, smaller(start + _BLOCK, count), width, head.sums + left)
        for head in heads():
            for column, inside in vectors(self.value.width):
                head.result.store(column, head.sums[column] * head.maximum[0], inside)

    def _dots(self, query: Pointer, keys: list[Pointer]) -> Vector:
        """A key's score in each lane."""

        def step(at: Index, mask: Mask | None, sums: list[Vector]) -> list[Vector]:
            scaled = query.load(at, mask) * self.scale
            return [fma(scaled, key.load(at, mask), total) for key, total in zip(keys, sums)]

        sums = fold_vectors(self.query.width, step, [Vector.of(0.0)] * len(keys))
        even, odd = (range(first, 2 * len(keys), 2) for first in (0, 1))
        while len(sums) > 1:  # each round adds neighbouring lanes, and packs two vectors into one
            sums = [shuffle(a, b, even) + shuffle(a, b, odd) for a, b in zip(sums[::2], sums[1::2])]
        return sums[0]

    def _mix(self, weights: Pointer, value: Pointer, start: Int, stop: Int, width: int, sums: Pointer) -> None:
        masks = {at: first_lanes(width - at) for at in range(0, width, self.cpu.lanes)}

        def step(row: Int, totals: list[Vector]) -> list[Vector]:
            weight, values = weights.splat(row), value + row * self.value.stride
            return [fma(weight, values.load(at, mask), total) for (at, mask), total in zip(masks.items(), totals)]

        for at, total in zip(masks, fold(start, stop, step, [0.0 if self.is_long else sums[at] for at in masks])):
            sums[at] = total + sums[at] if self.is_long else total
