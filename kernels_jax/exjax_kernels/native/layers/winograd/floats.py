"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), which takes 36 multiplications for 16 outputs in place of 144.

A patch of 6 × 6 inputs and the window are both transformed to values at 6 × 6 points. Each point is a product over
the channels, and a third transform gives the outputs. The weights are transformed as they are used, a slice at a time.
So they are packed as for any convolution, and take a quarter of the memory and bandwidth that transformed ones would.

The transforms spread rounding errors and NaNs over a whole patch, so one that fails the screen is done again directly.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.store import Columns, Output, Writer, for_panel
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.functions import any_lane, fma, smaller, where, zeros
from exjax_kernels.native.language.kernel import LINE, Kernel, Shape, ceil_div, round_up, unravel
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.layers.geometry import Axis, pixel
from exjax_kernels.native.layers.winograd import screen
from exjax_kernels.native.layers.winograd.float_transforms import from_points, input_to_points, window_to_points

# What the transforms cost, counted in multiplications: of a window, and of a channel of a patch, in or out.
_WINDOW_COST, _PATCH_COST = 140, 500
# A patch has a product over the channels at each of its points, and then one for each of the screen's bounds.
_POINTS, _PRODUCTS = 36, 38


@dataclass(frozen=True)
class Winograd(Kernel):
    """An item is a block of patches times a panel. A thread keeps the block that it transformed last."""

    input: Shape
    axes: tuple[Axis, ...]
    width: int
    output: Output

    def __post_init__(self) -> None:
        tiles.check_width(self.cpu, self.width)

    @property
    def grid(self) -> list[int]:
        return [self.input[0], *(ceil_div(axis.outputs, 4) for axis in self.axes)]

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def channels(self) -> int:
        return self.input[-1]

    @property
    def panels(self) -> int:
        return ceil_div(self.output.shape[-1], self.width)

    @property
    def vectors(self) -> int:
        return self.width // self.cpu.lanes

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
    def fewest_blocks(self) -> int:
        """A block's sums take a quarter of L2, or more to pay for transforming the weights."""
        return ceil_div(self.patches, max(32, self.cpu.l2 // 4 // (4 * _POINTS * self.width)))

    @functools.cached_property
    def block(self) -> int:
        """Patches in an item."""
        blocks = self.fewest_blocks
        # Threads that share a block each transform it, and those that don't each transform the weights.
        if _PATCH_COST * self.patches > _WINDOW_COST * self.panels * self.width:
            blocks = max(blocks, min(round_up(blocks, self.cpu.threads), self.patches // 16))
        return ceil_div(self.patches, blocks)

    @functools.cached_property
    def height(self) -> int:
        return tiles.tile_height(self.cpu, self.block, self.vectors)

    @property
    def sweep(self) -> int:
        return ceil_div(self.block, self.height)

    @property
    def blocks(self) -> int:
        return ceil_div(self.patches, self.block)

    @property
    def operands(self) -> list[Shape]:
        return [self.input, *self.output.operands((1, self.panels, 9 * self.channels, self.width))]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    @property
    def items(self) -> int:
        return self.blocks * self.panels

    @property
    def cost(self) -> int:
        return _PRODUCTS * (self.patches + 3) * self.channels * self.panels * self.vectors

    def point_size(self, columns: int) -> int:
        """Floats from one point's matrix to the next. The extra line spreads them over the cache's sets."""
        return self.sweep * self.height * columns + LINE

    @property
    def scratch_sizes(self) -> list[int]:
        """Of the number of the block held, its inputs at the points, the sums there, and room for a transform."""
        inputs = self.channels // self.slice * _PRODUCTS * self.point_size(self.slice)
        return [
            LINE,
            inputs,
            _PRODUCTS * self.point_size(self.width),
            max(18 * (self.slice * self.width + LINE), 40 * self.width),
        ]

    @property
    def scratch(self) -> int:
        return sum(self.scratch_sizes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        x, writer = operands[0], Writer(self.output, iter(operands[1:]), results[0])
        held, inputs, sums, spare = (scratch + sum(self.scratch_sizes[:part]) for part in range(4))
        block, panel = item // self.panels, item % self.panels
        first, weights = block * self.block, writer.weights[0] + panel * (9 * self.channels * self.width)
        with when(~any_lane(held.splat().equals(block))):
            held[0] = Vector.of(block)
            # Rows that only fill the last tile get a patch too, since what the scratch held could be slow denormals.
            for row in loop(0, self.sweep * self.height):
                self.transform_patch(x, smaller(first + row, self.patches - 1), inputs + row * self.slice, spare)
        self.multiply(inputs, weights, sums, spare)
        for row in loop(0, smaller(self.block, self.patches - first)):
            totals, outputs = sums + row * self.width, spare + 24 * self.width
            check = self.transform_sums(totals, outputs, spare)
            with when(any_lane(check.is_nan() | self.fails_screen(inputs + row * self.slice, totals))):
                self.convolve_directly(x, weights, first + row, outputs)
            self.finish(writer, outputs, first + row, panel)

    def source(self, x: Pointer, patch: Index, down: Index, across: Index) -> Pointer:
        """The channels of one of a patch's inputs."""
        image, *place = unravel(patch, self.grid)
        i, j = (Int.of(4 * at + shift - axis.low) for at, shift, axis in zip(place, (down, across), self.axes))
        inside = i.within(self.input[1]) & j.within(self.input[2])
        return where(inside, x + pixel(image, (i, j), self.input[1:3]) * self.channels, zeros(self.channels))

    def transform_patch(self, x: Pointer, patch: Index, inputs: Pointer, spare: Pointer) -> None:
        size, lanes, point = self.slice, self.cpu.lanes, self.point_size(self.slice)
        for part in loop(0, self.channels // size):
            target = inputs + part * (_PRODUCTS * point)
            for i in loop(0, 6):
                sources = [self.source(x, patch, i, j) + part * size for j in range(6)]
                for c in loop(0, size, lanes):
                    row = [source[c] for source in sources]
                    _scatter(spare + i * size + c, 6 * size, [*input_to_points(row), *screen.row_sizes(row)])
            for j in loop(0, 6):
                for c in loop(0, size, lanes):
                    column = spare + (j * 6 * size + c)
                    _scatter(target + (j * point + c), 6 * point, input_to_points([column[i * size] for i in range(6)]))
            self.bound_inputs(patch, spare + 6 * 6 * size, target + _POINTS * point)

    def bound_inputs(self, patch: Index, row_sizes: Pointer, target: Pointer) -> None:
        size = self.slice
        largest, left, right = (row_sizes + number * 6 * size for number in range(3))
        # At the image's edge, the windows of a patch's lower or right half may not exist.
        _, down, across = unravel(patch, self.grid)
        has_lower, has_right = (4 * at + 2 < axis.outputs for at, axis in zip((down, across), self.axes))
        tops, sides = [1, where(has_lower, 3, 1)], [left, where(has_right, right, left)]
        corners = [side + top * size for top in tops for side in sides]
        for c in loop(0, size, self.cpu.lanes):
            squares = [corner[c] + corner[c + size] for corner in corners]
            bounds = screen.input_bounds([largest[c + i * size] for i in range(6)], squares)
            _scatter(target + c, self.point_size(size), bounds)

    def multiply(self, inputs: Pointer, weights: Pointer, sums: Pointer, spare: Pointer) -> None:
        size, width, lanes = self.slice, self.width, self.cpu.lanes
        tap, pace, room = self.channels * width, ceil_div(width, 4 * self.sweep), size * width + LINE
        # A slice of the weights at the four inner points: of each of the window's columns, and then of one line.
        columns, inner, bounds = [spare + 4 * j * room for j in range(3)], spare + 12 * room, spare + 16 * room
        for part in loop(0, self.channels // size):
            window = weights + part * (size * width)
            following = window + where(part < self.channels // size - 1, size * width, 8 * tap + size * width)
            for at in loop(0, size * width, lanes):
                taps = [(window + number * tap)[at] for number in range(9)]
                for across, column in enumerate(columns):
                    _scatter(column + at, room, window_to_points(taps[across::3]))
                _scatter(bounds + at, room, screen.weight_bounds(taps))
            for number in loop(0, _PRODUCTS - _POINTS):
                self.multiply_at(_POINTS + number, part, inputs, bounds + number * room, sums)
            for i in loop(0, 6):
                line = [self.weights_at(i, window + j * tap, window + (6 + j) * tap, columns[j]) for j in range(3)]
                for at in loop(0, size * width, lanes):
                    _scatter(inner + at, room, window_to_points([weight[at] for weight in line]))
                for j in loop(0, 6):
                    point, panel = 6 * i + j, self.weights_at(j, line[0], line[2], inner)
                    # Four points share the prefetching of each of the next slice's nine taps.
                    ahead = following + (point // 4 * tap + point % 4 * (self.sweep * pace * size))
                    self.multiply_at(point, part, inputs, panel, sums, [tiles.Ahead(ahead, pace)])

    def multiply_at(
        self, point: Int, part: Int, inputs: Pointer, panel: Pointer, sums: Pointer, ahead: Sequence[tiles.Ahead] = ()
    ) -> None:
        """Adds a slice of the channels to the block's sums at one point."""
        size, width, height = self.slice, self.width, self.height
        for tile in loop(0, self.sweep):
            top = inputs + ((part * _PRODUCTS + point) * self.point_size(size) + tile * (height * size))
            slot = sums + (point * self.point_size(width) + tile * (height * width))
            rows = [top + row * size for row in range(height)]
            streams = [tiles.Ahead(stream.start + tile * (stream.pace * size), stream.pace) for stream in ahead]
            totals = tiles.resume_sums(slot, height, self.vectors, part.equals(0))
            tiles.store_sums(slot, tiles.multiply(totals, rows, [panel], size, size, ahead=streams))

    def weights_at(self, point: Int, first: Pointer, last: Pointer, inner: Pointer) -> Pointer:
        """At the outer two points, the weights are the first tap and the last."""
        between = inner + (point - 1) * (self.slice * self.width + LINE)
        return where(point.equals(0), first, where(point.equals(5), last, between))

    def transform_sums(self, sums: Pointer, outputs: Pointer, spare: Pointer) -> Vector:
        """Writes 16 rows of outputs. The result is NaN in the lanes where any of them is not finite."""
        width, lanes, point = self.width, self.cpu.lanes, self.point_size(self.width)
        for j in loop(0, 6):
            for c in loop(0, width, lanes):
                column = sums + (j * point + c)
                _scatter(spare + (j * 4 * width + c), width, from_points([column[6 * i * point] for i in range(6)]))

        def transform_row(at: Int, check: Vector) -> Vector:
            values = from_points([(spare + at)[j * 4 * width] for j in range(6)])
            _scatter(outputs + at, 4 * width, values)
            return fma((values[0] + values[1]) + (values[2] + values[3]), 0.0, check)

        return fold(0, 4 * width, transform_row, 0.0, step=lanes)

    def fails_screen(self, inputs: Pointer, sums: Pointer) -> Mask:
        """For one patch."""
        lanes, point = self.cpu.lanes, self.point_size(self.slice)

        def add_channels(c: Int, totals: screen.Totals) -> screen.Totals:
            bounds = inputs + ((c // self.slice * _PRODUCTS + _POINTS) * point + c % self.slice)
            return totals.add(bounds[0], bounds[point])

        failures = [fold(0, self.channels, add_channels, screen.Totals(), step=lanes).has_outlier()]
        upper, lower = (sums + number * self.point_size(self.width) for number in range(_POINTS, _PRODUCTS))
        failures += [screen.is_uneven(upper[c], lower[c]) for c in range(0, self.width, lanes)]
        return functools.reduce(operator.or_, failures)

    def convolve_directly(self, x: Pointer, weights: Pointer, patch: Index, outputs: Pointer) -> None:
        """A tile is one of the patch's columns."""
        for j in loop(0, 4):

            def add_tap(tap: Int, sums: tiles.Sums, j: Int = j) -> tiles.Sums:
                sources = [self.source(x, patch, i + tap // 3, j + tap % 3) for i in range(4)]
                return tiles.multiply(sums, sources, [weights + tap * (self.channels * self.width)], self.channels, 1)

            tiles.store_sums(outputs + 4 * j * self.width, fold(0, 9, add_tap, tiles.zero_sums(4, self.vectors)))

    def finish(self, writer: Writer, outputs: Pointer, patch: Index, panel: Int) -> None:
        image, down, across = unravel(patch, self.grid)
        _, *space, channels = self.output.shape

        def write(columns: Columns) -> None:
            for i in loop(0, smaller(space[0] - 4 * down, 4)):
                for j in loop(0, smaller(space[1] - 4 * across, 4)):
                    row = pixel(image, (4 * down + i, 4 * across + j), space)
                    for column, mask in columns:
                        total = (outputs + (4 * j + i) * self.width)[column]
                        writer.write(row, panel * self.width + column, mask, [total])

        for_panel(panel, self.width, channels, write)


def _scatter(start: Pointer, spacing: int, values: Sequence[Vector]) -> None:
    for number, value in enumerate(values):
        start[number * spacing] = value
