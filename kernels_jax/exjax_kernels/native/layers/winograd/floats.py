"""Winograd's method in float32.

The transforms spread rounding errors and NaNs over a whole patch, so one that fails the screen is done again directly.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.functions import any_lane, fma, larger, smaller, where
from exjax_kernels.native.language.kernel import LINE, ceil_div, round_up, typed
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Bool, Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.layers.winograd import screen
from exjax_kernels.native.layers.winograd.float_transforms import from_points, input_to_points, window_to_points
from exjax_kernels.native.layers.winograd.patches import OUTPUTS, POINTS, PatchKernel, scatter

# What the transforms cost, counted in multiplications: of a window, and of a channel of a patch, in or out.
_WINDOW_COST, _PATCH_COST = 140, 500
# A patch has a product over the channels at each of its points, and then one for each of the screen's two bounds.
_BOUNDS = POINTS**2
_PRODUCTS = _BOUNDS + 2
_INNER = POINTS - 2  # the points along a side at which the weights are not simply the first tap or the last


@dataclass(frozen=True)
class Winograd(PatchKernel):
    microkernel: Microkernel

    @property
    def weights(self) -> Packed | Unpacked:
        return self.microkernel.float_weights(self.width, 9 * self.channels, window=9)

    @property
    def pays(self) -> bool:
        """Whether it is clearly faster than the direct convolution. The threads have no say: the bits would differ."""
        channels, columns = self.channels, self.panels * self.width
        if not (channels and columns and self.patches) or channels % self.cpu.lanes:
            return False
        transforms = _WINDOW_COST * self.fewest_blocks * channels * columns
        transforms += _PATCH_COST * self.patches * (channels + columns)
        direct = 9 * math.prod(self.output.shape[:-1]) * channels * columns
        return _PRODUCTS * self.patches * channels * columns + transforms < 0.8 * direct

    @functools.cached_property
    def slice(self) -> int:
        """Channels at a time: a point's weights take a quarter of L1, within limits."""
        most = min(max(32, self.cpu.l1 // 4 // (4 * self.width)), 64)
        return max(count for count in range(self.cpu.lanes, most + 1, self.cpu.lanes) if self.channels % count == 0)

    @property
    def slices(self) -> int:
        return self.channels // self.slice

    @property
    def fewest_blocks(self) -> int:
        """A block's sums take a quarter of L2, or more to pay for transforming the weights."""
        return ceil_div(self.patches, max(32, self.cpu.l2 // 4 // (4 * POINTS**2 * self.width)))

    @functools.cached_property
    def block(self) -> int:
        blocks = self.fewest_blocks
        # Threads that share a block each transform it, and those that don't each transform the weights.
        if _PATCH_COST * self.patches > _WINDOW_COST * self.panels * self.width:
            blocks = max(blocks, min(round_up(blocks, self.cpu.threads), self.patches // 16))
        return ceil_div(self.patches, blocks)

    @functools.cached_property
    def height(self) -> int:
        return tiles.tile_height(self.cpu, self.block, self.vectors)

    @property
    def tile_count(self) -> int:
        return ceil_div(self.block, self.height)

    @property
    def cost(self) -> int:
        return _PRODUCTS * (self.patches + 3) * self.channels * self.panels * self.vectors

    # The floats from one point's matrix to the next. The extra line spreads them over the cache's sets.
    @property
    def input_pitch(self) -> int:
        return self.tile_count * self.height * self.slice + LINE

    @property
    def weight_pitch(self) -> int:
        return self.slice * self.width + LINE

    @property
    def sum_pitch(self) -> int:
        return self.tile_count * self.height * self.width + LINE

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(
            # The block at the points, and for each of its patches whether the input alone fails the screen.
            inputs=(self.slices, _PRODUCTS, self.input_pitch),
            has_outlier=typed((self.tile_count * self.height,), np.int32),
            sums=(_PRODUCTS, self.sum_pitch),
            unpacked=self.weights.scratch(1),
            # A slice of the weights at the inner points: down each of the window's columns, and then along one line.
            weight_columns=(3, _INNER, self.weight_pitch),
            weight_line=(_INNER, self.weight_pitch),
            weight_bounds=(2, self.weight_pitch),
            filter_sizes=(2, self.width),  # the largest of the upper bounds so far, and their total
            # One patch, between the transforms along its two axes. The input's also has the screen's three row sizes.
            half_inputs=(POINTS + 3, POINTS, self.slice),
            half_outputs=(POINTS, OUTPUTS, self.width),
            outputs=(OUTPUTS, OUTPUTS, self.width),  # by column, and then by row
        )

    def transform_inputs(self, x: Pointer, first: Int, scratch: Scratch) -> None:
        # Rows that only fill the last tile get a patch too, since what the scratch held could be slow denormals.
        for row in loop(0, self.tile_count * self.height):
            patch, inputs = smaller(first + row, self.patches - 1), scratch.inputs + row * self.slice
            for part in loop(0, self.slices):
                target = inputs + part * (_PRODUCTS * self.input_pitch)
                self._transform_slice(x, patch, part * self.slice, target, scratch.half_inputs)
            scratch.has_outlier.store_int(row, where(self._has_outlier(inputs), 1, 0))

    def _transform_slice(self, x: Pointer, patch: Index, channel: Int, target: Pointer, halfway: Pointer) -> None:
        size, lanes, pitch = self.slice, self.cpu.lanes, self.input_pitch
        for i in loop(0, POINTS):
            sources = [self.source(x, patch, i, j) + channel for j in range(POINTS)]
            for c in loop(0, size, lanes):
                row = [source[c] for source in sources]
                scatter(halfway + i * size + c, POINTS * size, [*input_to_points(row), *screen.row_sizes(row)])
        for j in loop(0, POINTS):
            for c in loop(0, size, lanes):
                start = halfway + (j * (POINTS * size) + c)
                column = [start[i * size] for i in range(POINTS)]
                scatter(target + (j * pitch + c), POINTS * pitch, input_to_points(column))
        self._bound_inputs(patch, halfway + POINTS**2 * size, target + _BOUNDS * pitch)

    def _bound_inputs(self, patch: Index, row_sizes: Pointer, target: Pointer) -> None:
        size = self.slice
        largest, left, right = (row_sizes + number * POINTS * size for number in range(3))
        # At the image's edge, the windows of a patch's lower or right half may not exist.
        has_lower, has_right = (at + 2 < axis.outputs for at, axis in zip(self.corner(patch)[1:], self.axes))
        tops, sides = [1, where(has_lower, 3, 1)], [left, where(has_right, right, left)]
        corners = [side + top * size for top in tops for side in sides]
        for c in loop(0, size, self.cpu.lanes):
            squares = [corner[c] + corner[c + size] for corner in corners]
            bounds = screen.input_bounds([largest[c + i * size] for i in range(POINTS)], squares)
            scatter(target + c, self.input_pitch, bounds)

    def _has_outlier(self, inputs: Pointer) -> Bool:
        def add_channels(c: Int, totals: screen.Totals) -> screen.Totals:
            part, channel = c // self.slice, c % self.slice
            bounds = inputs + ((part * _PRODUCTS + _BOUNDS) * self.input_pitch + channel)
            return totals.add(bounds[0], bounds[self.input_pitch])

        return any_lane(fold(0, self.channels, add_channels, screen.Totals(), step=self.cpu.lanes).has_outlier())

    def convolve(self, x: Pointer, weights: Pointer, first: Int, panel: Int, writer: Writer, scratch: Scratch) -> None:
        for part in loop(0, self.slices):
            self._multiply_slice(weights, part, scratch)
        sizes = scratch.filter_sizes
        limits = {c: screen.filter_limit(sizes[c], sizes[self.width + c]) for c in range(0, self.width, self.cpu.lanes)}
        for row in loop(0, self.patches_from(first)):
            sums = scratch.sums + row * self.width
            fails = any_lane(self._transform_sums(sums, scratch) | self._is_uneven(sums, limits))
            with when(fails | (scratch.has_outlier.load_int(row) > 0)):
                self._convolve_directly(x, weights, first + row, scratch.outputs)
            self.store(writer, first + row, panel, scratch.outputs, down=self.width, across=OUTPUTS * self.width)

    def _multiply_slice(self, weights: Pointer, part: Int, scratch: Scratch) -> None:
        """Transforms a slice of a panel, a line of points at a time, and adds its products to the block's sums."""
        size, lanes, pitch = self.slice * self.width, self.cpu.lanes, self.weight_pitch
        tap = self.channels * self.width  # the floats from one to the next
        window = weights + part * size
        columns = [scratch.weight_columns + j * _INNER * pitch for j in range(3)]
        for at in loop(0, size, lanes):
            taps = [(window + number * tap)[at] for number in range(9)]
            for across, column in enumerate(columns):
                scatter(column + at, pitch, window_to_points(taps[across::3]))
            scatter(scratch.weight_bounds + at, pitch, screen.weight_bounds(taps))
        self._add_filter_sizes(part, scratch)
        for bound in loop(0, 2):
            self._multiply_at(_BOUNDS + bound, part, scratch.weight_bounds + bound * pitch, scratch)

        # Four points share the prefetching of each of the next slice's nine taps. The next panel follows the last.
        following = window + where(part < self.slices - 1, size, 8 * tap + size)
        pace = ceil_div(self.width, 4 * self.tile_count)
        quarter = self.tile_count * pace * self.slice
        for i in loop(0, POINTS):
            line = [self._weights_at(i, window + j * tap, columns[j], window + (6 + j) * tap) for j in range(3)]
            for at in loop(0, size, lanes):
                scatter(scratch.weight_line + at, pitch, window_to_points([weight[at] for weight in line]))
            for j in loop(0, POINTS):
                point, panel = POINTS * i + j, self._weights_at(j, line[0], scratch.weight_line, line[2])
                ahead = tiles.Ahead(following + (point // 4 * tap + point % 4 * quarter), pace)
                self._multiply_at(point, part, panel, scratch, [ahead])

    def _add_filter_sizes(self, part: Int, scratch: Scratch) -> None:
        def add(at: Int, sizes: tiles.Sums) -> tiles.Sums:
            uppers = [scratch.weight_bounds[at + c] for c in range(0, self.width, self.cpu.lanes)]
            return [list(map(larger, uppers, sizes[0])), list(map(operator.add, uppers, sizes[1]))]

        sizes = tiles.resume_sums(scratch.filter_sizes, 2, self.vectors, part.equals(0))
        tiles.store_sums(scratch.filter_sizes, fold(0, self.slice * self.width, add, sizes, self.width))

    def _weights_at(self, point: Int, first: Pointer, inner: Pointer, last: Pointer) -> Pointer:
        between = inner + (point - 1) * self.weight_pitch
        return where(point.equals(0), first, where(point.equals(POINTS - 1), last, between))

    def _multiply_at(
        self, point: Int, part: Int, panel: Pointer, scratch: Scratch, ahead: Sequence[tiles.Ahead] = ()
    ) -> None:
        """Adds a slice of the channels to the block's sums at one point."""
        size, height = self.slice, self.height
        for tile in loop(0, self.tile_count):
            top = scratch.inputs + ((part * _PRODUCTS + point) * self.input_pitch + tile * (height * size))
            slot = scratch.sums + (point * self.sum_pitch + tile * (height * self.width))
            rows = [top + row * size for row in range(height)]
            streams = [stream.after(tile * size) for stream in ahead]
            totals = tiles.resume_sums(slot, height, self.vectors, part.equals(0))
            tiles.store_sums(slot, tiles.multiply(totals, rows, [panel], size, size, ahead=streams))

    def _transform_sums(self, sums: Pointer, scratch: Scratch) -> Mask:
        """From one patch's sums to its outputs. Gives the lanes in which any of those is not finite."""
        lanes, pitch, column_size = self.cpu.lanes, self.sum_pitch, OUTPUTS * self.width
        for j in loop(0, POINTS):
            for c in loop(0, self.width, lanes):
                start = sums + (j * pitch + c)
                column = [start[i * POINTS * pitch] for i in range(POINTS)]
                scatter(scratch.half_outputs + (j * column_size + c), self.width, from_points(column))

        def transform_row(at: Int, check: Vector) -> Vector:
            values = from_points([(scratch.half_outputs + at)[j * column_size] for j in range(POINTS)])
            scatter(scratch.outputs + at, column_size, values)
            return fma((values[0] + values[1]) + (values[2] + values[3]), 0.0, check)

        return fold(0, column_size, transform_row, 0.0, step=lanes).is_nan()

    def _is_uneven(self, sums: Pointer, limits: dict[int, Vector]) -> Mask:
        upper, lower = sums + _BOUNDS * self.sum_pitch, sums + (_BOUNDS + 1) * self.sum_pitch
        failures = [screen.is_uneven(upper[c], lower[c], limit) for c, limit in limits.items()]
        return functools.reduce(operator.or_, failures)

    def _convolve_directly(self, x: Pointer, weights: Pointer, patch: Index, outputs: Pointer) -> None:
        """A tile is one of the patch's columns."""
        for j in loop(0, OUTPUTS):

            def add_tap(tap: Int, sums: tiles.Sums, j: Int = j) -> tiles.Sums:
                sources = [self.source(x, patch, i + tap // 3, j + tap % 3) for i in range(OUTPUTS)]
                return tiles.multiply(sums, sources, [weights + tap * (self.channels * self.width)], self.channels, 1)

            sums = fold(0, 9, add_tap, tiles.zero_sums(OUTPUTS, self.vectors))
            tiles.store_sums(outputs + j * (OUTPUTS * self.width), sums)
