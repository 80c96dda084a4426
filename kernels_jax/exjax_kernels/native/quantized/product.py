"""Rows of bytes times int8 weights: linear layers, and convolutions whose rows are windows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exjax_kernels.native.control import loop, when
from exjax_kernels.native.dots import copy_bytes
from exjax_kernels.native.functions import any_lane, smaller
from exjax_kernels.native.kernel import LINE, Kernel, Shape, ceil_div, dtype_of, even_part, round_up, typed, unravel
from exjax_kernels.native.language import Index, Int, Ints, Pointer
from exjax_kernels.native.output import Columns, for_panel
from exjax_kernels.native.quantized.finish import Finish
from exjax_kernels.native.quantized.tiles import depth_step, multiply, row_dtype, tile_height
from exjax_kernels.native.rows import Rows
from exjax_kernels.native.tiles import check_width

_ITEMS = 16  # for each thread
_MOST_TILES = 16  # that share one reading of the weights
_BYTES_IN_LINE = 4 * LINE


@dataclass(frozen=True)
class ByteProduct(Kernel):
    """An item is a block of rows and some panels. Its operands are the input, `BytePanels`, and those of `finish`.

    The block is first copied to scratch, each row in one piece and as the instruction wants it. A thread mostly takes
    items in order, and then finds it there.
    """

    rows: Rows
    width: int
    finish: Finish

    def __post_init__(self) -> None:
        check_width(self.cpu, self.width)

    @property
    def columns(self) -> int:
        """In one group."""
        return self.finish.result[-1] // self.rows.groups

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def steps(self) -> int:
        return ceil_div(self.rows.taps * self.rows.run, depth_step(self.cpu))

    @property
    def panel_bytes(self) -> int:
        return self.steps * self.width * depth_step(self.cpu)

    @property
    def pitch(self) -> int:
        """Of the rows in scratch, in words. Rows a power of two apart would crowd each other out of the cache."""
        return self.steps + LINE * (self.steps % (8 * LINE) == 0)

    @functools.cached_property
    def height(self) -> int:
        return tile_height(self.cpu, self.rows.count, self.width // self.cpu.lanes)

    @functools.cached_property
    def block(self) -> int:
        """Its rows take at most half of L2."""
        most = min(_MOST_TILES, max(1, self.cpu.l2 // 8 // (self.height * self.pitch)))
        return self.height * even_part(ceil_div(self.rows.count, self.height), most)

    @property
    def grid(self) -> list[int]:
        return [ceil_div(self.rows.count, self.block), self.rows.groups, ceil_div(self.panels, self.item_panels)]

    @functools.cached_property
    def item_panels(self) -> int:
        """Enough to fill lines of the cache, so that threads write to different ones."""
        blocks = ceil_div(self.rows.count, self.block) * self.rows.groups
        fewest = ceil_div(_BYTES_IN_LINE, self.width * dtype_of(self.finish.result).itemsize)
        return round_up(ceil_div(self.panels, ceil_div(_ITEMS * self.cpu.threads, blocks)), fewest)

    @property
    def operands(self) -> list[Shape]:
        packed = self.rows.groups, self.panels, self.steps, self.width, depth_step(self.cpu)
        return [self.rows.input, typed(packed, np.int8), *self.finish.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.finish.result]

    @property
    def items(self) -> int:
        blocks, groups, parts = self.grid
        return blocks * groups * parts

    @property
    def cost(self) -> int:
        vectors = self.rows.groups * self.panels * self.width // self.cpu.lanes
        return (self.rows.count + 4) * (self.steps * (1 if self.cpu.byte_dot else 2) + self.finish.cost) * vectors

    @property
    def scratch(self) -> int:
        """Which block is there, a panel's sums, and the block."""
        return LINE + self.block * (self.width + self.pitch)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        x, weights, *terms = operands
        block, group, part = unravel(item, self.grid)
        top, first = block * self.block, part * self.item_panels
        count = smaller(self.rows.count - top, self.block)
        held, sums = scratch.view(np.int32), scratch.view(np.int32) + LINE
        rows, number = sums + self.block * self.width, item // self.grid[-1]
        with when(~any_lane(held.splat_ints().equals(number))):
            held.store_first(0, Ints.of(number))
            self._gather(x, top, count, group, rows)
        for panel in loop(first, smaller(first + self.item_panels, self.panels)):
            self._multiply(rows, count, weights + (group * self.panels + panel) * self.panel_bytes, sums)
            write = functools.partial(self._write, sums, top, count, group * self.columns + panel * self.width)
            for_panel(panel, self.width, self.columns, functools.partial(write, terms, results[0]))

    def _gather(self, x: Pointer, top: Index, count: Index, group: Index, target: Pointer) -> None:
        for row in loop(0, count):
            read = self.rows.reader(x, top + row, 1, group, 0)
            start = (target + row * self.pitch).view(row_dtype(self.cpu))
            for tap in loop(0, self.rows.taps):
                copy_bytes(read(tap)[0], start + tap * self.rows.run, self.rows.run)

    def _multiply(self, rows: Pointer, count: Index, panel: Pointer, sums: Pointer) -> None:
        """The last tile may reach past the rows, where its sums are never read. The tiles prefetch the next panel."""
        tiles, lanes = self.block // self.height, self.cpu.lanes
        pace = ceil_div(self.panel_bytes // self.steps, tiles)
        streams = self.rows.groups * self.panels * self.panel_bytes > self.cpu.l2 // 8 and tiles > 1
        for tile in loop(0, (count + self.height - 1) // self.height):
            starts = [rows + tile * (self.height * self.pitch) + row * self.pitch for row in range(self.height)]
            ahead = (panel + (tile * (pace * self.steps) + self.panel_bytes), pace) if streams else None
            slot = sums + tile * (self.height * self.width)
            for row, totals in enumerate(multiply(starts, panel, self.width // lanes, self.steps, ahead)):
                for vector, total in enumerate(totals):
                    slot[row * self.width + vector * lanes] = total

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
        shift = _shift(dtype_of(self.rows.input), row_dtype(self.cpu))
        stores = [self.finish.storing(terms, result, left + start, mask, shift) for start, mask in columns]
        for row in loop(0, count):
            for (start, _), store in zip(columns, stores):
                store(top + row, sums.load_ints(row * self.width + start))


def _shift(source: np.dtype, target: np.dtype) -> int:
    """What `copy_bytes` adds to each value."""
    return np.iinfo(target).min - np.iinfo(source).min if target.itemsize == 1 else 0
