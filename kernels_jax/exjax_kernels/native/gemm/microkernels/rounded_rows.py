"""The rows of a product in integers: each span is rounded to a scale of its own, and put in the weights' order."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from exjax_kernels.native.gemm.item import Item
from exjax_kernels.native.gemm.microkernels.narrow import spans_of
from exjax_kernels.native.gemm.rows import Copied, Reader
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import across_lanes, fma, lane_sum, larger, pick
from exjax_kernels.native.language.kernel import Shape, round_up
from exjax_kernels.native.language.values import Index, Ints, Pointer, Vector
from exjax_kernels.xla.quantized.narrow import LEAST_RANGE, MOST_STEPS

if TYPE_CHECKING:
    from exjax_kernels.native.gemm.microkernels.rounded import Rounded


@dataclass(frozen=True)
class RoundedRows(Copied):
    """A row in scratch is each digit's integers, and then each span's terms."""

    microkernel: Rounded

    @property
    def operands(self) -> list[Shape]:
        input = self.source.input
        return [input, (*input[:-1], 1)] if self.microkernel.has_input_scales else [input]

    @property
    def run(self) -> int:
        return round_up(self.source.depth, self.microkernel.span)

    @property
    def value_bytes(self) -> int:
        return self.microkernel.digits * self.dtype.itemsize

    @property
    def digit_words(self) -> int:
        return super().words

    @property
    def words(self) -> int:
        return self.microkernel.digits * self.digit_words + len(self.microkernel.terms) * (
            self.run // self.microkernel.span
        )

    def terms(self, row: Pointer, k: Index) -> dict[str, Pointer]:
        """Those of the span that starts at depth `k`."""
        names, before = self.microkernel.terms, self.microkernel.digits * self.digit_words
        first = row.view(np.float32) + before + len(names) * (k // self.microkernel.span)
        return {name: first + number for number, name in enumerate(names)}

    def copy_row(self, item: Item, row: Index, read: Reader, target: Pointer) -> None:
        given = item.inputs[1].splat(row) if self.microkernel.has_input_scales else None
        for start, floats in spans_of(read(0)[0], self.source.depth, self.microkernel.span):
            integers = self._round(floats, given, self.terms(target, start))
            for number, x in enumerate(self._in_order(integers)):
                digits = [x] if self.microkernel.digits == 1 else [(x << 24) >> 24, (x + 128) >> 8]
                for digit, value in enumerate(digits):
                    (target + digit * self.digit_words).view(self.dtype)[start + number * module().cpu.lanes] = value

    def _round(self, floats: list[Vector], scale: Vector | None, terms: dict[str, Pointer]) -> list[Ints]:
        """Writes the span's terms. Its scale is NaN if any of its values is not finite."""
        magnitudes = (x.as_bits() & 0x7FFFFFFF for x in floats)  # as integers, a NaN is the largest
        largest = across_lanes(larger, functools.reduce(larger, magnitudes)).as_floats()
        most = float(MOST_STEPS[self.microkernel.input_bits])
        inverse = most / larger(largest, LEAST_RANGE) if scale is None else 1.0 / larger(scale, LEAST_RANGE)
        integers = [(x * inverse).rounded() for x in floats]
        scale = fma(largest, 0.0, largest * (1 / most) if scale is None else scale)
        total = lane_sum(functools.reduce(operator.add, integers))
        start = (total * -self.microkernel.excess).as_floats()
        values = {"scale": scale, "start": start, "sum": Vector.of(total), "scaled_sum": scale * Vector.of(total)}
        for name, term in terms.items():
            term.store_first(0, values[name])
        return integers

    def _in_order(self, vectors: list[Ints]) -> list[Ints]:
        lanes, order = module().cpu.lanes, self.microkernel.order
        places = [first + place for first in range(0, len(vectors) * lanes, len(order)) for place in order]
        return [pick(vectors, places[first : first + lanes]) for first in range(0, len(places), lanes)]
