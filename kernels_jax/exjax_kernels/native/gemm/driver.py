"""Rows of an input times packed weights. Linear layers and convolutions differ only in where a row's values lie."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.blocks import Blocks, choose_blocks
from exjax_kernels.native.gemm.rows import Matrix, Rows
from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.gemm.tiles import Ahead, Sums, add_sums, check_width, multiply, resume_sums, store_sums
from exjax_kernels.native.language.control import branch, fold, loop, when
from exjax_kernels.native.language.functions import smaller, where
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, unravel
from exjax_kernels.native.language.sweeps import LONG_SUM
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer

_PAGE = 1024  # floats
_SHORT = 256  # products in a sum


@dataclass(frozen=True)
class Product(Kernel):
    """Its operands are the input, and then each output's. Every weight is packed in panels of `width`."""

    rows: Rows
    width: int
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        check_width(self.cpu, self.width)

    @property
    def panels(self) -> list[int]:
        """For each output, in one group."""
        return [ceil_div(output.shape[-1] // self.rows.groups, self.width) for output in self.outputs]

    @property
    def depth(self) -> int:
        return self.rows.taps * self.rows.run

    @property
    def tile_width(self) -> int:
        return self.width * self.outputs[0].products

    @functools.cached_property
    def blocks(self) -> Blocks:
        rows, parts = self.rows, self.rows.groups * self.rows.phases
        return choose_blocks(self.cpu, rows.count, sum(self.panels), self.tile_width, rows.taps, rows.run, parts)

    @property
    def is_sliced(self) -> bool:
        return self.blocks.taps * self.blocks.run < self.depth

    @property
    def writes_from_registers(self) -> bool:
        """That takes a copy of the epilogue for each sum, which pays only if it is light and the sums are short."""
        is_plain = len(self.outputs) == self.rows.groups == self.rows.phases == 1 and self.tile_width == self.width
        return is_plain and not self.is_sliced and self.depth <= _SHORT and self.outputs[0].epilogue.is_light

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.rows.count, self.blocks.height * self.blocks.tiles)

    @property
    def column_blocks(self) -> list[int]:
        return [ceil_div(count, self.blocks.panels) for count in self.panels]

    @property
    def operands(self) -> list[Shape]:
        shapes = [self.rows.input]
        for output, count in zip(self.outputs, self.panels):
            shapes += [*[(self.rows.groups, count, self.depth, self.width)] * output.products, *output.operands]
        return shapes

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
        return blocks.height * self.tile_width * (blocks.tiles * blocks.panels if self.is_sliced else 1)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        _Item(self, item, operands, results, scratch).emit()


class _Item:
    """Writes the loops of one item, from the outside in."""

    def __init__(
        self, kernel: Product, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer
    ) -> None:
        self.kernel, self.rows, self.blocks, self.scratch = kernel, kernel.rows, kernel.blocks, scratch
        self.x, rest = operands[0], iter(operands[1:])
        self.writers, all_weights = [], []
        for output, result in zip(kernel.outputs, results):
            all_weights.append([next(rest) for _ in range(output.products)])
            self.writers.append(Writer(output, rest, result))
        groups, phases, across, down = self.rows.groups, self.rows.phases, sum(kernel.column_blocks), kernel.row_blocks
        row_block, self.group, block, self.phase = unravel(item, [down, groups, across, phases])
        self.first_tile = row_block * self.blocks.tiles
        starts = list(itertools.accumulate(kernel.column_blocks, initial=0))
        self.is_output = [len(results) == 1 or (Int.of(block) - a).within(b - a) for a, b in itertools.pairwise(starts)]
        self.first_panel = (block - self.pick(starts[:-1])) * self.blocks.panels
        panels = self.pick(kernel.panels)
        self.panel_count = smaller(panels - self.first_panel, self.blocks.panels)
        start = self.group * panels * (kernel.depth * kernel.width)
        self.weights = [self.pick(weights) + start for weights in zip(*all_weights)]

    def pick(self, choices: Sequence[Any]) -> Any:
        """The one for this item's output."""
        chosen = choices[0]
        for is_output, choice in zip(self.is_output[1:], choices[1:]):
            chosen = where(is_output, choice, chosen)
        return chosen

    def emit(self) -> None:
        rows, blocks = self.rows, self.blocks
        count = smaller(ceil_div(rows.count, blocks.height) - self.first_tile, blocks.tiles)
        if not blocks.streams_weights:
            for tile in _steps(count, blocks.tiles):
                for panel in _steps(self.panel_count, blocks.panels):
                    self.tile(tile, panel, 0, 0)
            return
        for tap in _steps(rows.taps, rows.taps, blocks.taps):
            for k in _steps(rows.run, rows.run, blocks.run):
                for panel in _steps(self.panel_count, blocks.panels):
                    for tile in _steps(count, blocks.tiles):
                        self.tile(tile, panel, tap, k)

    def tile(self, tile: Index, panel: Index, first_tap: Index, k: Index) -> None:
        """One slice of the depth, from tap `first_tap` and float `k`. The tile and the panel count within the item."""
        kernel, rows, blocks = self.kernel, self.rows, self.blocks
        height, width, size = blocks.height, kernel.width, kernel.depth * kernel.width
        own = (self.first_tile + tile) * height
        top = smaller(own, rows.count - height)  # the last tile moves up, so as to be whole
        last_tap, length = smaller(first_tap + blocks.taps, rows.taps), smaller(rows.run - k, blocks.run)
        start, stop = first_tap * rows.run + k, (last_tap - 1) * rows.run + k + length
        is_first, is_last = _equal(start, 0), _equal(stop, kernel.depth)
        slot = self.scratch + ((panel * blocks.tiles + tile) * (height * kernel.tile_width) if kernel.is_sliced else 0)
        # The next slice is in the next panel, unless the item starts over, deeper in its first panel.
        onward = where(is_last, size - start * width, (stop - start) * width - panel * size)
        next_slice = where(panel + 1 < self.panel_count, size, onward)
        read = rows.reader(self.x, top, height, self.group, self.phase)

        def add_tap(tap: Index, sums: Sums) -> Sums:
            panels = [w + ((self.first_panel + panel) * size + (tap * rows.run + k) * width) for w in self.weights]
            starts = [start + k * rows.spacing for start in read(tap)]
            if blocks.streams_weights:
                ahead = self.weights_ahead(panels, next_slice, tile * length)
            else:
                ahead = self.input_ahead(top, panel)
            return multiply(sums, starts, panels, length, math.gcd(rows.run, blocks.run), rows.spacing, ahead)

        def add_if_used(tap: Index, sums: Sums) -> Sums:
            return branch(rows.uses(tap, self.phase), lambda: add_tap(tap, sums), lambda: sums)

        self.prefetch_result(top, panel)
        # In a long product each slice starts from zero, so that its terms are not rounded to the size of the total.
        is_long, vectors = kernel.depth > LONG_SUM, kernel.tile_width // kernel.cpu.lanes
        sums = resume_sums(slot, height, vectors, is_long or is_first)
        sums = add_if_used(first_tap, sums) if blocks.taps == 1 else fold(first_tap, last_tap, add_if_used, sums)
        if is_long:
            sums = branch(is_first, lambda: sums, lambda: add_sums(sums, resume_sums(slot, height, vectors, False)))
        if kernel.writes_from_registers:
            self.writers[0].write_tile(top, self.first_panel + panel, sums)
            return
        store_sums(slot, sums)
        for writer, is_output in zip(self.writers, self.is_output):
            with when(is_last & is_output):
                self.finish(writer, slot, top, own, self.first_panel + panel)

    def weights_ahead(self, panels: Sequence[Pointer], next_slice: Index, steps_done: Index) -> list[Ahead]:
        """The tiles share the fetching of the next slice, so memory is read at an even pace."""
        pace = ceil_div(self.kernel.width, self.blocks.tiles)
        if self.blocks.tiles > 1:
            return [Ahead(panel + (next_slice + steps_done * pace), pace) for panel in panels]
        # For a row or two, the processor's own prefetching is faster.
        return [Ahead(panel + _PAGE, pace) for panel in panels if self.blocks.height > 2]

    def input_ahead(self, top: Index, panel: Index) -> list[Ahead]:
        """The panels share the fetching of the tile after the next."""
        rows, height = self.rows, self.blocks.height
        if not isinstance(rows, Matrix):
            return []
        pace = ceil_div(height, self.blocks.panels)
        return [Ahead(self.x + (top + 2 * height + panel * pace) * rows.run, pace)]

    def prefetch_result(self, top: Index, panel: Index) -> None:
        """What `finish` will touch: this tile, or the one below where that is a whole row of panels away."""
        height, width = self.blocks.height, self.kernel.width
        if len(self.writers) == self.rows.phases == self.rows.groups == 1:
            first = top if self.blocks.streams_weights else top + height
            self.writers[0].prefetch(first, height, (self.first_panel + panel) * width, width)

    def finish(self, writer: Writer, sums: Pointer, top: Index, own: Index, panel: Index) -> None:
        """A loop over the tile's rows keeps the code small, and skips those that belong to the tile before."""
        for strip in writer.panel(panel, self.kernel.width, self.group, self.rows.groups):
            for row in loop(own - top, self.blocks.height):
                destination, exists = self.rows.destination(top + row, self.phase)
                with when(exists):
                    strip.write_from(destination, sums + row * self.kernel.tile_width)


def _steps(stop: Index, most: int, step: int = 1) -> Iterable[Index]:
    """A loop up to `stop`, which is at most `most`. There is none if one step covers that."""
    return [0] if most <= step else loop(0, stop, step)


def _equal(a: Index, b: int) -> Bool | bool:
    return a == b if isinstance(a, int) else a.equals(b)
