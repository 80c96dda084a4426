"""Where a product's loops have got to, as its parts are told while its code is written."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.tiles import Ahead
from exjax_kernels.native.language.functions import smaller, where
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer

if TYPE_CHECKING:
    from exjax_kernels.native.gemm.blocks import Blocks
    from exjax_kernels.native.gemm.driver import Product
    from exjax_kernels.native.gemm.rows import Reader, Rows


class Place(NamedTuple):
    """An item's part of the product. Items with the same `row_block` read the same rows, `first_row` to `stop_row`."""

    row_block: Index
    first_row: Index
    stop_row: Index
    group: Index
    column_block: Index
    phase: Index = 0


class Item:
    """A block of one output: `tiles` tiles from `first_row`, by `panels` panels from `first_panel`.

    `inputs` are the rows' operands. `weights` has the arrays of the output's weight, or of each of its two.
    """

    def __init__(
        self, kernel: Product, place: Place, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch
    ) -> None:
        self.kernel, self.blocks, self.scratch = kernel, kernel.blocks, scratch
        rows, blocks = kernel.rows, kernel.blocks
        self.row_block, self.first_row, self.stop_row, self.group, column_block, self.phase = place

        bounds = list(itertools.accumulate(kernel.column_blocks, initial=0))
        self.is_output = [
            len(results) == 1 or Int.of(column_block - start).within(stop - start)
            for start, stop in itertools.pairwise(bounds)
        ]
        self.tiles = _hidden((self.stop_row - self.first_row + (blocks.height - 1)) // blocks.height)
        self.first_panel = _hidden((column_block - self._of_output(bounds[:-1])) * blocks.panels)
        self.panels = _hidden(smaller(self._of_output(kernel.panels) - self.first_panel, blocks.panels))
        self.first_of_all_groups = self.group * self._of_output(kernel.panels) + self.first_panel

        pointers, count = iter(operands), len(kernel.weights.operands(1, 1))
        self.inputs = [next(pointers) for _ in rows.operands]
        by_output = [list(itertools.islice(pointers, kernel.weights_per_output * count)) for _ in results]
        arrays = [self._of_output(choices) for choices in zip(*by_output)]
        self.weights = [arrays[start : start + count] for start in range(0, len(arrays), count)]
        self.writers = [
            Writer(output, pointers, result, rows.zero_point) for output, result in zip(kernel.outputs, results)
        ]

    def top(self, tile: Index) -> Index:
        """The first row of one of the item's tiles. The product's last tile moves up, so as to be whole."""
        height = self.blocks.height
        return smaller(self.first_row + tile * height, self.kernel.row_count - height)

    def row(self, place: Index) -> Index:
        """The row at a place among those of all the item's tiles."""
        return self.top(place // self.blocks.height) + place % self.blocks.height

    def _of_output(self, choices: Sequence[Any]) -> Any:
        chosen = choices[0]
        for is_output, choice in zip(self.is_output[1:], choices[1:]):
            chosen = where(is_output, choice, chosen)
        return chosen


class Slice:
    """A part of the depth, from `start` to `stop`: `length` values from `offset` in the run of each of its taps."""

    def __init__(self, rows: Rows, blocks: Blocks, first_tap: Index, offset: Index) -> None:
        self.first_tap, self.stop_tap = first_tap, smaller(first_tap + blocks.taps, rows.taps)
        self.offset = offset
        self.length = (
            _hidden(smaller(rows.run - offset, blocks.run)) if rows.run % blocks.run else min(rows.run, blocks.run)
        )
        self.start = first_tap * rows.run + offset
        self.stop = _hidden((self.stop_tap - 1) * rows.run + offset + self.length)
        self.is_first: Bool | bool = not blocks.is_sliced or Int.of(self.start).equals(0)
        self.is_last: Bool | bool = not blocks.is_sliced or Int.of(self.stop).equals(rows.depth)


class Tile:
    """A microkernel's work: the item's tile `number` by its `panel`, over a slice. `sums` is their place in scratch."""

    def __init__(self, item: Item, part: Slice, number: Index, panel: Index, read: Reader) -> None:
        self.item, self.slice, self.number, self.panel, self.read = item, part, number, panel, read
        self.rows, self.weights, self.blocks = item.kernel.rows, item.kernel.weights, item.blocks
        self.top = _hidden(item.top(number))
        slot = number * self.blocks.panels + panel if self.blocks.is_sliced else 0
        self.sums = item.scratch.sums + slot * (self.blocks.height * self.blocks.width)
        self._streams = [*self.weights.ahead(self), *self.rows.ahead(self)]

    def lowered(self, height: int) -> Tile:
        """Only its first rows. The item's own `blocks` still tell where things lie in scratch."""
        tile = copy.copy(self)
        tile.blocks, tile.read = replace(self.blocks, height=height), lambda tap: self.read(tap)[:height]
        return tile

    def ahead(self, k: Index, per_word: int) -> list[Ahead]:
        """What to prefetch in a loop that starts at depth `k`, and takes so many values with each word of weights."""
        streams = [stream.after(k - self.slice.start) for stream in self._streams]
        return [replace(stream, start=stream.start.opaque(), pace=per_word * stream.pace) for stream in streams]


def _hidden(index: Index) -> Index:
    """LLVM would otherwise analyse how it was computed for each loop that uses it, which slows compiling by a fifth."""
    return index.opaque() if isinstance(index, Int) else index
