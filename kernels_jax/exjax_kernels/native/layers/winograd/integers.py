"""Winograd's method on bytes, which is exact. It is for processors without a dot product of bytes."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from exjax_kernels.native.gemm.microkernels.bytes import WORD
from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.tiles import Sums, multiply, store_sums, tile_height
from exjax_kernels.native.gemm.weights import Packed
from exjax_kernels.native.language.byte_moves import load_bytes, moved
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.dots import INT8, SIGN_BITS, byte_pairs, dot_pairs, on_pairs
from exjax_kernels.native.language.functions import smaller, where
from exjax_kernels.native.language.kernel import LINE, ceil_div, dtype_of, even_part, round_up, typed
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Bool, Index, Int, Ints, Pointer
from exjax_kernels.native.language.vector_loops import vectors
from exjax_kernels.native.layers.winograd.integer_transforms import (
    MOST_CHANNELS,
    Pairs,
    from_points,
    input_to_points,
    unscaled,
    window_to_points,
)
from exjax_kernels.native.layers.winograd.patches import OUTPUTS, POINTS, PatchKernel, scatter

_INT8 = np.dtype(np.int8)
_MOST_PATCHES = 48  # that share one transform of the weights


@dataclass(frozen=True)
class ByteWinograd(PatchKernel):
    """It reads `WordPanels`, to which 128 was added if they are `is_unsigned`.

    A word of four channels becomes two pairs of int16. So a row at a point has two halves: the pairs of each word's
    even bytes, and then those of the odd ones.
    """

    is_unsigned: bool

    def shifted(self, zero_point: int) -> int:
        return moved(zero_point, dtype_of(self.input), _INT8)

    @property
    def weights(self) -> Packed:
        return Packed(self.width, (typed((9 * self.words, self.width, WORD), np.int8),), 8)

    @property
    def pays(self) -> bool:
        """A step of the screened product takes 0.6 of the time of two steps of this one."""
        if self.cpu.byte_dot or self.channels % WORD or self.words < self.cpu.lanes or not self.patches:
            return False
        direct_steps = 9 * self.words * math.prod(self.output.shape[:-1]) * self.panels * self.vectors
        return self.cost < 0.6 * 4 * direct_steps

    @property
    def words(self) -> int:
        return self.channels // WORD

    @property
    def half(self) -> int:
        return round_up(self.words, self.cpu.lanes)

    @property
    def slice(self) -> int:
        """The words that are summed at a time."""
        return even_part(self.words, MOST_CHANNELS // WORD)

    @functools.cached_property
    def height(self) -> int:
        """A register holds each product before it is added."""
        return tile_height(replace(self.cpu, registers=self.cpu.registers - 1), self.patches, self.vectors)

    @property
    def block(self) -> int:
        return self.height * even_part(ceil_div(self.patches, self.height), _MOST_PATCHES // self.height)

    @property
    def cost(self) -> int:
        rows, vectors = round_up(self.patches, self.height), self.panels * self.vectors
        products = 4 * POINTS**2 * rows * self.words * vectors
        weight_transforms = 300 * self.blocks * self.words * vectors
        sum_transforms = 300 * rows * ceil_div(self.words, self.slice) * vectors
        input_transforms = 600 * rows * self.words // self.cpu.lanes
        return products + weight_transforms + sum_transforms + input_transforms

    @property
    def input_pitch(self) -> int:
        return _odd_lines(self.block * 2 * self.half)

    @property
    def weight_pitch(self) -> int:
        return _odd_lines(2 * self.slice * self.width)

    @property
    def sum_pitch(self) -> int:
        return _odd_lines(self.block * self.width)

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(
            unpacked=self.weights.scratch(1),
            inputs=typed((POINTS, POINTS, self.input_pitch), np.int32),
            weights=typed((POINTS, POINTS, self.weight_pitch), np.int32),
            sums=typed((POINTS, POINTS, self.sum_pitch), np.int32),
            outputs=typed((OUTPUTS, OUTPUTS, self.sum_pitch), np.int32),
        )

    def transform_inputs(self, x: Pointer, first: Int, scratch: Scratch) -> None:
        for row in loop(0, self.patches_from(first)):
            self._transform_patch(x, first + row, scratch.inputs + row * (2 * self.half))

    def _transform_patch(self, x: Pointer, patch: Index, target: Pointer) -> None:
        lanes, pitch = self.cpu.lanes, self.input_pitch
        for i in loop(0, POINTS):
            line, sources = target + i * (POINTS * pitch), [self.source(x, patch, i, j) for j in range(POINTS)]
            for word, _ in vectors(self.words):
                row = [load_bytes(source + word * WORD, WORD * lanes, _INT8) for source in sources]
                for half, pairs in enumerate(zip(*(byte_pairs(bytes, INT8) for bytes in row))):
                    points = input_to_points([*map(Pairs, pairs)])
                    scatter(line + word + half * self.half, pitch, [point.ints for point in points])
        for j in loop(0, POINTS):
            for at in loop(0, 2 * self.half, lanes):
                column = target + (j * pitch + at)
                points = input_to_points([Pairs(column.load_ints(i * POINTS * pitch)) for i in range(POINTS)])
                scatter(column, POINTS * pitch, [point.ints for point in points])

    def convolve(self, x: Pointer, weights: Pointer, first: Int, panel: Int, writer: Writer, scratch: Scratch) -> None:
        count, pitch = self.patches_from(first), self.sum_pitch
        for word in loop(0, self.words, self.slice):
            length = smaller(self.words - word, self.slice)
            self._transform_weights(weights + word * self.width, length, scratch.weights)
            for point in loop(0, POINTS**2):
                self._multiply_at(point, word, length, count, scratch)
            for at in loop(0, count * self.width, self.cpu.lanes):
                self._add_outputs(scratch.sums + at, scratch.outputs + at, self.slice < self.words and word > 0)
        for row in loop(0, count):
            outputs = scratch.outputs + row * self.width
            self.store(writer, first + row, panel, outputs, down=OUTPUTS * pitch, across=pitch)

    def _transform_weights(self, weights: Pointer, length: Index, target: Pointer) -> None:
        flip, pitch = SIGN_BITS * self.is_unsigned, self.weight_pitch
        for half in loop(0, 2):
            for at in loop(0, length * self.width, self.cpu.lanes):
                words = [(weights + at).load_ints(tap * self.words * self.width) ^ flip for tap in range(9)]
                # The half's bytes go to the top of each int16, and come down with their signs.
                taps = [Pairs(on_pairs("ashr", word << Ints.of(8 - 8 * half), 0x80008)) for word in words]
                start = target + (half * (self.slice * self.width) + at)
                for i, line in enumerate(zip(*(window_to_points(taps[j::3]) for j in range(3)))):
                    scatter(start + i * POINTS * pitch, pitch, [point.ints for point in window_to_points(line)])

    def _multiply_at(self, point: Int, word: Int, length: Int, count: Int, scratch: Scratch) -> None:
        """The block times `length` words from `word`. Sums of the last tile that are past the patches go unread."""
        inputs = scratch.inputs + (point * self.input_pitch + word)
        weights, sums = scratch.weights + point * self.weight_pitch, scratch.sums + point * self.sum_pitch
        for top in loop(0, count, self.height):
            store_sums(sums + top * self.width, self._tile(inputs + top * (2 * self.half), weights, length))

    def _tile(self, inputs: Pointer, weights: Pointer, length: Int) -> Sums:
        def add_half(half: Int, sums: Sums) -> Sums:
            first, panel = inputs + half * self.half, weights + half * (self.slice * self.width)
            rows = [first + row * 2 * self.half for row in range(self.height)]
            return multiply(sums, rows, [panel], length, 1, add_product=lambda x, w, total: total + dot_pairs(x, w))

        return fold(0, 2, add_half, [[Ints.of(0)] * self.vectors for _ in range(self.height)])

    def _add_outputs(self, sums: Pointer, outputs: Pointer, has_begun: Bool | bool) -> None:
        pitch = self.sum_pitch
        columns = ([sums.load_ints((i * POINTS + j) * pitch) for i in range(POINTS)] for j in range(POINTS))
        for i, line in enumerate(zip(*map(from_points, columns))):
            for j, result in enumerate(from_points(line)):
                slot = outputs + (i * OUTPUTS + j) * pitch
                slot[0] = unscaled(result) + where(has_begun, slot.load_ints(), 0)


def _odd_lines(size: int) -> int:
    """From one point's matrix to the next. An odd number of lines spreads the points over the cache's sets."""
    return round_up(size, 2 * LINE) + LINE
