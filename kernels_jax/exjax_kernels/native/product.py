"""Rows of an input times packed weights. Linear layers and convolutions differ only in where a row's values lie."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native import tiles
from exjax_kernels.native.blocks import Blocks, choose_blocks
from exjax_kernels.native.control import branch, fold, loop, when
from exjax_kernels.native.functions import smaller, where
from exjax_kernels.native.kernel import Kernel, Shape, ceil_div, unravel
from exjax_kernels.native.language import Index, Int, Pointer
from exjax_kernels.native.output import Columns, Output, Writer, for_panel
from exjax_kernels.native.rows import Rows


@dataclass(frozen=True)
class Product(Kernel):
    """Its operands are the input, and then each output's. Every weight is packed in panels of `width`."""

    rows: Rows
    width: int
    outputs: tuple[Output, ...]

    @property
    def panels(self) -> list[int]:
        """For each output, in one group."""
        return [ceil_div(output.shape[-1] // self.rows.groups, self.width) for output in self.outputs]

    @property
    def depth(self) -> int:
        return self.rows.taps * self.rows.run

    @property
    def tile_width(self) -> int:
        return self.width * len(self.outputs[0].biased)

    @functools.cached_property
    def blocks(self) -> Blocks:
        rows, parts = self.rows, self.rows.groups * self.rows.phases
        return choose_blocks(self.cpu, rows.count, sum(self.panels), self.tile_width, rows.taps, rows.run, parts)

    @property
    def is_sliced(self) -> bool:
        return self.blocks.taps * self.blocks.run < self.depth

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.rows.count, self.blocks.height * self.blocks.item_tiles)

    @property
    def column_blocks(self) -> list[int]:
        return [ceil_div(count, self.blocks.item_panels) for count in self.panels]

    @property
    def operands(self) -> list[Shape]:
        packed = [(self.rows.groups, count, self.depth, self.width) for count in self.panels]
        return [self.rows.input, *(shape for output, p in zip(self.outputs, packed) for shape in output.operands(p))]

    @property
    def results(self) -> list[Shape]:
        return [output.shape for output in self.outputs]

    @property
    def items(self) -> int:
        return self.row_blocks * sum(self.column_blocks) * self.rows.groups * self.rows.phases

    @property
    def cost(self) -> int:
        vectors = self.rows.groups * sum(self.panels) * self.tile_width // self.cpu.lanes
        return (self.rows.count + 4) * (self.depth + 4) * vectors

    @property
    def scratch(self) -> int:
        blocks = self.blocks
        return blocks.height * self.tile_width * (blocks.sweep * blocks.item_panels if self.is_sliced else 1)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        _Item(self, item, operands, results, scratch).emit()


def steps(start: Index, count: Index, step: int, most: int) -> Any:
    """A loop over `count` from `start`, where count is at most `most`. There is none if one step covers that."""
    return [start] if most <= step else loop(start, start + count, step)


class _Item:
    """Writes the loops of one item, from the outside in."""

    def __init__(
        self, kernel: Product, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer
    ) -> None:
        self.kernel, self.rows, self.blocks, self.scratch = kernel, kernel.rows, kernel.blocks, scratch
        self.x, rest = operands[0], iter(operands[1:])
        self.writers = [Writer(output, rest, result) for output, result in zip(kernel.outputs, results)]
        groups, phases, across, down = self.rows.groups, self.rows.phases, sum(kernel.column_blocks), kernel.row_blocks
        if self.blocks.splits_rows:
            self.row_block, self.group, block, self.phase = unravel(item, [down, groups, across, phases])
        else:
            self.group, block, self.row_block, self.phase = unravel(item, [groups, across, down, phases])
        starts = list(itertools.accumulate(kernel.column_blocks, initial=0))
        self.is_output = [len(results) == 1 or (Int.of(block) - a).within(b - a) for a, b in itertools.pairwise(starts)]
        self.first_panel = (block - self.pick(starts[:-1])) * self.blocks.item_panels
        panels = self.pick(kernel.panels)
        self.panel_count = smaller(panels - self.first_panel, self.blocks.item_panels)
        start = self.group * panels * (kernel.depth * kernel.width)
        self.weights = [self.pick(weights) + start for weights in zip(*(writer.weights for writer in self.writers))]

    def pick(self, choices: Sequence[Any]) -> Any:
        """The one for this item's output."""
        return functools.reduce(lambda rest, pair: where(*pair, rest), zip(self.is_output[1:], choices[1:]), choices[0])

    def emit(self) -> None:
        rows, blocks = self.rows, self.blocks
        first = self.row_block * blocks.item_tiles
        count = smaller(ceil_div(rows.count, blocks.height) - first, blocks.item_tiles)
        for sweep in steps(first, count, blocks.sweep, blocks.item_tiles):
            for tap in steps(0, rows.taps, blocks.taps, rows.taps):
                for k in steps(0, rows.run, blocks.run, rows.run):
                    for panel in steps(0, self.panel_count, 1, blocks.item_panels):
                        for tile in steps(0, count, 1, blocks.sweep):
                            self.tile(sweep, tile, panel, tap, k)

    def tile(self, sweep: Index, tile: Index, panel: Index, first_tap: Index, k: Index) -> None:
        """`tile` counts within the sweep, and `panel` within the item."""
        kernel, rows, blocks = self.kernel, self.rows, self.blocks
        height, width, vectors = blocks.height, kernel.width, kernel.tile_width // kernel.cpu.lanes
        own = (sweep + tile) * height
        top = smaller(own, rows.count - height)
        last_tap, length = smaller(first_tap + blocks.taps, rows.taps), smaller(rows.run - k, blocks.run)
        is_first, is_last = True, True
        slot = self.scratch
        if kernel.is_sliced:
            is_first = Int.of(first_tap + k).equals(0)
            is_last = Int.of((last_tap - 1) * rows.run + k + length).equals(kernel.depth)
            slot += (panel * blocks.sweep + tile) * (height * kernel.tile_width)

        # The next slice is in the next panel, unless the item starts over, deeper in its first.
        size = kernel.depth * width
        deeper = ((last_tap - first_tap - 1) * rows.run + length) * width - panel * size
        onward = where(is_last, size - (first_tap * rows.run + k) * width, deeper)
        distance = where(panel + 1 < self.panel_count, size, onward)
        pace = ceil_div(width, blocks.sweep)
        if blocks.sweep == 1:
            distance = tiles.T.get("near", 512)
        read = rows.reader(self.x, top, height, self.group, self.phase)

        def add_tap(tap: Index, sums: tiles.Sums) -> tiles.Sums:
            panels = [w + ((self.first_panel + panel) * size + (tap * rows.run + k) * width) for w in self.weights]
            ahead = tiles.Ahead([p + (distance + tile * length * pace) for p in panels], pace)
            starts, unroll = [start + k * rows.spacing for start in read(tap)], tiles.unrolling(rows.run)
            return tiles.multiply(
                sums,
                starts,
                panels,
                length,
                unroll,
                spacing=rows.spacing,
                ahead=ahead if blocks.streams_weights and tiles.T["pf"] else None,
            )

        def add_if_used(tap: Index, sums: tiles.Sums) -> tiles.Sums:
            return branch(rows.uses(tap, self.phase), lambda: add_tap(tap, sums), lambda: sums)

        if tiles.T["pfo"] and blocks.sweep > 1 and len(self.writers) == 1 and rows.phases == 1:
            for row in range(height):
                self.writers[0].prefetch(top + row, (self.first_panel + panel) * width, width)
        sums = tiles.resume_sums(slot, height, vectors, is_first)
        sums = add_if_used(first_tap, sums) if blocks.taps == 1 else fold(first_tap, last_tap, add_if_used, sums)
        tiles.store_sums(slot, sums)
        for writer, is_output in zip(self.writers, self.is_output):
            with when(is_last & is_output):
                self.finish(writer, slot, top, own, self.first_panel + panel)

    def finish(self, writer: Writer, sums: Pointer, top: Index, own: Index, panel: Index) -> None:
        """A loop over the tile's rows keeps the code small, and skips those that belong to the tile before."""
        width, tile_width = self.kernel.width, self.kernel.tile_width
        group_columns = writer.output.shape[-1] // self.rows.groups
        first = self.group * group_columns + panel * width

        def write(columns: Columns) -> None:
            for row in loop(own - top, self.blocks.height):
                destination, exists = self.rows.destination(top + row, self.phase)
                with when(exists):
                    for column, mask in columns:
                        totals = [(sums + row * tile_width)[part + column] for part in range(0, tile_width, width)]
                        writer.write(destination, first + column, mask, totals)

        for_panel(Int.of(panel), width, group_columns, write)
