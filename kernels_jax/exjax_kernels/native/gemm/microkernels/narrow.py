"""Floats times narrower weights: int8, int4 or bfloat16. They are dequantized, and then multiplied as float32.

A weight is a matrix with a row for each output channel. Integers have a scale, and perhaps a zero point, for each group
in a row. A lane holds a 32-bit word of one row, which shifts take apart.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from exjax_ir.layout import Packing
from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.item import Item, Tile
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels, WordPanels
from exjax_kernels.native.gemm.rows import Copied, InPlace, Matrix, Reader, Rows
from exjax_kernels.native.gemm.tiles import Sums
from exjax_kernels.native.gemm.weights import Packed, Unpacked, Weights
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.dots import dot_bfloat16
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import first_lanes
from exjax_kernels.native.language.kernel import LINE, round_up, typed
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import bundles, pieces
from exjax_kernels.native.runtime.cpu import Cpu

_LONGEST_SPAN = 64
BFLOAT16 = np.dtype(jnp.bfloat16)

# The scale of a vector of unpacked weights, if they are integers, and what stands for zero among them, if not 0.
Scale = tuple[Any, Vector | None]


@dataclass(frozen=True)
class Narrow(Microkernel):
    """For rows of `depth` weights. They come in spans, within which the scale stays the same. Zeros fill the last.

    A few tiles each unpack the weights in their registers. More share a slice that is unpacked into scratch.
    """

    quantization: Quantization
    depth: int

    unpacks = True
    input: ClassVar[np.dtype] = np.dtype(np.float32)
    few_tiles: ClassVar[float] = 2

    def __post_init__(self) -> None:
        is_known = self.quantization.bits in ((16,) if self.quantization.is_fixed else (4, 8))
        if not is_known or self.depth < 1 or self.depth % self.group_size:
            raise ValueError(f"No kernel reads rows of {self.depth} weights of {self.quantization}")

    @property
    def group_size(self) -> int:
        return (self.quantization.block and self.quantization.block[-1]) or self.depth

    @property
    def span(self) -> int:
        return math.gcd(round_up(self.group_size, LINE), _LONGEST_SPAN)

    @property
    def grain(self) -> int:
        return self.span

    @property
    def per_word(self) -> int:
        return 32 // self.quantization.bits

    @property
    def steps(self) -> int:
        """In a word."""
        return self.per_word * self.input.itemsize // 4

    @property
    def excess(self) -> int:
        """By how much an unpacked integer exceeds the weight."""
        return 8 if self.quantization.bits == 4 else 0

    def packings(self, packing: Panels) -> list[Packing]:
        words = WordPanels(packing.width, packing.groups, self.quantization.stored_dtype, self.span // self.per_word)
        return [words, *[Panels(packing.width, packing.groups)] * 2]

    def packed(self, width: int) -> Packed:
        stored, words = self.quantization.stored_dtype, round_up(self.depth, self.span) // self.per_word
        dtypes = self.quantization.scale_dtype, self.quantization.zero_point_dtype
        tables = [typed((self.depth // self.group_size, width), dtype) for dtype in dtypes if dtype is not None]
        return Packed(width, (typed((words, width, 4 // stored.itemsize), stored), *tables), self.per_word)

    def float_weights(self, width: int, depth: int, window: int) -> Unpacked:
        if depth != self.depth:
            raise ValueError(f"Rows of {depth} values cannot be multiplied by rows of {self.depth} weights")
        return _Filter(width, depth, self.packed(width), self, window)

    def parts(self, cpu: Cpu, rows: InPlace, width: int) -> tuple[Rows, Weights, Microkernel]:
        """Whole words serve a matrix, whose values come in the weights' order, so long as no span has two scales."""
        has_even_spans = self.group_size == self.depth or self.group_size % LINE == 0
        if not isinstance(rows, Matrix) or not has_even_spans or rows.depth != self.depth:
            return super().parts(cpu, rows, width)
        usual_vectors = cpu.registers // 8  # in a tile
        if rows.count <= self.few_tiles * self.tile_height(cpu, max(1, rows.count), usual_vectors):
            return self.rows(rows), self.packed(width), self
        return self.rows(rows), _Words(width, self.depth, self.packed(width), self), self

    def rows(self, source: Matrix) -> Rows:
        is_ready = self.input == np.float32 and self.depth % self.span == 0
        return source if is_ready else _Converted(source, self.input, self.span)

    def scale(self, tables: Sequence[Pointer], width: int, k: Index, column: Index, mask: Mask | None = None) -> Scale:
        """For one vector of a panel, at depth `k`."""
        if not tables:
            return None, None
        group = 0 if self.group_size == self.depth else k // self.group_size
        scale, *zero_points = ((table + group * width).load(column, mask) for table in tables)
        if zero_points:
            return scale, zero_points[0] + self.excess
        return scale, Vector.of(self.excess) if self.excess else None

    def dequantize(self, word: Ints, place: Index, scale: Scale) -> Vector:
        """The weight at one place in each lane's word."""
        if self.quantization.bits == 16:
            return ((word << (16 - 16 * place)) & 0xFFFF0000).as_floats()
        if self.quantization.bits == 8:
            integers = (word << (24 - 8 * place)) >> 24
        else:  # a byte has its first weight in its high half
            integers = (word >> (8 * (place // 2) + 4 * (1 - place % 2))) & 15
        factor, zero = scale
        return (Vector.of(integers) if zero is None else Vector.of(integers) - zero) * factor

    def unpack(self, word: Ints, scale: Scale) -> list[Any]:
        """The weights for each of a word's steps."""
        return [self.dequantize(word, place, scale) for place in range(self.per_word)]

    def add_span(self, tile: Tile, rows: list[Pointer], k: Index, sums: Sums, scales: Sequence[Scale]) -> Sums:
        """`rows` are at the start of the slice, and the span starts at depth `k`."""
        per_step, per_word = 4 // self.input.itemsize, 32 // tile.weights.bits
        offset, words = (k - tile.slice.start) // per_step, self.span // per_word

        def unpack(word: Ints, vector: int) -> list[Any]:
            return [word] if tile.weights.is_prepared else self.unpack(word, scales[vector])

        starts, panels, ahead = [row + offset for row in rows], tile.weights.read(tile, k), tile.ahead(k, per_word)
        steps = per_word // per_step
        return tiles.multiply(sums, starts, panels, words, words, 1, ahead, self.add_product, unpack, steps)

    def tile_scales(self, tile: Tile, k: Index) -> list[Scale]:
        width = tile.weights.width
        columns = range(0, width, module().cpu.lanes)
        return [self.scale(tables, width, k, column) for tables in tile.weights.tables(tile) for column in columns]

    def add_run(self, tile: Tile, rows: list[Pointer], k: Index, sums: Sums) -> Sums:
        if tile.weights.is_prepared:  # floats have no scale to stop for, once they are dequantized
            return super().add_run(tile, rows, k, sums)

        def add_span(k: Int, sums: Sums) -> Sums:
            return self.add_span(tile, rows, k, sums, self.tile_scales(tile, k))

        return fold(tile.slice.start, tile.slice.stop, add_span, sums, self.span)


class Bfloat16Pairs(Narrow):
    """bfloat16 weights, two at a step, by an input that is rounded likewise."""

    input, cost = BFLOAT16, 0.5
    few_tiles = math.inf  # a word is a step as it is, so there is nothing to unpack
    add_run = Microkernel.add_run

    def add_product(self, inputs: Ints, weights: Ints, total: Vector) -> Vector:
        return dot_bfloat16(total, weights, inputs)


def gains_by_bfloat16(cpu: Cpu) -> bool:
    """AMD's processors multiply a pair in the time of one float. Intel's take as long as for two."""
    return cpu.has("avx512bf16") and cpu.lanes == 16 and cpu.name.startswith("znver")


@dataclass(frozen=True)
class _Words(Unpacked):
    """Each word becomes the words of its steps."""

    microkernel: Narrow

    @property
    def bits(self) -> int:
        return 8 * self.microkernel.input.itemsize

    def unpack(self, panel: Sequence[Pointer], start: Index, stop: Index, target: Pointer) -> None:
        (words, *tables), narrow = panel, self.microkernel
        columns = range(0, self.width, module().cpu.lanes)
        for k in loop(start, stop, narrow.span):
            scales = [narrow.scale(tables if narrow.adds_floats else [], self.width, k, column) for column in columns]
            for word in loop(k // narrow.per_word, (k + narrow.span) // narrow.per_word):
                source = words + word * self.width
                first = target + (word - start // narrow.per_word) * (narrow.steps * self.width)
                for column, scale in zip(columns, scales):
                    for step, weights in enumerate(narrow.unpack(source.load_ints(column), scale)):
                        first[step * self.width + column] = weights


@dataclass(frozen=True)
class _Filter(Unpacked):
    """Floats, a value of the depth at a time. The depth runs over the `window` first, and the words over channels."""

    microkernel: Narrow
    window: int

    def unpack(self, panel: Sequence[Pointer], start: Index, stop: Index, target: Pointer) -> None:
        (words, *tables), narrow = panel, self.microkernel
        channels = narrow.depth // self.window
        for columns, mask in bundles(self.width, 4):

            def scales(k: Index, columns: list[Index] = columns, mask: Mask | None = mask) -> list[Scale]:
                return [narrow.scale(tables, self.width, k, column, mask) for column in columns]

            of_whole_rows = scales(0) if narrow.group_size == narrow.depth else None
            for k in loop(start, stop):
                stored = k % channels * self.window + k // channels
                source, line = words + stored // narrow.per_word * self.width, target + (k - start) * self.width
                for column, scale in zip(columns, of_whole_rows or scales(stored)):
                    weights = narrow.dequantize(source.load_ints(column, mask), stored % narrow.per_word, scale)
                    line.store(column, weights, mask)


@dataclass(frozen=True)
class _Converted(Copied):
    """Floats as `dtype`, with zeros up to a whole span."""

    span: int

    @property
    def run(self) -> int:
        return round_up(self.source.depth, self.span)

    def copy_row(self, item: Item, row: Index, read: Reader, target: Pointer) -> None:
        for start, vectors in spans_of(read(0)[0], self.source.depth, self.span):
            for number, x in enumerate(vectors):
                target.view(self.dtype)[start + number * module().cpu.lanes] = x


def spans_of(row: Pointer, depth: int, span: int) -> Iterator[tuple[Index, list[Vector]]]:
    """Where each starts, and its floats."""
    offsets = range(0, span, module().cpu.lanes)
    for start, length in pieces(depth, span):
        loaded = [row.load(start + at, first_lanes(length - at)) for at in offsets if at < length]
        yield start, loaded + [Vector.of(0.0)] * (len(offsets) - len(loaded))
