"""Rows of bytes times int8 weights: linear layers, and convolutions whose rows are windows."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exjax_kernels.native.gemm.quantized.packing import WORD
from exjax_kernels.native.gemm.rows import Rows
from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.gemm.tiles import check_width, tile_height
from exjax_kernels.native.language.byte_moves import copy_bytes, factor_dtype, moved
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.dots import INT8, UINT8, dot_bytes
from exjax_kernels.native.language.functions import smaller
from exjax_kernels.native.language.kernel import LINE, Kernel, Shape, ceil_div, dtype_of, round_up, typed, unravel
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer

Sums = list[list[Ints]]

_ITEMS, _FEWEST_BLOCKS = 16, 4  # for each thread
_FEW_TAPS = 7  # that are written out
_MOST_TILES = 16  # that share one reading of the weights


@dataclass(frozen=True)
class ByteProduct(Kernel):
    """An item is a block of rows and some panels. Its operands are the input, `BytePanels`, and those of `output`.

    The block is first copied to scratch, each row in one piece and in the kind of byte that the dot product wants. A
    thread mostly takes items in order, and then finds it there.
    """

    rows: Rows
    width: int
    output: Output

    def __post_init__(self) -> None:
        check_width(self.cpu, self.width)

    @property
    def byte(self) -> np.dtype:
        return factor_dtype(self.cpu)

    @property
    def columns(self) -> int:
        """In one group."""
        return self.output.shape[-1] // self.rows.groups

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def vectors(self) -> int:
        return self.width // self.cpu.lanes

    @property
    def steps(self) -> int:
        return ceil_div(self.rows.taps * self.rows.run, WORD)

    @property
    def pitch(self) -> int:
        """Of the rows in scratch, in words. Rows a power of two apart would crowd each other out of the cache."""
        return round_up(self.steps, self.cpu.lanes) + LINE * (self.steps % (8 * LINE) == 0)

    @functools.cached_property
    def height(self) -> int:
        return tile_height(self.cpu, self.rows.count, self.vectors)

    @property
    def tile_count(self) -> int:
        return ceil_div(self.rows.count, self.height)

    @functools.cached_property
    def blocks(self) -> int:
        """A block takes at most half of L2. Threads share out the rows, unless each would then read much more."""
        most = min(_MOST_TILES, max(1, self.cpu.l2 // 8 // (self.height * self.pitch)))
        blocks, threads = ceil_div(self.tile_count, most), self.cpu.threads
        if self.steps * self.columns <= self.cpu.l2 // 8 and self.columns <= 4 * self.rows.count:
            blocks = round_up(max(blocks, min(_FEWEST_BLOCKS * threads, self.tile_count // 4)), threads)
        return min(blocks, self.tile_count)

    @property
    def block(self) -> int:
        """The rows of the largest."""
        return self.height * ceil_div(self.tile_count, self.blocks)

    @property
    def item_panels(self) -> int:
        return ceil_div(self.panels, ceil_div(_ITEMS * self.cpu.threads, self.blocks * self.rows.groups))

    @property
    def grid(self) -> list[int]:
        return [self.blocks, self.rows.groups, ceil_div(self.panels, self.item_panels)]

    @property
    def operands(self) -> list[Shape]:
        packed = self.rows.groups, self.panels, self.steps, self.width, WORD
        return [self.rows.input, typed(packed, np.int8), *self.output.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def cost(self) -> int:
        vectors = self.rows.groups * self.panels * self.vectors
        return (self.rows.count + 4) * (self.steps * (1 if self.cpu.byte_dot else 2) + self.output.cost) * vectors

    @property
    def scratch(self) -> int:
        """Which block is there, a panel's sums, and the block."""
        return LINE + self.block * (self.width + self.pitch)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        x, weights, *rest = operands
        writer = Writer(self.output, rest, results[0], self.gathered)
        block, group, part = unravel(item, self.grid)
        top, stop = (number * self.tile_count // self.blocks * self.height for number in (block, block + 1))
        count, first = smaller(stop, self.rows.count) - top, part * self.item_panels
        held, number = scratch.view(np.int32), item // self.grid[-1]
        sums, rows = held + LINE, held + (LINE + self.block * self.width)
        with when(~held.load_int().equals(number)):
            held.store_int(0, number)
            self.gather(x, writer, top, count, group, rows)
        for panel in loop(first, smaller(first + self.item_panels, self.panels)):
            start = weights.view(np.int32) + (group * self.panels + panel) * (self.steps * self.width)
            self.multiply(rows, count, start, sums)
            for strip in writer.panel(panel, self.width, group, self.rows.groups):
                for row in loop(0, count):
                    strip.write_from(top + row, sums + row * self.width)

    def gather(self, x: Pointer, writer: Writer, top: Index, count: Index, group: Index, rows: Pointer) -> None:
        for row in loop(0, count):
            read, start = self.rows.reader(x, top + row, 1, group, 0), (rows + row * self.pitch).view(self.byte)
            for tap in range(self.rows.taps) if self.rows.taps <= _FEW_TAPS else loop(0, self.rows.taps):
                copy_bytes(read(tap)[0], start + tap * self.rows.run, self.rows.run)

    def gathered(self, zero_point: Any) -> Any:
        """What stands for zero in the rows that are multiplied."""
        return moved(zero_point, dtype_of(self.rows.input), self.byte)

    def multiply(self, rows: Pointer, count: Index, panel: Pointer, sums: Pointer) -> None:
        byte_range = UINT8 if self.byte == np.uint8 else INT8
        for tile, starts in self.tiles(rows, count):

            def step(k: Int, totals: Sums, tile: Int = tile, starts: list[Pointer] = starts) -> Sums:
                self.prefetch(panel, tile, k)
                weights, inputs = self.weights(panel, k), (start.splat_ints(k) for start in starts)
                return [
                    [dot_bytes(total, [x], [w], byte_range, INT8) for w, total in zip(weights, row)]
                    for x, row in zip(inputs, totals)
                ]

            totals = fold(0, self.steps, step, [[Ints.of(0)] * self.vectors for _ in starts])
            slot = sums + tile * (self.height * self.width)
            for number, total in enumerate(total for row in totals for total in row):
                slot[number * self.cpu.lanes] = total

    def tiles(self, rows: Pointer, count: Index) -> Iterator[tuple[Int, list[Pointer]]]:
        """Each with its rows. The last may reach past the block's, where its sums are never read."""
        for tile in loop(0, (count + self.height - 1) // self.height):
            first = rows + tile * (self.height * self.pitch)
            yield tile, [first + row * self.pitch for row in range(self.height)]

    def weights(self, panel: Pointer, step: Index) -> list[Ints]:
        return [(panel + step * self.width).load_ints(at) for at in range(0, self.width, self.cpu.lanes)]

    def prefetch(self, panel: Pointer, tile: Index, step: Index) -> None:
        """The tiles share the fetching of the next panel. With one tile, the processor's own is faster."""
        tiles, size = self.block // self.height, self.steps * self.width
        if tiles > 1 and 4 * size * self.panels * self.rows.groups > self.cpu.l2 // 8:
            pace = ceil_div(self.width, tiles)
            for line in range(0, pace, LINE):
                (panel + (tile * (pace * self.steps) + size)).prefetch(step * pace + line)
