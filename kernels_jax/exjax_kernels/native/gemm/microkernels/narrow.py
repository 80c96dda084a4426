"""Floats times narrower weights, of any of `formats.py`. They are dequantized, and then multiplied as float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from exjax_ir.layout import Packing
from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.formats import BFLOAT16, Format, Scale
from exjax_kernels.native.gemm.item import Item, Tile
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import Copied, InPlace, Matrix, Reader, Rows
from exjax_kernels.native.gemm.tiles import Columns, Sums
from exjax_kernels.native.gemm.weights import Unpacked, Weights
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.dots import dot_bfloat16
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import first_lanes, fma
from exjax_kernels.native.language.kernel import LINE, round_up
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import bundles, pieces
from exjax_kernels.native.runtime.cpu import Cpu

_LONGEST_SPAN = 64


@dataclass(frozen=True)
class Narrow(Microkernel):
    """For rows of `depth` weights. They come in spans, within which the scale stays the same. Zeros fill the last.

    A few tiles each unpack the weights in their registers. More share a slice that is unpacked into scratch.
    """

    quantization: Quantization
    depth: int
    table_quantization: Quantization | None = None
    stripe_width: int = 0

    unpacks = True
    input: ClassVar[np.dtype] = np.dtype(np.float32)

    def __post_init__(self) -> None:
        self.format  # noqa: B018, since that checks the fields

    @functools.cached_property
    def format(self) -> Format:
        return Format(self.quantization, self.depth, self.table_quantization, self.stripe_width)

    @property
    def few_tiles(self) -> float:
        """A half takes one instruction to widen, and an integer five to dequantize."""
        return 12 if self.quantization.is_fixed else 2

    @property
    def span(self) -> int:
        return math.gcd(round_up(self.format.group_size, LINE), _LONGEST_SPAN)

    @property
    def grain(self) -> int:
        """A span, or the two that share a run."""
        return max(self.span, self.format.run)

    @property
    def piece(self) -> int:
        """The weights that are unpacked together."""
        return min(self.span, self.format.run)

    @property
    def per_step(self) -> int:
        return 4 // self.input.itemsize

    def packings(self, packing: Panels) -> list[Packing]:
        return self.format.packings(packing.width, packing.groups, self.grain)

    def float_weights(self, width: int, depth: int, window: int) -> Unpacked:
        if depth != self.depth or self.format.words(self.format.run) > 1 or self.stripe_width:
            raise ValueError(f"Windows of {depth} values cannot be multiplied by {self.format}")
        return _Filter(width, depth, self.format.packed(width, self.grain), self, window)

    def parts(self, cpu: Cpu, rows: InPlace, width: int) -> tuple[Rows, Weights, Microkernel]:
        """Whole words serve a matrix, whose values come in the weights' order, so long as no span has two scales."""
        has_even_spans = self.format.group_size == self.depth or self.format.group_size % LINE == 0
        if not isinstance(rows, Matrix) or not has_even_spans or rows.depth != self.depth:
            return super().parts(cpu, rows, width)
        packed, usual_vectors = self.format.packed(width, self.grain), cpu.registers // 8  # in a tile
        if rows.count <= self.few_tiles * self.tile_height(cpu, max(1, rows.count), usual_vectors):
            return self.rows(rows), packed, self
        return self.rows(rows), _Words(width, self.depth, packed, self), self

    def rows(self, source: Matrix) -> Rows:
        is_ready = self.input == np.float32 and self.depth % self.span == 0
        return source if is_ready else _Converted(source, self.input, self.span)

    def dequantize(self, run: Columns, place: Index, scale: Scale) -> Vector:
        """The weight at one place in each lane's run."""
        number, excess = self.format.number(run, place), self.format.excess
        if scale.factor is None:
            return number
        if scale.zero is not None:
            number -= scale.zero + excess
        elif excess:
            number -= excess
        return number * scale.factor if scale.offset is None else fma(number, scale.factor, scale.offset)

    def unpack(self, run: Columns, first: int, scale: Scale) -> Iterator[Any]:
        """The weights for each step of the piece that starts at a place in a run."""
        return (self.dequantize(run, place, scale) for place in range(first, first + self.piece))

    def add_span(
        self, tile: Tile, rows: list[Pointer], k: Index, first: int, sums: Sums, scales: Sequence[Scale]
    ) -> Sums:
        """`rows` are at the start of the slice. The span starts `first` values into the grain at depth `k`."""
        starts = [row + (k + first - tile.slice.start) // self.per_step for row in rows]
        if tile.weights.is_prepared:
            steps, ahead = self.span // self.per_step, tile.ahead(k + first, self.per_step)
            panels, is_pinned = tile.weights.read(tile, k + first), module().cpu.registers <= 16
            return tiles.multiply(sums, starts, panels, steps, steps, 1, ahead, self.add_product, is_short=is_pinned)

        def unpack(run: Columns, vector: int) -> Iterator[Any]:
            return self.unpack(run, first, scales[vector])

        panels, ahead, count = tile.weights.read(tile, k), tile.ahead(k + first, self.piece), self.span // self.piece
        steps, words = self.piece // self.per_step, self.format.words(self.format.run)
        return tiles.multiply(sums, starts, panels, count, count, 1, ahead, self.add_product, unpack, steps, words)

    def tile_scales(self, tile: Tile, k: Index) -> list[Scale]:
        width = tile.weights.width
        columns = range(0, width, module().cpu.lanes)
        return [self.format.scale(tables, width, k, at) for tables in tile.weights.tables(tile) for at in columns]

    def add_run(self, tile: Tile, rows: list[Pointer], k: Index, sums: Sums) -> Sums:
        if tile.weights.is_prepared:  # floats have no scale to stop for, once they are dequantized
            return super().add_run(tile, rows, k, sums)

        def add_grain(k: Int, sums: Sums) -> Sums:
            for first in range(0, self.grain, self.span):
                sums = self.add_span(tile, rows, k, first, sums, self.tile_scales(tile, k + first))
            return sums

        return fold(tile.slice.start, tile.slice.stop, add_grain, sums, self.grain)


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
    """Each piece becomes the words of its steps."""

    microkernel: Narrow

    share = 3 / 8  # the more panels an item has, the less often the rows are read

    @property
    def bits(self) -> int:
        return 8 * self.microkernel.input.itemsize

    def unpack(self, panel: Sequence[Pointer], start: Index, stop: Index, target: Pointer) -> None:
        narrow, width, count = self.microkernel, self.width, self.source.stripes
        stripes, tables, lanes = panel[:count], panel[count:], width // count
        format, columns = narrow.format, range(0, width, module().cpu.lanes)
        for k in loop(start, stop, narrow.grain):
            for first in range(0, narrow.grain, narrow.span):
                scales = [format.scale(tables if narrow.adds_floats else [], width, k + first, at) for at in columns]
                for run in loop(k, k + narrow.span, narrow.piece):
                    line = target + (run + first - start) // narrow.per_step * width
                    for column, scale in zip(columns, scales):
                        source = Columns(stripes[column // lanes] + format.words(run) * lanes, lanes, column % lanes)
                        for step, weights in enumerate(narrow.unpack(source, first, scale)):
                            line[step * width + column] = weights


@dataclass(frozen=True)
class _Filter(Unpacked):
    """Floats, a value of the depth at a time. The depth runs over the `window` first, and the words over channels."""

    microkernel: Narrow
    window: int

    def unpack(self, panel: Sequence[Pointer], start: Index, stop: Index, target: Pointer) -> None:
        (words, *tables), narrow, format = panel, self.microkernel, self.microkernel.format
        channels = narrow.depth // self.window
        for columns, mask in bundles(self.width, 4):

            def scales(k: Index, columns: list[Index] = columns, mask: Mask | None = mask) -> list[Scale]:
                return [format.scale(tables, self.width, k, column, mask) for column in columns]

            of_whole_rows = scales(0) if format.group_size == narrow.depth else None
            for k in loop(start, stop):
                stored = k % channels * self.window + k // channels
                source, line = words + stored // format.run * self.width, target + (k - start) * self.width
                for column, scale in zip(columns, of_whole_rows or scales(stored)):
                    weights = narrow.dequantize(Columns(source, self.width, column, mask), stored % format.run, scale)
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
