"""The one matrix product, behind linear layers, convolutions and their gradients, in every format.

It has four parts. The rows say where the left side's values lie, and the weights where the right side's do. The
microkernel multiplies a tile of rows by a panel of weights, over a slice of the depth. The store finishes the sums.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm.blocks import READING, Blocks, choose_blocks
from exjax_kernels.native.gemm.item import Item, Place, Slice, Tile
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.rows import Rows
from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.gemm.tiles import check_width, store_sums
from exjax_kernels.native.gemm.weights import Weights
from exjax_kernels.native.language.control import loop, when
from exjax_kernels.native.language.functions import smaller
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, typed, unravel
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer

_SHORT = 256  # products in a sum
_HALF_LINE = 32  # bytes; narrower tiles would ask for each line of the cache over and over


@dataclass(frozen=True)
class Product(Kernel):
    """Its operands are those of the rows, then every output's weights, and then every output's own.

    A gated output has two weights. A tile then has a panel of each, side by side.
    """

    rows: Rows
    weights: Weights
    microkernel: Microkernel
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        check_width(self.cpu, self.weights.width)

    @property
    def row_count(self) -> int:
        return self.rows.count

    @property
    def weight_groups(self) -> int:
        return self.rows.groups

    @property
    def column_groups(self) -> int:
        """Side by side in the result."""
        return self.rows.groups

    @property
    def panels(self) -> tuple[int, ...]:
        """For each output, in one group."""
        return tuple(ceil_div(output.shape[-1] // self.column_groups, self.weights.width) for output in self.outputs)

    @property
    def weights_per_output(self) -> int:
        return self.outputs[0].products

    @functools.cached_property
    def blocks(self) -> Blocks:
        width = self.weights_per_output * self.weights.width
        return choose_blocks(self.cpu, self.rows, self.weights, self.microkernel, self.panels, width)

    @property
    def column_blocks(self) -> list[int]:
        return [ceil_div(count, self.blocks.panels) for count in self.panels]

    @property
    def item_counts(self) -> list[int]:
        """Items that follow each other share their rows."""
        row_blocks = ceil_div(self.rows.count, self.blocks.height * self.blocks.tiles)
        return [row_blocks, self.rows.groups, sum(self.column_blocks), self.rows.phases]

    @property
    def operands(self) -> list[Shape]:
        weights = [self.weights.operands(self.weight_groups, count) * self.weights_per_output for count in self.panels]
        parts = [self.rows.operands, *weights, *(output.operands for output in self.outputs)]
        return [shape for part in parts for shape in part]

    @property
    def results(self) -> list[Shape]:
        return [output.shape for output in self.outputs]

    @property
    def items(self) -> int:
        return math.prod(self.item_counts)

    @property
    def cost(self) -> int:
        columns = self.rows.groups * sum(self.panels) * self.weights_per_output * self.weights.width
        each = int(self.rows.depth * self.microkernel.cost) + self.outputs[0].cost
        return (self.rows.count + READING) * each * columns // self.cpu.lanes

    @property
    def scratch(self) -> ScratchLayout:
        """If the depth is sliced, each tile's sums wait there for the next slice."""
        blocks = self.blocks
        slots = blocks.tiles * blocks.panels if blocks.is_sliced else 1
        return ScratchLayout(
            sums=typed((slots, blocks.height, blocks.width), self.microkernel.sums),
            weights=self.weights.scratch(self.weights_per_output * blocks.panels, blocks.depth),
            **self.rows.scratch(blocks),
        )

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        row_block, group, column_block, phase = unravel(item, self.item_counts)
        first_row = row_block * self.blocks.height * self.blocks.tiles
        stop_row = smaller(first_row + self.blocks.height * self.blocks.tiles, self.rows.count)
        place = Place(row_block * self.rows.groups + group, first_row, stop_row, group, column_block, phase)
        self._run(Item(self, place, operands, results, scratch))

    def _run(self, work: Item) -> None:
        self.rows.prepare(work)
        for part in self._slices():
            self.weights.prepare(work, part)
            for tile in _steps(work.tiles, self.blocks.tiles):
                read = self.rows.read(work, tile, part)
                for panel in _steps(work.panels, self.blocks.panels):
                    self._multiply(Tile(work, part, tile, panel, read))

    def _slices(self) -> Iterator[Slice]:
        rows, blocks = self.rows, self.blocks
        for tap in _steps(rows.taps, rows.taps, blocks.taps):
            for offset in _steps(rows.run, rows.run, blocks.run):
                yield Slice(rows, blocks, tap, offset)

    def _multiply(self, tile: Tile) -> None:
        self._prefetch_result(tile)
        if self._stores_from_registers:
            sums = self.microkernel.multiply(tile)
            assert sums
            tile.item.writers[0].write_tile(tile.top, tile.item.first_panel + tile.panel, sums)
            return
        self._sum_in_scratch(tile)
        with when(tile.slice.is_last):
            self._store_from_scratch(tile)

    def _sum_in_scratch(self, tile: Tile) -> None:
        if sums := self.microkernel.multiply(tile):
            store_sums(tile.sums, sums)

    @property
    def _has_plain_result(self) -> bool:
        """Whether there is one result, in which a tile's rows and columns lie as they do in the product."""
        return len(self.outputs) == self.rows.groups == self.rows.phases == 1

    @property
    def _stores_from_registers(self) -> bool:
        """That takes a copy of the epilogue for each sum, which pays only if it is light and the sums are short."""
        is_short = self.rows.depth <= _SHORT and not self.blocks.is_sliced
        is_light = self.microkernel.adds_floats and self.weights_per_output == 1 and self.outputs[0].epilogue.is_light
        return self._has_plain_result and is_short and is_light

    def _store_from_scratch(self, tile: Tile) -> None:
        """A loop over the tile's rows keeps the code small. Rows that two tiles share get the same values twice."""
        item, groups = tile.item, self.column_groups
        group = item.group if groups > 1 else 0
        for writer, is_output in zip(item.writers, item.is_output):
            with when(is_output):
                for strip in writer.panel(item.first_panel + tile.panel, self.weights.width, group, groups):
                    for row in loop(0, self.blocks.height):
                        destination, exists = self._destination(item, tile.top + row)
                        with when(exists):
                            strip.write_from(destination, tile.sums + row * self.blocks.width)

    def _destination(self, item: Item, row: Int) -> tuple[Index, Bool | bool]:
        return self.rows.destination(row, item.phase)

    def _prefetch_result(self, tile: Tile) -> None:
        """What the store will touch: this tile, or the one below if the item goes through whole rows in order."""
        item, height, width = tile.item, self.blocks.height, self.weights.width
        row_bytes = width * item.writers[0].result.dtype.itemsize
        if self._has_plain_result and row_bytes >= _HALF_LINE:
            top = tile.top + height if self.blocks.keeps_weights else tile.top
            with when(tile.slice.is_last):
                item.writers[0].prefetch(top, height, (item.first_panel + tile.panel) * width, width)


def _steps(stop: Index, most: int, step: int = 1) -> Iterable[Index]:
    """A loop up to `stop`, which is at most `most`. There is none if one step covers that."""
    return [0] if most <= step else loop(0, stop, step)
