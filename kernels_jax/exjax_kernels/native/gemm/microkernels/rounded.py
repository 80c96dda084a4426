"""Floats that are rounded to 8 or 16 bits, times integer weights, in integers.

Each span of a row is rounded to a scale of its own. A tile sums the integers of a span in its registers, and adds them,
scaled, to its floats in scratch. So a row's result has the same bits whatever rows come with it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.formats import BFLOAT16, Scale, run_of
from exjax_kernels.native.gemm.item import Item, Tile
from exjax_kernels.native.gemm.microkernels.narrow import Bfloat16Pairs, Narrow, gains_by_bfloat16, spans_of
from exjax_kernels.native.gemm.rows import Copied, Matrix, Reader, Rows
from exjax_kernels.native.gemm.tiles import Columns
from exjax_kernels.native.language import dots
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.dots import INT8, SIGN_BITS, UINT8
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import across_lanes, fma, lane_sum, larger, pick, where, zeros
from exjax_kernels.native.language.kernel import LINE, Shape, ceil_div, round_up
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer, Vector
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.xla.quantized.narrow import LEAST_RANGE, MOST_STEPS


def input_groups(weight: Quantization, depth: int) -> list[int]:
    """The sizes of group in which the input of such a matrix can be rounded, the quickest first."""
    groups, run = weight.counts((1, depth))[1], run_of(weight)
    sizes = [size for size in (64, 48, 32, 16) if size % run == 0 or run % size == 0]
    return [] if weight.is_fixed else [size for size in sizes if groups == 1 or depth // groups % size == 0]


def narrow_microkernel(
    cpu: Cpu,
    quantization: Quantization,
    depth: int,
    input_bits: int | None = None,
    input_group: int = 0,
    has_input_scales: bool = False,
    table_quantization: Quantization | None = None,
) -> Narrow:
    """The quickest for narrow weights. With `input_bits`, each `input_group` of a row is rounded to so many.

    The integer ones give the same sums. Pairs take one instruction with VNNI and two with AVX2, and NEON has none.
    With bfloat16 weights, `input_bits` only allows the input to be rounded to that type.
    """
    if input_bits is None or quantization.is_fixed:
        takes_pairs = input_bits and quantization.dtype == BFLOAT16 and gains_by_bfloat16(cpu)
        return (Bfloat16Pairs if takes_pairs else Narrow)(quantization, depth, table_quantization)
    kind: type[Rounded] = _Pairs
    if cpu.byte_dot == "int8":
        kind = _Quads
    elif cpu.byte_dot and input_bits == 8:
        kind = _UnsignedQuads if quantization.bits == 8 else _Quads
    return kind(quantization, depth, table_quantization, input_bits, input_group, has_input_scales)


@dataclass(frozen=True)
class Rounded(Narrow):
    """With `has_input_scales` an operand gives each row's scale, of which its values are whole multiples already.

    Only a matrix is rounded. Other rows, such as windows, are multiplied as floats.
    """

    input_bits: int = 16
    input_group: int = 0
    has_input_scales: bool = False

    adds_floats, cost = False, 0.5
    few_tiles = 4  # unpacking to integers takes about half the instructions of dequantizing

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input_group not in input_groups(self.quantization, self.depth):
            raise ValueError(f"The input of {self.quantization} cannot be rounded in groups of {self.input_group}")

    @property
    def span(self) -> int:
        return min(self.input_group, round_up(self.depth, LINE))

    @property
    def digits(self) -> int:
        """Where only bytes are multiplied, 16 bits are two digits in base 256. Each has sums of its own."""
        return ceil_div(self.input_bits, 8 * self.input.itemsize)

    @property
    def excess(self) -> int:
        """By how much an integer, as it is multiplied, exceeds the weight's."""
        return self.format.excess

    @property
    def byte_range(self) -> dots.Range:
        """Of the bytes of a quad."""
        return (0, 2**self.format.bits - 1) if self.quantization.is_packed else INT8

    @property
    def order(self) -> list[int]:
        """Which of a piece's weights the steps meet, in turn. The input is shuffled to match."""
        return self.format.order(self.piece)

    @property
    def terms(self) -> list[str]:
        """What is kept of each span of a row. The sum of its integers is needed for all that moves the weights' zero.

        Sums start from minus what the `excess` will add to them, which costs no more than to start from zero.
        """
        moves = {"start": self.excess, "sum": self.quantization.zero_point_dtype is not None}
        moves["scaled_sum"] = self.quantization.offset_dtype is not None
        return ["scale", *(name for name, is_needed in moves.items() if is_needed)]

    def rows(self, source: Matrix) -> Rows:
        return _RoundedRows(source, self.input, self)

    def tile_height(self, cpu: Cpu, rows: int, vectors: int) -> int:
        """A span starts its sums afresh, so it need not wait for the one before, however few they are."""
        return tiles.tile_height(cpu, rows, vectors, self.digits, busy_sums=0)

    def multiply(self, tile: Tile) -> None:
        rows, blocks, lanes = tile.rows, tile.blocks, module().cpu.lanes
        assert isinstance(rows, _RoundedRows)
        starts = [start + digit * rows.digit_words for start in tile.read(0) for digit in range(self.digits)]
        first_row = tile.item.scratch.rows + tile.number * (blocks.height * rows.pitch)
        for k in loop(tile.slice.start, tile.slice.stop, self.grain):
            for first in range(0, self.grain, self.span):
                terms = [rows.terms(first_row + row * rows.pitch, k + first) for row in range(blocks.height)]
                sums = [[start] * (blocks.width // lanes) for each in terms for start in self._starts(each)]
                sums = self.add_span(tile, starts, k, first, sums, [Scale()] * len(sums[0]))
                if self.digits == 2:
                    sums = [[low + (high << 8) for low, high in zip(*pair)] for pair in zip(sums[0::2], sums[1::2])]
                self._add_scaled(tile, k + first, sums, terms)

    def _starts(self, terms: dict[str, Pointer]) -> list[Ints]:
        """For each digit."""
        lowest = terms["start"].view(np.int32).splat_ints() if "start" in terms else Ints.of(0)
        return [lowest, Ints.of(0)][: self.digits]

    def _add_scaled(self, tile: Tile, k: Index, sums: tiles.Sums, terms: list[dict[str, Pointer]]) -> None:
        """Adds the integer sums of a span to the tile's floats."""
        blocks, scales = tile.blocks, self.tile_scales(tile, k)
        so_far = where(Int.of(k).equals(0), zeros(blocks.height * blocks.width), tile.sums)
        for row, integers in enumerate(sums):
            of_row = {name: term.splat() for name, term in terms[row].items() if name != "start"}
            for vector, (total, scale) in enumerate(zip(map(Vector.of, integers), scales)):
                at = row * blocks.width + vector * module().cpu.lanes
                centred = total if scale.zero is None else fma(-scale.zero, of_row["sum"], total)
                before = so_far[at] if scale.offset is None else fma(scale.offset, of_row["scaled_sum"], so_far[at])
                tile.sums[at] = fma(centred, scale.factor * of_row["scale"], before)


class _Pairs(Rounded):
    input = np.dtype(np.int16)

    @property
    def order(self) -> list[int]:
        """A quad gives its even bytes, and then its odd ones."""
        quads = super().order
        return [quads[first + byte] for first in range(0, len(quads), 4) for byte in (0, 2, 1, 3)]

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        for quad in self.format.quads(run, first, self.piece):
            yield from dots.byte_pairs(quad, self.byte_range)

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        # Without the fence LLVM regroups the additions, and runs out of registers.
        return Vector.intrinsic("arithmetic.fence", (total + dots.dot_pairs(weights, inputs)).as_floats()).as_bits()


class _Quads(Rounded):
    input = np.dtype(np.int8)

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        return self.format.quads(run, first, self.piece)

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return dots.dot_bytes(total, [weights], [inputs], self.byte_range, INT8)


class _UnsignedQuads(_Quads):
    """int8 weights for VNNI, which takes one side unsigned."""

    excess, byte_range = 128, UINT8

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        yield run.word(0) ^ SIGN_BITS


@dataclass(frozen=True)
class _RoundedRows(Copied):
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
