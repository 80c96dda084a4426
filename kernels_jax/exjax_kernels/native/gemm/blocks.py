"""How a product is cut up, for the registers, the caches and the threads. The threads change the order of no sum."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exjax_kernels.native.language.kernel import ceil_div, even_part, round_up
from exjax_kernels.native.language.vector_loops import LONG_SUM
from exjax_kernels.native.runtime.cpu import Cpu

if TYPE_CHECKING:
    from exjax_kernels.native.gemm.microkernels.base import Microkernel
    from exjax_kernels.native.gemm.rows import Rows
    from exjax_kernels.native.gemm.weights import Weights

_LONG_SUMS_SLICE = 512  # products that are added one by one
_FEWEST_ROWS = 128  # in a block of copies, however long they are: the weights are read again for each block
_REREAD_TIME = 0.07  # of a tile from L2, in products of a tile and a panel
_ITEM_COST = 600  # instructions that could run while an item starts
_LATE = 0.4  # the part of an item for which the last thread is waited for
READING = 4  # rows that take about as long to multiply as the weights take to read


@dataclass(frozen=True)
class Blocks:
    """A tile is `height` rows by `width` columns, and an item has `tiles` tiles by `panels` panels.

    It goes through the depth in slices of `taps` taps, or of `run` values of one tap.
    """

    height: int
    width: int
    tiles: int
    panels: int
    taps: int
    run: int
    is_sliced: bool
    keeps_weights: bool  # an item has all those of its group, so they stay in L2 while the rows pass once

    @property
    def depth(self) -> int:
        """Of a slice."""
        return self.taps * self.run


@functools.lru_cache(maxsize=256)
def choose_blocks(
    cpu: Cpu, rows: Rows, weights: Weights, microkernel: Microkernel, panels: tuple[int, ...], width: int
) -> Blocks:
    """Of the cuts that fit the caches, the one with the least estimated time. `panels` has a count for each output.

    Large items fetch or prepare each side less often, and small ones leave less for the other threads to wait for.
    """
    vectors = width // cpu.lanes
    height = microkernel.tile_height(cpu, rows.count, vectors)
    tiles = ceil_div(rows.count, height)
    taps, run = _slice(cpu, rows, weights, microkernel, height, width)
    is_sliced = taps * run < rows.depth

    weights_fit = not is_sliced and _bytes(weights, taps * run, width) * sum(panels) <= cpu.l2 // 2
    if weights_fit:
        most_panels = max(panels)
    elif tiles == 1 and not weights.is_prepared:  # it reads each panel straight through
        most_panels = 1 if is_sliced else max(panels)
    else:
        most_panels = max(1, int(cpu.l2 * weights.share) // _bytes(weights, taps * run, width))
    # An item's sums take no more than L2.
    most_products = max(1, cpu.l2 // (4 * height * width))
    # Rows that stay in half of L2 serve all the items of their block.
    staying_tiles = cpu.l2 // 2 // (height * max(1, rows.run) * rows.value_bytes)
    most_tiles = max(staying_tiles, ceil_div(_FEWEST_ROWS, height)) if rows.is_copied else tiles
    start_time = _ITEM_COST / ((height + READING) * vectors * (rows.depth * microkernel.cost + 1))

    def cut(item_tiles: int, item_panels: int) -> Blocks:
        keeps_weights = weights_fit and item_panels >= sum(panels)
        return Blocks(height, width, item_tiles, item_panels, taps, run, is_sliced, keeps_weights)

    def time(blocks: Blocks) -> float:
        """A thread's, in products of a tile and a panel."""
        row_blocks = ceil_div(tiles, blocks.tiles) * rows.groups
        column_blocks = sum(ceil_div(count, blocks.panels) for count in panels) * rows.phases
        items = ceil_div(row_blocks * column_blocks, cpu.threads)
        multiplying = (items + _LATE) * (blocks.tiles * (blocks.panels + _REREAD_TIME) + start_time)
        # The scratch remembers one block: of the rows if they are copied, and otherwise of the weights.
        holds_weights = blocks.keeps_weights and rows.groups == 1 and not (rows.is_copied and weights.is_prepared)
        holds_rows = rows.is_copied or (rows.can_stay and blocks.tiles <= staying_tiles)
        weights_time = (1 if holds_weights else items) * blocks.panels * weights.time
        rows_time = (ceil_div(row_blocks, cpu.threads) if holds_rows else items) * blocks.tiles * rows.time
        return multiplying + weights_time + rows_time

    cuts = (
        cut(item_tiles, item_panels)
        for item_panels in _even_parts(max(panels), min(most_panels, most_products))
        for item_tiles in _even_parts(tiles, min(most_tiles, most_products // item_panels))
    )
    return min(cuts, key=time)


def _slice(
    cpu: Cpu, rows: Rows, weights: Weights, microkernel: Microkernel, height: int, width: int
) -> tuple[int, int]:
    """Its taps, and the values of each."""
    if microkernel.adds_floats and rows.depth > LONG_SUM:
        deepest = _LONG_SUMS_SLICE  # these slices decide the bits, so nothing else has a say
    elif rows.count == height and not weights.is_prepared:
        deepest = rows.depth  # with one tile, nothing is read twice
    else:  # a slice of a panel takes an eighth of L2, and that of a tile a third of L1
        deepest = min(cpu.l2 // 8 // _bytes(weights, 1, width), cpu.l1 // 3 // (height * rows.value_bytes))
    deepest, run = max(deepest, microkernel.grain), max(1, rows.run)
    if run > deepest:
        return 1, min(run, round_up(even_part(run, deepest), microkernel.grain))
    return even_part(rows.taps, deepest // run), run


def _bytes(weights: Weights, depth: int, width: int) -> int:
    return depth * width * weights.bits // 8


def _even_parts(size: int, most: int) -> list[int]:
    """The sizes up to `most` that cut `size` into nearly equal parts."""
    return sorted({even_part(size, limit) for limit in range(1, min(size, most) + 1)})
