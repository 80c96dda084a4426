"""The product of two matrices as they lie, either of them transposed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from exjax_kernels.native.gemm.tiles import Ahead, Sums, multiply, panel_width, tile_height, zero_sums
from exjax_kernels.native.gradients.pages import ask_for_huge_pages_around
from exjax_kernels.native.gradients.panels import Right
from exjax_kernels.native.language.control import branch, either, loop, when
from exjax_kernels.native.language.functions import first_lanes, smaller
from exjax_kernels.native.language.kernel import LINE, Kernel, Shape, ceil_div, check_sizes, even_part, round_up
from exjax_kernels.native.language.sweeps import panel_vectors, pieces
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer, Vector

_STRIP = 8  # tiles of a transposed left side that are packed together, so that whole lines of it are read


@dataclass(frozen=True)
class MatrixProduct(Kernel):
    """An item is a block of the result. For each slice of the depth, its panels wait in L2 while its rows pass once.

    An `awaited` operand is not read. It tells XLA that the product comes later.
    """

    rows: int
    right: Right
    left_transposed: bool = False
    biased: bool = False
    awaited: Shape | None = None

    def __post_init__(self) -> None:
        check_sizes("A product's sizes", self.rows, *self.right.shape, least=1)

    @property
    def operands(self) -> list[Shape]:
        depth, columns = self.right.shape
        left = (depth, self.rows) if self.left_transposed else (self.rows, depth)
        return [left, self.right.array, *[(columns,)] * self.biased, *filter(None, [self.awaited])]

    @property
    def results(self) -> list[Shape]:
        return [(self.rows, self.right.shape[1])]

    @cached_property
    def width(self) -> int:
        return panel_width(self.cpu, self.right.shape[1:])

    @cached_property
    def height(self) -> int:
        return tile_height(self.cpu, self.rows, self.width // self.cpu.lanes)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def panels(self) -> int:
        return ceil_div(self.right.shape[1], self.width)

    @property
    def slice(self) -> int:
        """A tile's rows take a third of L1, or less if they pass through a strip. The threads have no say."""
        deepest = max(LINE, self.cpu.l1 // (28 if self.left_transposed else 12) // self.height)
        return min(round_up(even_part(self.right.shape[0], deepest), LINE), self.right.shape[0])

    @cached_property
    def block(self) -> tuple[int, int]:
        """The tiles and the panels of an item: the quickest cut whose packed panels take at most 3/8 of L2."""
        threads, fewest = (
            self.cpu.threads,
            ceil_div(self.panels, max(1, self.cpu.l2 * 3 // 32 // (self.slice * self.width))),
        )

        def time(block: tuple[int, int]) -> float:
            """In products of a tile and a panel. Reading either costs a part of one, and a thread may start late."""
            tiles, panels = block
            rounds = ceil_div(ceil_div(self.tiles, tiles) * ceil_div(self.panels, panels), threads) + 0.1 * (
                threads > 1
            )
            return rounds * (tiles * panels + panels + tiles * (0.5 if self.left_transposed else 0.1))

        cuts = itertools.product(range(1, 2 * threads + 1), range(fewest, fewest + 2 * threads))
        return min(((ceil_div(self.tiles, down), ceil_div(self.panels, across)) for down, across in cuts), key=time)

    @property
    def items(self) -> int:
        return ceil_div(self.tiles, self.block[0]) * ceil_div(self.panels, self.block[1])

    @property
    def cost(self) -> int:
        return self.rows * self.right.shape[0] * self.panels * self.width // self.cpu.lanes

    @property
    def packed_tile(self) -> int:
        return round_up(self.slice * self.height + self.cpu.lanes, LINE)

    @property
    def scratch(self) -> int:
        return self.block[1] * self.slice * self.width + _STRIP * self.packed_tile * self.left_transposed

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        ask_for_huge_pages_around(results[0], self.results[0], item)
        _Item(self, item, operands, results[0], scratch).emit()


class _Item:
    def __init__(
        self, kernel: MatrixProduct, item: Int, operands: Sequence[Pointer], result: Pointer, scratch: Pointer
    ) -> None:
        self.kernel, self.operands, self.result, self.packed = kernel, operands, result, scratch
        (self.depth, self.columns), (tiles, panels) = kernel.right.shape, kernel.block
        across = ceil_div(kernel.panels, panels)
        self.first_tile, self.first_panel = item // across * tiles, item % across * panels
        self.tile_stop = smaller(self.first_tile + tiles, kernel.tiles)
        self.panel_stop = smaller(self.first_panel + panels, kernel.panels)
        self.strip = scratch + panels * kernel.slice * kernel.width

    def emit(self) -> None:
        kernel, left = self.kernel, self.operands[0]
        for k, length in pieces(self.depth, kernel.slice):
            kernel.right.pack(self.packed, self.operands[1], k, length, kernel.width, self.first_panel, self.panel_stop)
            if not kernel.left_transposed:
                for tile in loop(self.first_tile, self.tile_stop):
                    self.tile(tile, [left + (row * self.depth + k) for row in self.rows_of(tile)], 1, k, length)
                continue
            for first in loop(self.first_tile, self.tile_stop, _STRIP):
                stop = smaller(first + _STRIP, self.tile_stop)
                self.pack_strip(left + k * kernel.rows, length, first, stop)
                for tile in loop(first, stop):
                    start = self.strip + (tile - first) * kernel.packed_tile
                    self.tile(tile, [start + row for row in range(kernel.height)], kernel.height, k, length)

    def rows_of(self, tile: Int) -> list[Index]:
        """The last row stands in for those past the end."""
        rows, height = self.kernel.rows, self.kernel.height
        return [smaller(tile * height + r, rows - 1) if rows % height else tile * height + r for r in range(height)]

    def pack_strip(self, left: Pointer, length: int, first: Int, stop: Int) -> None:
        """Each step stores whole vectors, and the next overwrites what lies past the tile's rows."""
        rows, height, lanes = self.kernel.rows, self.kernel.height, self.kernel.cpu.lanes

        def copy(source: Pointer, target: Pointer, tile: Index, masked: bool) -> None:
            for start in range(0, height, lanes):
                target[start] = source.load(start, first_lanes(rows - tile * height - start) if masked else None)

        def whole() -> None:
            for k in loop(0, length):
                source, target = left + (k * rows + first * height), self.strip + k * height
                for tile in range(_STRIP):
                    copy(source + tile * height, target + tile * self.kernel.packed_tile, tile, masked=False)

        def last() -> None:
            for k in loop(0, length):
                for tile in loop(first, stop):
                    target = self.strip + ((tile - first) * self.kernel.packed_tile + k * height)
                    copy(left + (k * rows + tile * height), target, tile, masked=True)

        branch((first + _STRIP) * height + lanes <= rows, whole, last)

    def tile(self, tile: Int, starts: Sequence[Pointer], spacing: int, k: Index, length: int) -> None:
        kernel, height = self.kernel, self.kernel.height
        lines = [self.result + row * self.columns for row in self.rows_of(tile)]
        for panel in loop(self.first_panel, self.panel_stop):
            for line in lines:
                for start in range(0, kernel.width, LINE):
                    line.prefetch(panel * kernel.width + start)
            ahead = [self.ahead(tile, panel - self.first_panel, k)]
            weights = self.packed + (panel - self.first_panel) * (length * kernel.width)
            sums = zero_sums(height, kernel.width // kernel.cpu.lanes)
            sums = multiply(sums, starts, [weights], length, length, spacing, ahead)
            is_first = kernel.slice == self.depth or (k == 0 if isinstance(k, int) else k.equals(0))
            self.write(tile, panel, lines, sums, is_first)

    def ahead(self, tile: Int, panel: Int, k: Index) -> Ahead:
        """A panel fetches a row of the next tile; or, of the next strip, one line at every fourth step of the depth."""
        kernel, left = self.kernel, self.operands[0]
        if not kernel.left_transposed:
            return Ahead(left + (((tile + 1) * kernel.height + panel % kernel.height) * self.depth + k), 1)
        place, lines = (tile - self.first_tile) % _STRIP, ceil_div(_STRIP * kernel.height, LINE) + 1
        share = panel * _STRIP + place
        corner = (k + share // lines % 4) * kernel.rows + (tile - place + _STRIP) * kernel.height
        return Ahead(left + (corner + share % lines * LINE), kernel.rows, apart=4 * kernel.rows)

    def write(self, tile: Int, panel: Int, lines: Sequence[Pointer], sums: Sums, is_first: Bool | bool) -> None:
        kernel, column = self.kernel, panel * self.kernel.width

        for present in panel_vectors(panel, kernel.width, self.columns):
            for starts_from_bias in either(is_first):
                if not starts_from_bias:
                    earlier = [[line.load(column + start, mask) for start, mask in present] for line in lines]
                elif kernel.biased:
                    earlier = [[self.operands[2].load(column + start, mask) for start, mask in present]] * len(lines)
                else:
                    earlier = [[Vector.of(0.0)] * len(present)] * len(lines)
                for row, line in enumerate(lines):
                    with when(row < kernel.rows - (kernel.tiles - 1) * kernel.height or tile < kernel.tiles - 1):
                        for (start, mask), total, more in zip(present, sums[row], earlier[row]):
                            line.store(column + start, total + more, mask)
