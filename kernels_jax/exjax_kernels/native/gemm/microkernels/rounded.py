"""Floats that are rounded to 8 or 16 bits, times int8 or int4 weights, in integers.

Each span of a row is rounded to a scale of its own. A tile sums the integers of a span in its registers, and adds them,
scaled, to its floats in scratch. So a row's result has the same bits whatever rows come with it.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.item import Item, Tile
from exjax_kernels.native.gemm.microkernels.narrow import Bfloat16Pairs, Narrow, Scale, gains_by_bfloat16, spans_of
from exjax_kernels.native.gemm.rows import Copied, Matrix, Reader, Rows
from exjax_kernels.native.language import dots
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.dots import INT8, NIBBLE, SIGN_BITS, UINT8
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import across_lanes, fma, lane_sum, larger, shuffle, where, zeros
from exjax_kernels.native.language.kernel import LINE, Shape, ceil_div, round_up
from exjax_kernels.native.language.values import Index, Ints, Pointer, Vector
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.xla.quantized.narrow import LEAST_RANGE, MOST_STEPS


def input_groups(weight: Quantization, depth: int) -> list[int]:
    """The sizes of group in which the input of such a matrix can be rounded, the quickest first."""
    groups = weight.counts((1, depth))[1]
    return [] if weight.is_fixed else [size for size in (64, 48, 32, 16) if groups == 1 or depth // groups % size == 0]


def narrow_microkernel(
    cpu: Cpu,
    quantization: Quantization,
    depth: int,
    input_bits: int | None = None,
    input_group: int = 0,
    has_input_scales: bool = False,
) -> Narrow:
    """The quickest for narrow weights. With `input_bits`, each `input_group` of a row is rounded to so many.

    The integer ones give the same sums. Pairs take one instruction with VNNI and two with AVX2, and NEON has none.
    """
    if input_bits is None:
        return (Bfloat16Pairs if quantization.bits == 16 and gains_by_bfloat16(cpu) else Narrow)(quantization, depth)
    kind: type[Rounded] = _Pairs
    if cpu.byte_dot == "int8":
        kind = _Quads
    elif cpu.byte_dot and input_bits == 8:
        kind = _UnsignedQuads if quantization.bits == 8 else _Quads
    return kind(quantization, depth, input_bits, input_group, has_input_scales)


@dataclass(frozen=True)
class Rounded(Narrow):
    """With `has_input_scales` an operand gives each row's scale, of which its values are whole multiples already.

    Only a matrix is rounded. Other rows, such as windows, are multiplied as floats.
    """

    input_bits: int
    input_group: int
    has_input_scales: bool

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
    def order(self) -> list[int]:
        """Which of a word's weights the steps meet, in turn. Shifts give every other one, so the input is shuffled."""
        places = [part * self.steps + step for step in range(self.steps) for part in range(4 // self.input.itemsize)]
        return [place ^ (self.quantization.bits == 4) for place in places]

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
        for k in loop(tile.slice.start, tile.slice.stop, self.span):
            sums = [[Ints.of(0)] * (blocks.width // lanes) for _ in starts]
            sums = self.add_span(tile, starts, k, sums, [(None, None)] * len(sums[0]))
            if self.digits == 2:
                sums = [[low + (high << 8) for low, high in zip(*pair)] for pair in zip(sums[0::2], sums[1::2])]
            so_far = where(k.equals(0), zeros(blocks.height * blocks.width), tile.sums)
            scales, terms = self.tile_scales(tile, k), rows.terms(first_row, k)
            for row, integers in enumerate(sums):
                input_scale, input_sum = terms.splat(row * rows.pitch), terms.splat(row * rows.pitch + 1)
                for vector, total in enumerate(integers):
                    scale, zero = scales[vector]
                    centred = Vector.of(total) if zero is None else fma(-zero, input_sum, Vector.of(total))
                    at = row * blocks.width + vector * lanes
                    tile.sums[at] = fma(centred, scale * input_scale, so_far[at])


class _Pairs(Rounded):
    input = np.dtype(np.int16)

    def unpack(self, word: Ints, scale: Scale) -> list[Ints]:
        if self.quantization.bits == 8:
            return list(dots.byte_pairs(word, INT8))
        return [*((word >> shift) & 0x000F000F for shift in (0, 4, 8)), dots.on_pairs("lshr", word, 0x000C000C)]

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        # Without the fence LLVM regroups the additions, and runs out of registers.
        return Vector.intrinsic("arithmetic.fence", (total + dots.dot_pairs(weights, inputs)).as_floats()).as_bits()


class _Quads(Rounded):
    input = np.dtype(np.int8)

    def unpack(self, word: Ints, scale: Scale) -> list[Ints]:
        return [word] if self.quantization.bits == 8 else list(dots.nibbles(word))

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return dots.dot_bytes(total, [weights], [inputs], INT8 if self.quantization.bits == 8 else NIBBLE, INT8)


class _UnsignedQuads(_Quads):
    """int8 weights for VNNI, which takes one side unsigned."""

    excess = 128

    def unpack(self, word: Ints, scale: Scale) -> list[Ints]:
        return [word ^ SIGN_BITS]

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return dots.dot_bytes(total, [weights], [inputs], UINT8, INT8)


@dataclass(frozen=True)
class _RoundedRows(Copied):
    """A row in scratch is each digit's integers, and then each span's scale and sum."""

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
        return self.microkernel.digits * self.digit_words + 2 * (self.run // self.microkernel.span)

    def terms(self, row: Pointer, k: Index) -> Pointer:
        """The scale of the span that starts at depth `k`, and after it the sum."""
        return row.view(np.float32) + (self.microkernel.digits * self.digit_words + 2 * (k // self.microkernel.span))

    def copy_row(self, item: Item, row: Index, read: Reader, target: Pointer) -> None:
        given = item.inputs[1].splat(row) if self.microkernel.has_input_scales else None
        for start, floats in spans_of(read(0)[0], self.source.depth, self.microkernel.span):
            integers = self._round(floats, given, self.terms(target, start))
            for number, x in enumerate(self._in_order(integers)):
                digits = [x] if self.microkernel.digits == 1 else [(x << 24) >> 24, (x + 128) >> 8]
                for digit, value in enumerate(digits):
                    (target + digit * self.digit_words).view(self.dtype)[start + number * module().cpu.lanes] = value

    def _round(self, floats: list[Vector], scale: Vector | None, terms: Pointer) -> list[Ints]:
        """Writes the span's terms. Its scale is NaN if any of its values is not finite."""
        magnitudes = (x.as_bits() & 0x7FFFFFFF for x in floats)  # as integers, a NaN is the largest
        largest = across_lanes(larger, functools.reduce(larger, magnitudes)).as_floats()
        most = float(MOST_STEPS[self.microkernel.input_bits])
        inverse = most / larger(largest, LEAST_RANGE) if scale is None else 1.0 / larger(scale, LEAST_RANGE)
        integers = [(x * inverse).rounded() for x in floats]
        terms.store_first(0, fma(largest, 0.0, largest * (1 / most) if scale is None else scale))
        terms.store_first(1, Vector.of(lane_sum(functools.reduce(operator.add, integers))))
        return integers

    def _in_order(self, vectors: list[Ints]) -> list[Ints]:
        """A word has the weights for two vectors at most."""
        lanes, order = module().cpu.lanes, self.microkernel.order
        size, together = len(order), ceil_div(len(order), lanes)
        picks = [place // size * size + order[place % size] for place in range(together * lanes)]
        return [
            shuffle(vectors[first], vectors[first + together - 1], picks[part * lanes : (part + 1) * lanes])
            for first in range(0, len(vectors), together)
            for part in range(together)
        ]
