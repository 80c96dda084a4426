"""The loops of a narrow product.

The depth comes in spans, within which neither side changes its scale. A tile sums the integers of a span in registers,
and adds them, scaled, to its totals in scratch. So a row's result has the same bits whatever rows come with it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.functions import any_lane, fma, smaller, where
from exjax_kernels.native.language.kernel import LINE, ceil_div, unravel
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer, Vector

if TYPE_CHECKING:
    from exjax_kernels.native.gemm.narrow.product import NarrowProduct

Sums = list[list[Any]]
# For each vector of a panel, the scale of what `Arithmetic.unpack` gives, and its zero.
Grids = list[tuple[Vector, Vector | None]]

_AHEAD = 1024  # words, by which a lone tile prefetches


class Item:
    """Writes the loops of one item, from the outside in."""

    def __init__(
        self, kernel: NarrowProduct, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], at: Pointer
    ) -> None:
        self.kernel, self.inputs, self.blocks, rest = kernel, kernel.inputs, kernel.blocks, iter(operands)
        self.arithmetic, self.columns = self.inputs.arithmetic, range(0, kernel.width, kernel.cpu.lanes)
        self.x, self.steps = next(rest), next(rest) if kernel.has_steps else None
        self.writers, weights = [], []
        for output, result in zip(kernel.outputs, results):
            weights += [next(rest) for _ in range(output.products)]
            self.writers.append(Writer(output, rest, result))
        # For each weight of each output in turn: its words, and then its parameters.
        self.arrays = [[weight.view(np.int32), *(next(rest) for _ in kernel.format.parameters)] for weight in weights]
        starts = itertools.accumulate(kernel.scratch_parts[:-1], initial=0)
        self.held, self.totals, self.unpacked, self.copies = (at + start for start in starts)
        self.stride = kernel.meeting * kernel.width  # of the totals' rows

        self.block, across = unravel(item, [ceil_div(kernel.rows, self.blocks.rows), sum(kernel.column_blocks)])
        self.top = self.block * self.blocks.rows
        self.rows = smaller(kernel.rows - self.top, self.blocks.rows)
        self.tiles = (self.rows + self.blocks.height - 1) // self.blocks.height
        firsts = list(itertools.accumulate(kernel.column_blocks[:-1], initial=0))
        self.output: Any = sum(where(Int.of(across) >= first, 1, 0) for first in firsts[1:])
        self.first_panel = (across - _pick(self.output, firsts)) * self.blocks.panels

    def emit(self) -> None:
        kernel = self.kernel
        if self.inputs.are_copied:
            with when(~any_lane(self.held.splat().equals(Int.of(self.block)))):
                self.held.store_first(0, Vector.of(Int.of(self.block)))
                for row in loop(0, self.tiles * self.blocks.height):
                    step = None if self.steps is None else self.steps.splat(self.source(row))
                    source = self.x + self.source(row) * self.inputs.depth
                    self.inputs.copy(source, self.copies + row * self.inputs.row_floats, step)
        stop = smaller(self.first_panel + self.blocks.panels, _pick(self.output, kernel.panels))
        for panel in loop(self.first_panel, stop):
            for row in loop(0, self.tiles * self.blocks.height):
                for column in range(0, self.stride, kernel.cpu.lanes):
                    self.totals[row * self.stride + column] = 0.0
            for part in loop(0, kernel.meeting):
                self.panel(panel, part)
            for number, writer in enumerate(self.writers):
                with when(Int.of(self.output).equals(number)):
                    self.finish(writer, panel)

    def source(self, row: Int) -> Int:
        """The input's last row fills the last tile."""
        return smaller(self.top + row, self.kernel.rows - 1)

    def panel(self, panel: Int, part: Int) -> None:
        """Of one of the weights that meet in the epilogue."""
        kernel, blocks, spans = self.kernel, self.blocks, self.inputs.spans
        words, *parameters = (_pick(self.output * kernel.meeting + part, arrays) for arrays in zip(*self.arrays))
        self.words = words + panel * (spans * kernel.words * kernel.width)
        self.parameters = [array + panel * (kernel.format.groups * kernel.width) for array in parameters]
        for first in loop(0, spans, blocks.spans):
            stop = smaller(first + blocks.spans, spans)
            if blocks.unpacks_first:
                self.unpack_slice(first, stop)
            for tile in loop(0, self.tiles):
                if len(self.writers) == 1 and blocks.unpacks_first:
                    top = self.top + tile * blocks.height
                    self.writers[0].prefetch(top, blocks.height, panel * kernel.width, kernel.width)
                self.tile(tile, part, first, stop)

    def grids(self, span: Int) -> Grids:
        if not self.parameters:
            return []
        group, excess = span // ceil_div(self.inputs.spans, self.kernel.format.groups), self.arithmetic.excess
        scales, *zeros = (array + group * self.kernel.width for array in self.parameters)
        constant = Vector.of(excess) if excess else None
        return [(scales[column], zeros[0][column] + excess if zeros else constant) for column in self.columns]

    def unpack(self, word: Int, grids: Grids) -> Sums:
        """For each step of a word, the weights of each vector. With `grids` they are dequantized."""
        at = self.words + word * self.kernel.width
        vectors = [self.arithmetic.unpack(at.load_ints(column)) for column in self.columns]
        for steps, (scale, zero) in zip(vectors, grids):
            steps[:] = [(weights if zero is None else weights - zero) * scale for weights in steps]
        return [list(step) for step in zip(*vectors)]

    def unpack_slice(self, first: Int, stop: Int) -> None:
        words = self.kernel.words
        for span in loop(first, stop):
            grids = [] if self.inputs.bits else self.grids(span)
            for word in loop(span * words, (span + 1) * words):
                target = self.in_slice(word - first * words)
                for number, weights in enumerate(itertools.chain(*self.unpack(word, grids))):
                    target[number * self.kernel.cpu.lanes] = weights

    def in_slice(self, word: Index) -> Pointer:
        at = self.unpacked + word * (self.arithmetic.steps * self.kernel.width)
        return at if self.arithmetic.in_float32 else at.view(np.int32)

    def tile(self, tile: Int, part: Int, first: Int, stop: Int) -> None:
        """Floats go on from their totals, and have no scale to stop for once they are unpacked."""
        kernel, inputs, blocks, words = self.kernel, self.inputs, self.blocks, self.kernel.words
        top = tile * blocks.height
        corner = self.totals + (top * self.stride + part * kernel.width)
        totals = [[corner + (row * self.stride + column) for column in self.columns] for row in range(blocks.height)]
        if inputs.are_copied:
            rows = [self.copies + top * inputs.row_floats + row * inputs.row_floats for row in range(blocks.height)]
        else:
            rows = [self.x + self.source(top + row) * inputs.depth for row in range(blocks.height)]
        count = blocks.spans if blocks.unpacks_first and not inputs.bits else 1
        for span in loop(first, stop, count):
            grids = [] if inputs.bits or blocks.unpacks_first else self.grids(span)

            def add_words(start: Int, sums: Sums, span: Int = span, grids: Grids = grids) -> Sums:
                self.prefetch(tile, span * words + start, first * words, stop * words)
                for word in (span * words + start + number for number in range(blocks.unroll)):
                    steps = (
                        self.unpacked_steps(word - first * words) if blocks.unpacks_first else self.unpack(word, grids)
                    )
                    sums = self.add_steps(sums, [row + word * self.arithmetic.steps for row in rows], steps)
                return sums

            if inputs.bits:
                zeros = [[Ints.of(0)] * len(self.columns) for _ in range(blocks.height * self.arithmetic.digits)]
                values = self.scaled(fold(0, words, add_words, zeros, blocks.unroll), totals, rows, span)
            else:
                length = smaller(stop - span, count) * words
                values = fold(0, length, add_words, [[at[0] for at in row] for row in totals], blocks.unroll)
            for places, row in zip(totals, values):
                for at, value in zip(places, row):
                    at[0] = value

    def unpacked_steps(self, word: Int) -> Iterator[list[Any]]:
        at = self.in_slice(word)
        load = at.load if self.arithmetic.in_float32 else at.load_ints
        for step in range(self.arithmetic.steps):
            yield [load(step * self.kernel.width + column) for column in self.columns]

    def add_steps(self, sums: Sums, rows: Sequence[Pointer], steps: Iterable[list[Any]]) -> Sums:
        add_product, digits = self.arithmetic.add_product, range(self.arithmetic.digits)
        for step, weights in enumerate(steps):
            values = (self.inputs.read(row, digit, step) for row in rows for digit in digits)
            sums = [[add_product(total, w, x) for total, w in zip(row, weights)] for x, row in zip(values, sums)]
        return sums

    def scaled(self, sums: Sums, totals: Sums, rows: Sequence[Pointer], span: Int) -> Iterator[list[Vector]]:
        """Each row's totals, with the integer sums of a span added."""
        if self.arithmetic.digits == 2:
            sums = [[low + (high << 8) for low, high in zip(*pair)] for pair in zip(sums[0::2], sums[1::2])]
        grids = self.grids(span)
        for row, integers, places in zip(rows, sums, totals):
            terms = self.inputs.terms(row, span)
            step, inputs_sum = terms.splat(0), terms.splat(1)
            centred = (
                Vector.of(x) if z is None else fma(-z, inputs_sum, Vector.of(x)) for x, (_, z) in zip(integers, grids)
            )
            yield [fma(x, scale * step, at[0]) for x, (scale, _), at in zip(centred, grids, places)]

    def prefetch(self, tile: Int, word: Int, first: Int, stop: Int) -> None:
        """A little in each turn of the innermost loop, which a burst would stall. Tiles share the next slice."""
        width, tiles = self.kernel.width, self.blocks.tiles
        pace = ceil_div(width, tiles)
        if tiles == 1:
            at = self.words + (word * width + _AHEAD)
        else:
            at = self.words + (stop * width + (tile * (stop - first) + word - first) * pace)
        for line in range(0, self.blocks.unroll * pace, LINE):
            at.prefetch(line, 1 if tiles == 1 else 2)

    def finish(self, writer: Writer, panel: Int) -> None:
        for strip in writer.panel(panel, self.kernel.width):
            for row in loop(0, self.rows):
                strip.write_from(self.top + row, self.totals + row * self.stride)


def _pick(number: Index, choices: Sequence[Any]) -> Any:
    chosen = choices[0]
    for index, choice in enumerate(choices[1:], 1):
        chosen = where(Int.of(number).equals(index), choice, chosen)
    return chosen
