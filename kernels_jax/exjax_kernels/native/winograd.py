"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), which takes 36 multiplications for 16 outputs in place of 144.

A patch of 6 × 6 inputs and the window are both transformed to values at 6 × 6 points. Each point is a product over
the channels, and a third transform gives the outputs. The weights are transformed as they are used, a slice at a time.
So they are packed as for any convolution, and take a quarter of the memory and bandwidth that transformed ones would.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native import tiles
from exjax_kernels.native.control import fold, loop, when
from exjax_kernels.native.functions import any_lane, fma, smaller, where, zeros
from exjax_kernels.native.geometry import Axis, pixel
from exjax_kernels.native.kernel import LINE, Kernel, Shape, ceil_div, even_part, unravel
from exjax_kernels.native.language import Index, Int, Pointer, Vector
from exjax_kernels.native.output import Columns, Output, Writer, for_panel
from exjax_kernels.native.winograd_transforms import from_points, input_to_points, window_at, window_to_points

T = tiles.T
T.update(wslice=1.0, wblock=1.0, witems=1, wino=1)


@dataclass(frozen=True)
class Winograd(Kernel):
    """An item transforms a block of patches, and multiplies them by some of the panels."""

    input: Shape
    axes: tuple[Axis, ...]
    width: int
    output: Output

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
        """Whether it is clearly faster than the direct convolution. Both are counted in multiplications."""
        channels, columns = self.channels, self.panels * self.width
        if not (channels and columns and self.patches) or channels % self.cpu.lanes:
            return False
        transforms = 120 * self.blocks * channels * columns + 300 * self.patches * (channels + columns)
        direct = 9 * math.prod(self.output.shape[:-1]) * channels * columns
        return 36 * self.patches * channels * columns + transforms < 0.8 * direct

    @functools.cached_property
    def slice(self) -> int:
        """Channels at a time: the weights for one row of points should fit in L1."""
        most = max(32, int(T["wslice"] * self.cpu.l1) // (4 * 6 * self.width))
        return max(count for count in range(self.cpu.lanes, most + 1, self.cpu.lanes) if self.channels % count == 0)

    @functools.cached_property
    def block(self) -> int:
        """Patches in an item: what fits in L2 once transformed, but enough to pay for transforming the weights."""
        fitting = int(T["wblock"] * self.cpu.l2) // (4 * 36 * (self.channels + self.width))
        blocks = ceil_div(self.patches, max(T.get("wmin", 32), fitting))
        if blocks > self.cpu.threads:
            blocks += -blocks % self.cpu.threads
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
    def item_panels(self) -> int:
        """Items that share a block each transform it, so blocks are shared only to keep every thread busy."""
        return even_part(self.panels, max(1, self.panels // ceil_div(self.cpu.threads * T["witems"], self.blocks)))

    @property
    def operands(self) -> list[Shape]:
        return [self.input, *self.output.operands((1, self.panels, 9 * self.channels, self.width))]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    @property
    def items(self) -> int:
        return self.blocks * ceil_div(self.panels, self.item_panels)

    @property
    def cost(self) -> int:
        return 36 * (self.patches + 3) * self.channels * self.panels * self.vectors

    def point_size(self, columns: int) -> int:
        """Floats from one point's matrix to the next. The extra line spreads them over the cache's sets."""
        return self.sweep * self.height * columns + LINE

    @property
    def scratch_sizes(self) -> list[int]:
        """Of the inputs at the points, the sums at the points, and room for whichever transform is under way."""
        inputs = self.channels // self.slice * 36 * self.point_size(self.slice)
        return [inputs, 36 * self.point_size(self.width), max(36, 6 * self.width) * (self.slice + LINE)]

    @property
    def scratch(self) -> int:
        return sum(self.scratch_sizes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        x, writer = operands[0], Writer(self.output, iter(operands[1:]), results[0])
        inputs, sums, spare = (scratch + sum(self.scratch_sizes[:part]) for part in range(3))
        block, share = unravel(item, [self.blocks, self.items // self.blocks])
        first = block * self.block
        # Rows that only fill up the last tile repeat a patch, since whatever the scratch held could be slow denormals.
        for row in loop(0, self.sweep * self.height):
            self.transform_patch(x, smaller(first + row, self.patches - 1), inputs + row * self.slice, spare)
        for panel in loop(share * self.item_panels, smaller((share + 1) * self.item_panels, self.panels)):
            weights = writer.weights[0] + panel * (9 * self.channels * self.width)
            self.multiply(inputs, weights, sums, spare)
            for row in loop(0, smaller(self.block, self.patches - first)):
                outputs = spare + 24 * self.width
                with when(any_lane(self.transform_sums(sums + row * self.width, outputs, spare).is_nan())):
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
            for i in loop(0, 6):
                sources = [self.source(x, patch, i, j) + part * size for j in range(6)]
                for c in loop(0, size, lanes):
                    for j, value in enumerate(input_to_points([source[c] for source in sources])):
                        (spare + i * size + c)[j * 6 * size] = value
            for j in loop(0, 6):
                for c in loop(0, size, lanes):
                    column, target = spare + (j * 6 * size + c), inputs + ((part * 36 + j) * point + c)
                    for i, value in enumerate(input_to_points([column[i * size] for i in range(6)])):
                        target[i * 6 * point] = value

    def multiply(self, inputs: Pointer, weights: Pointer, sums: Pointer, spare: Pointer) -> None:
        size, width, height = self.slice, self.width, self.height
        tap, pace, spacing = self.channels * width, ceil_div(width, 4 * self.sweep), size * width + LINE
        for part in loop(0, self.channels // size):
            window = weights + part * (size * width)
            following = window + where(part < self.channels // size - 1, size * width, 8 * tap + size * width)
            for i in loop(0, 6):
                combine = window_at(i)
                for at in loop(0, size * width, self.cpu.lanes):
                    line = [combine([(window + at)[(3 * row + j) * tap] for row in range(3)]) for j in range(3)]
                    for j, value in enumerate(window_to_points(line)):
                        (spare + at)[j * spacing] = value
                for j in loop(0, 6):
                    point = 6 * i + j
                    for tile in loop(0, self.sweep):
                        top = inputs + ((part * 36 + point) * self.point_size(size) + tile * (height * size))
                        slot = sums + (point * self.point_size(width) + tile * (height * width))
                        # Four points share the prefetching of each of the next slice's nine taps.
                        ahead = following + (point // 4 * tap + (point % 4 * self.sweep + tile) * (pace * size))
                        totals = tiles.resume_sums(slot, height, self.vectors, part.equals(0))
                        rows = [top + row * size for row in range(height)]
                        totals = tiles.multiply(
                            totals,
                            rows,
                            [spare + j * spacing],
                            size,
                            tiles.unrolling(size),
                            ahead=tiles.Ahead([ahead], pace),
                        )
                        tiles.store_sums(slot, totals)

    def transform_sums(self, sums: Pointer, outputs: Pointer, spare: Pointer) -> Vector:
        """Writes 16 rows of outputs. The result is NaN in the lanes where any of them is not finite."""
        width, lanes, point = self.width, self.cpu.lanes, self.point_size(self.width)
        for j in loop(0, 6):
            for c in loop(0, width, lanes):
                column = sums + (j * point + c)
                for i, value in enumerate(from_points([column[6 * i * point] for i in range(6)])):
                    (spare + (j * 4 * width + c))[i * width] = value

        def transform_row(at: Int, check: Vector) -> Vector:
            values = from_points([(spare + at)[j * 4 * width] for j in range(6)])
            for j, value in enumerate(values):
                (outputs + at)[j * 4 * width] = value
            return fma((values[0] + values[1]) + (values[2] + values[3]), 0.0, check)

        return fold(0, 4 * width, transform_row, 0.0, step=lanes)

    def convolve_directly(self, x: Pointer, weights: Pointer, patch: Index, outputs: Pointer) -> None:
        """The transforms spread a NaN over the whole patch, and turn infinities into NaN."""
        for at in loop(0, 16):

            def add_tap(tap: Int, sums: tiles.Sums, at: Int = at) -> tiles.Sums:
                source = self.source(x, patch, at % 4 + tap // 3, at // 4 + tap % 3)
                return tiles.multiply(sums, [source], [weights + tap * (self.channels * self.width)], self.channels, 1)

            tiles.store_sums(outputs + at * self.width, fold(0, 9, add_tap, tiles.zero_sums(1, self.vectors)))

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
