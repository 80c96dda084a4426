"""Floats that are rounded to 8 or 16 bits, times integer weights, in integers.

Each span of a row is rounded to a scale of its own. A tile sums the integers of a span in its registers, and adds them,
scaled, to its floats in scratch. So a row's result has the same bits whatever rows come with it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.formats import BFLOAT16, Scale, run_of
from exjax_kernels.native.gemm.item import Tile
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.microkernels.narrow import Bfloat16Pairs, Narrow, gains_by_bfloat16
from exjax_kernels.native.gemm.microkernels.rounded_rows import RoundedRows
from exjax_kernels.native.gemm.rows import InPlace, Matrix, Rows
from exjax_kernels.native.gemm.tiles import Columns
from exjax_kernels.native.gemm.weights import Weights
from exjax_kernels.native.language import dots
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.dots import INT8, SIGN_BITS, UINT8
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma, pinned, where, zeros
from exjax_kernels.native.language.kernel import LINE, ceil_div, round_up
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer, Vector
from exjax_kernels.native.runtime.cpu import Cpu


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
    return kind(quantization, depth, table_quantization, 0, input_bits, input_group, has_input_scales)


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
        return RoundedRows(source, self.input, self)

    def tile_height(self, cpu: Cpu, rows: int, vectors: int) -> int:
        """A span starts its sums afresh, so it need not wait for the one before, however few they are."""
        return tiles.tile_height(cpu, rows, vectors, self.digits, busy_sums=0)

    def multiply(self, tile: Tile) -> None:
        rows, blocks = tile.rows, tile.blocks
        assert isinstance(rows, RoundedRows)
        starts = [start + digit * rows.digit_words for start in tile.read(0) for digit in range(self.digits)]
        first_row = tile.item.scratch.rows + tile.number * (tile.item.blocks.height * rows.pitch)
        for k in loop(tile.slice.start, tile.slice.stop, self.grain):
            for first in range(0, self.grain, self.span):
                terms = [rows.terms(first_row + row * rows.pitch, k + first) for row in range(blocks.height)]
                lowest = [each["start"].view(np.int32).splat_ints() if self.excess else Ints.of(0) for each in terms]
                self._add_scaled(tile, k + first, self.span_sums(tile, starts, k, first, lowest), terms)

    def span_sums(self, tile: Tile, rows: list[Pointer], k: Index, first: int, starts: list[Ints]) -> tiles.Sums:
        """`rows` has a pointer for each digit of each row, and `starts` what the row's sums start from."""
        vectors = tile.blocks.width // module().cpu.lanes
        sums = [[each] * vectors for start in starts for each in [start, Ints.of(0)][: self.digits]]
        sums = self.add_span(tile, rows, k, first, sums, [Scale()] * vectors)
        if self.digits == 2:
            return [[low + (high << 8) for low, high in zip(*pair)] for pair in zip(sums[0::2], sums[1::2])]
        return sums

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

    def parts(self, cpu: Cpu, rows: InPlace, width: int) -> tuple[Rows, Weights, Microkernel]:
        """A row or two, as in decoding, have too little work to hide the widening of the weights' bytes."""
        digits = _ShortQuads(*(getattr(self, field.name) for field in fields(self)))
        if cpu.is_x86 and not cpu.byte_dot and rows.count <= 2 and digits.has_room:
            return digits.parts(cpu, rows, width)
        return super().parts(cpu, rows, width)

    def tile_height(self, cpu: Cpu, rows: int, vectors: int) -> int:
        """Without VNNI, products take registers of their own before they are added."""
        return tiles.tile_height(cpu, rows, vectors, busy_sums=0, spare=0 if cpu.byte_dot else vectors)

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        for quad in self.format.quads(run, first, self.piece):
            yield from dots.byte_pairs(quad, self.byte_range)

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return pinned(total + dots.dot_pairs(weights, inputs))


class _Quads(Rounded):
    input = np.dtype(np.int8)

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        return self.format.quads(run, first, self.piece)

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return pinned(dots.dot_bytes(total, [weights], [inputs], self.byte_range, INT8))


class _ShortQuads(_Quads):
    """For x86-64 without VNNI. The products of bytes are summed in pairs of 16 bits, for the whole of a span."""

    @property
    def has_room(self) -> bool:
        return self.quantization.is_packed and self.span // 2 * self.byte_range[1] * 128 < 2**15

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return pinned(dots.on_pairs("add", total, dots.pair_products(weights, inputs)))

    def span_sums(self, tile: Tile, rows: list[Pointer], k: Index, first: int, starts: list[Ints]) -> tiles.Sums:
        vectors = tile.blocks.width // module().cpu.lanes
        pairs = self.add_span(tile, rows, k, first, tiles.zero_sums(len(rows), vectors, np.int32), [Scale()] * vectors)
        sums = [[start] * vectors for start in starts]
        for number, of_digit in enumerate(pairs):
            row, digit = divmod(number, self.digits)
            worth = Ints.of(0x00010001 << 8 * digit)
            sums[row] = [total + dots.dot_pairs(pair, worth) for total, pair in zip(sums[row], of_digit)]
        return sums


class _UnsignedQuads(_Quads):
    """int8 weights for VNNI, which takes one side unsigned."""

    excess, byte_range = 128, UINT8

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Ints]:
        yield run.word(0) ^ SIGN_BITS
