"""An exact 3 × 3 convolution of bytes by Winograd's F(4 × 4, 3 × 3), for processors without their dot product."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from exjax_kernels.native.gemm.quantized.finish import Finish, Finisher
from exjax_kernels.native.gemm.quantized.moves import load_bytes, moved
from exjax_kernels.native.gemm.quantized.packing import WORD, BytePanels
from exjax_kernels.native.gemm.quantized.product import Sums
from exjax_kernels.native.gemm.store import Columns, for_panel
from exjax_kernels.native.gemm.tiles import tile_height
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.dots import INT8, SIGN_BITS, byte_pairs, dot_pairs, on_pairs
from exjax_kernels.native.language.functions import filled, smaller, where
from exjax_kernels.native.language.kernel import (
    LINE,
    Kernel,
    Shape,
    ceil_div,
    dtype_of,
    even_part,
    round_up,
    typed,
    unravel,
)
from exjax_kernels.native.language.sweeps import vectors
from exjax_kernels.native.language.values import Bool, Index, Int, Ints, Pointer
from exjax_kernels.native.layers.geometry import Axis
from exjax_kernels.native.layers.winograd.integer_transforms import (
    MOST_CHANNELS,
    POINTS,
    SIDE,
    Pairs,
    from_points,
    input_to_points,
    unscaled,
    window_to_points,
)

_INT8 = np.dtype(np.int8)
_MOST_PATCHES = 48  # that share one transform of the weights


@dataclass(frozen=True)
class ByteWinograd(Kernel):
    """Like `ByteProduct`, whose weights it reads. A row is a patch of 4 × 4 results; each point has a product."""

    input: Shape
    axes: tuple[Axis, ...]
    packing: BytePanels
    finish: Finish

    @property
    def pays(self) -> bool:
        """A step of the screened product takes 0.6 of the time of two steps of this one."""
        is_plain = [(axis.window, axis.stride, axis.dilation) for axis in self.axes] == [(3, 1, 1)] * 2
        channels, pixels = self.input[-1], math.prod(self.finish.result[:-1])
        if not is_plain or self.packing.groups > 1 or channels % WORD or channels < WORD * self.cpu.lanes or not pixels:
            return False
        return not self.cpu.byte_dot and self.cost < 0.6 * 4 * 9 * self.words * pixels * self.panels * self.vectors

    @property
    def words(self) -> int:
        return self.input[-1] // WORD

    @property
    def half(self) -> int:
        return round_up(self.words, self.cpu.lanes)

    @property
    def slice(self) -> int:
        """The words that are summed at a time."""
        return even_part(self.words, MOST_CHANNELS // WORD)

    @property
    def patches(self) -> list[int]:
        return [self.input[0], *(ceil_div(axis.outputs, SIDE) for axis in self.axes)]

    @property
    def vectors(self) -> int:
        return self.packing.width // self.cpu.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.finish.result[-1], self.packing.width)

    @functools.cached_property
    def height(self) -> int:
        return tile_height(replace(self.cpu, registers=self.cpu.registers - 1), math.prod(self.patches), self.vectors)

    @property
    def block(self) -> int:
        return self.height * even_part(ceil_div(math.prod(self.patches), self.height), _MOST_PATCHES // self.height)

    @property
    def grid(self) -> list[int]:
        return [ceil_div(math.prod(self.patches), self.block), self.panels]

    @property
    def operands(self) -> list[Shape]:
        packed = 1, self.panels, 9 * self.words, self.packing.width, WORD
        return [self.input, typed(packed, np.int8), *self.finish.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.finish.result]

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def cost(self) -> int:
        """The products, and the transforms of the weights, the sums and the input."""
        count, slices = round_up(math.prod(self.patches), self.height), ceil_div(self.words, self.slice)
        each = (4 * POINTS**2 * count + 300 * self.grid[0]) * self.words + 300 * count * slices
        return each * self.panels * self.vectors + 600 * count * self.words // self.cpu.lanes

    @property
    def _pitches(self) -> list[int]:
        """For one point: the patches, a slice of a panel, and their sums. An odd number of lines spreads the points."""
        sizes = 2 * self.block * self.half, 2 * self.slice * self.packing.width, self.block * self.packing.width
        return [round_up(size, 2 * LINE) + LINE for size in sizes]

    @property
    def scratch(self) -> int:
        """Which block is there, each of `_pitches` for all points, and the results' sums."""
        return LINE + POINTS**2 * sum(self._pitches) + SIDE**2 * self._pitches[2]

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        x, weights, *terms = operands
        block, panel = map(Int.of, unravel(item, self.grid))
        top, held, width = block * self.block, scratch.view(np.int32), self.packing.width
        count = smaller(math.prod(self.patches) - top, self.block)
        starts = itertools.accumulate((POINTS**2 * pitch for pitch in self._pitches), initial=LINE)
        inputs, filters, products, sums = (held + start for start in starts)
        with when(~held.load_int().equals(block)):
            held.store_int(0, block)
            for patch in loop(0, count):
                self._transform_input(x, top + patch, inputs + patch * (2 * self.half))
        for first in loop(0, self.words, self.slice):
            length = smaller(self.words - first, self.slice)
            self._transform_weights(weights.view(np.int32) + (panel * 9 * self.words + first) * width, length, filters)
            self._multiply(inputs + first, filters, count, length, products)
            for at in loop(0, count * width, self.cpu.lanes):
                self._add_results(products + at, sums + at, self.slice < self.words and first > 0)
        write = functools.partial(self._write, sums, top, count, panel * width, terms, results[0])
        for_panel(panel, width, self.finish.result[-1], write)

    def _transform_input(self, x: Pointer, patch: Index, target: Pointer) -> None:
        """A patch's row has the pairs of each word's even bytes, and then those of the odd ones."""
        (down, across), channels, lanes, pitch = self.axes, self.input[-1], self.cpu.lanes, self._pitches[0]
        image, row, column = map(Int.of, unravel(patch, self.patches))
        padding, left = filled(channels, self.finish.zero_point, x.dtype), column * SIDE - across.low
        for i in loop(0, POINTS):
            y, line = row * SIDE + i - down.low, target + i * (POINTS * pitch)
            first = x + ((image * down.size + y) * across.size + left) * channels
            inside = [y.within(down.size) & (left + j).within(across.size) for j in range(POINTS)]
            pixels = [where(is_inside, first + j * channels, padding) for j, is_inside in enumerate(inside)]
            for word, _ in vectors(self.words):
                halves = zip(*(byte_pairs(load_bytes(at + word * WORD, WORD * lanes, _INT8), INT8) for at in pixels))
                for half, values in enumerate(halves):
                    for j, point in enumerate(input_to_points([*map(Pairs, values)])):
                        line[word + (j * pitch + half * self.half)] = point.ints
        for across_point in loop(0, POINTS):
            for at in loop(0, 2 * self.half, lanes):
                places = [target + (across_point * pitch + at) + i * POINTS * pitch for i in range(POINTS)]
                for place, point in zip(places, input_to_points([Pairs(place.load_ints()) for place in places])):
                    place[0] = point.ints

    def _transform_weights(self, weights: Pointer, length: Index, target: Pointer) -> None:
        width, flip = self.packing.width, SIGN_BITS * self.packing.is_unsigned
        for half in loop(0, 2):
            for at in loop(0, length * width, self.cpu.lanes):
                words = [(weights + at).load_ints(tap * self.words * width) ^ flip for tap in range(9)]
                taps = [Pairs(on_pairs("ashr", word << Ints.of(8 - 8 * half), 0x80008)) for word in words]
                first = target + (half * (self.slice * width) + at)
                for i, line in enumerate(zip(*(window_to_points(taps[j::3]) for j in range(3)))):
                    for j, point in enumerate(window_to_points(line)):
                        first[(i * POINTS + j) * self._pitches[1]] = point.ints

    def _multiply(self, inputs: Pointer, filters: Pointer, count: Index, length: Index, products: Pointer) -> None:
        """The last tile may reach past the patches, where its sums are never read."""
        width, lanes, apart = self.packing.width, self.cpu.lanes, 2 * self.half
        for point in loop(0, POINTS**2):
            rows, weights, slots = (
                array + point * size for array, size in zip((inputs, filters, products), self._pitches)
            )
            for top in loop(0, count, self.height):

                def add_half(
                    half: Int, sums: Sums, rows: Pointer = rows + top * apart, weights: Pointer = weights
                ) -> Sums:
                    step = functools.partial(self._step, rows + half * self.half, weights + half * (self.slice * width))
                    return fold(0, length, step, sums)

                sums = fold(0, 2, add_half, [[Ints.of(0)] * self.vectors for _ in range(self.height)])
                for number, total in enumerate(itertools.chain(*sums)):
                    (slots + top * width)[number * lanes] = total

    def _step(self, rows: Pointer, weights: Pointer, k: Int, sums: Sums) -> Sums:
        columns = [(weights + k * self.packing.width).load_ints(v * self.cpu.lanes) for v in range(self.vectors)]
        inputs = ((rows + k).splat_ints(row * 2 * self.half) for row in range(self.height))
        return [[total + dot_pairs(x, w) for w, total in zip(columns, row)] for x, row in zip(inputs, sums)]

    def _add_results(self, products: Pointer, sums: Pointer, has_begun: Bool | bool) -> None:
        pitch = self._pitches[2]
        points = ([products.load_ints((i * POINTS + j) * pitch) for i in range(POINTS)] for j in range(POINTS))
        for i, line in enumerate(zip(*map(from_points, points))):
            for j, result in enumerate(from_points(line)):
                slot = sums + (i * SIDE + j) * pitch
                slot[0] = unscaled(result) + where(has_begun, slot.load_ints(), 0)

    def _write(
        self,
        sums: Pointer,
        top: Index,
        count: Index,
        left: Index,
        terms: Sequence[Pointer],
        result: Pointer,
        columns: Columns,
    ) -> None:
        down, across = self.axes
        zero = functools.partial(moved, current=dtype_of(self.input), wanted=_INT8)
        finisher = Finisher(self.finish, terms, result, [(left + at, mask) for at, mask in columns], zero)
        for patch in loop(0, count):
            image, row, column = map(Int.of, unravel(top + patch, self.patches))
            for i in loop(0, smaller(down.outputs - row * SIDE, SIDE)):
                first = (image * down.outputs + row * SIDE + i) * across.outputs + column * SIDE
                for j in loop(0, smaller(across.outputs - column * SIDE, SIDE)):
                    slot = sums + ((i * SIDE + j) * self._pitches[2] + patch * self.packing.width)
                    finisher.write(first + j, [slot.load_ints(at) for at, _ in columns])
