"""Attention of a few queries."""

from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.attention.base import HIDDEN, LOWEST_PEAK, Attention, exponentiate, reciprocal
from exjax_kernels.native.control import fold
from exjax_kernels.native.functions import (
    across_lanes,
    first_lanes,
    fma,
    lane_sum,
    larger,
    shuffle,
    smaller,
    where,
)
from exjax_kernels.native.kernel import round_up
from exjax_kernels.native.language import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.sweeps import fold_vectors, pieces


@dataclass(frozen=True)
class RowAttention(Attention):
    """For few queries, as in decoding. An item is one query, and reads each key and value once, where it lies."""

    @property
    def items(self) -> int:
        return self.heads * self.query.length

    @property
    def scratch(self) -> int:
        return round_up(self.key.length, self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        result, query, key, value, *mask = self.locate(item // self.query.length, [*results, *operands])
        position, lanes, scores = item % self.query.length, self.cpu.lanes, scratch
        first, stop = self.reach(self.spans(item // self.query.length, operands), position, position + 1)
        key, value, count = key + first * self.key.stride, value + first * self.value.stride, Int.of(stop - first)
        if self.mask:
            mask[0] += position * self.mask.stride + first
            count = self.visible(mask[0], 1, count)

        def score(at: Int, peak: Vector) -> Vector:
            keys = [key + smaller(at + lane, count - 1) * self.key.stride for lane in range(lanes)]
            vector = self.capped(self._dots(query + position * self.query.stride, keys))
            vector = self.masked(vector, mask[0].load(at, self.inside(at, count))) if mask else vector
            scores[at] = vector = where(Mask.of(first_lanes(count - at)), vector, HIDDEN)
            return larger(vector, peak)

        peak = across_lanes(larger, fold(0, count, score, LOWEST_PEAK, lanes))
        factor = reciprocal(lane_sum(exponentiate(scores, count, lanes, peak)), self.safe)
        for start, width in pieces(self.value.width, self.cpu.registers // 2 * lanes):
            self._mix(scores, value + start, count, width, factor, result + position * self.result.stride + start)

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

    def _mix(self, weights: Pointer, value: Pointer, count: Int, width: int, factor: Vector, result: Pointer) -> None:
        masks = {at: first_lanes(width - at) for at in range(0, width, self.cpu.lanes)}

        def step(row: Int, sums: list[Vector]) -> list[Vector]:
            weight, values = weights.splat(row), value + row * self.value.stride
            return [fma(weight, values.load(at, mask), total) for (at, mask), total in zip(masks.items(), sums)]

        for (at, mask), total in zip(masks.items(), fold(0, count, step, [0.0] * len(masks))):
            result.store(at, total * factor, mask)
