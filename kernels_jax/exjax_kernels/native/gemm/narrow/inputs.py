"""The rows of a narrow product's input, rounded to integers in a thread's scratch."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from exjax_kernels.native.gemm.narrow.arithmetic import Arithmetic
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import across_lanes, first_lanes, fma, lane_sum, larger, shuffle
from exjax_kernels.native.language.kernel import LINE, ceil_div, round_up
from exjax_kernels.native.language.sweeps import pieces
from exjax_kernels.native.language.values import Index, Ints, Pointer, Vector
from exjax_kernels.xla.quantized.narrow import LEAST_RANGE, MOST_STEPS


@dataclass(frozen=True)
class Inputs:
    """A row of `depth` floats comes in spans, each with a step of its own, and zeros fill the last.

    In scratch, it is each digit's integers, and then each span's step and sum. Without `bits`, it is only floats.
    """

    arithmetic: Arithmetic
    depth: int
    span: int
    bits: int | None

    @property
    def spans(self) -> int:
        return ceil_div(self.depth, self.span)

    @property
    def digit_floats(self) -> int:
        return self.spans * self.span // self.arithmetic.per_step

    @property
    def row_floats(self) -> int:
        """An odd number of lines, so that the rows of a tile fall in different sets of the cache."""
        size = self.arithmetic.digits * self.digit_floats + 2 * self.spans
        return round_up(size + LINE, 2 * LINE) - LINE

    @property
    def are_copied(self) -> bool:
        return bool(not self.arithmetic.in_float32 or self.depth % self.span)

    def terms(self, row: Pointer, span: Index) -> Pointer:
        """The step, and after it the sum."""
        return row + (self.arithmetic.digits * self.digit_floats + 2 * span)

    def read(self, row: Pointer, digit: int, step: int) -> Any:
        """What a step multiplies, in every lane. `row` is at the start of a word."""
        if not self.arithmetic.in_float32:
            return row.view(np.int32).splat_ints(digit * self.digit_floats + step)
        return row.splat(self.arithmetic.order[step])

    def copy(self, source: Pointer, row: Pointer, step: Vector | None) -> None:
        """A `step` that is given serves the whole row."""
        lanes = module().cpu.lanes
        for start, length in pieces(self.depth, self.span):
            offsets = range(0, self.span, lanes)
            floats = [
                source.load(start + at, first_lanes(length - at)) if at < length else Vector.of(0.0) for at in offsets
            ]
            if self.bits:
                self._round(floats, row, start, step)
            else:
                for at, x in zip(offsets, floats):
                    row.view(self.arithmetic.dtype)[start + at] = x

    def _round(self, floats: list[Vector], row: Pointer, start: Index, step: Vector | None) -> None:
        assert self.bits
        # As integers, a NaN is the largest.
        magnitudes = (x.as_bits() & 0x7FFFFFFF for x in floats)
        largest = across_lanes(larger, functools.reduce(larger, magnitudes)).as_floats()
        most = float(MOST_STEPS[self.bits])
        inverse = most / larger(largest, LEAST_RANGE) if step is None else 1.0 / larger(step, LEAST_RANGE)
        integers = [(x * inverse).rounded() for x in floats]
        terms = self.terms(row, start // self.span)
        terms.store_first(0, fma(largest, 0.0, largest * (1 / most) if step is None else step))
        terms.store_first(1, Vector.of(lane_sum(functools.reduce(operator.add, integers))))
        for number, x in enumerate(self._in_order(integers)):
            for digit, value in enumerate([x] if self.arithmetic.digits == 1 else [x << 24 >> 24, x + 128 >> 8]):
                target = (row + digit * self.digit_floats).view(self.arithmetic.dtype)
                target.store(start + number * module().cpu.lanes, value)

    def _in_order(self, vectors: list[Ints]) -> list[Ints]:
        """A word has the weights for two vectors at most."""
        lanes, order = module().cpu.lanes, self.arithmetic.order
        size, together = len(order), ceil_div(len(order), lanes)
        picks = [place // size * size + order[place % size] for place in range(together * lanes)]
        return [
            shuffle(vectors[first], vectors[first + together - 1], picks[part * lanes : (part + 1) * lanes])
            for first in range(0, len(vectors), together)
            for part in range(together)
        ]
