"""How a product is cut up, for the caches and for the threads. The threads do not change the order of any sum."""

from dataclasses import dataclass

from exjax_kernels.native.gemm.tiles import tile_height
from exjax_kernels.native.language.kernel import LINE, ceil_div, even_part, round_up
from exjax_kernels.native.language.sweeps import LONG_SUM
from exjax_kernels.native.runtime.cpu import Cpu

# For each thread. With many items, a thread that starts late or is held up leaves the others little to wait for.
_ITEMS, _FEWEST_ITEMS = 32, 8
_LONG_SUMS_SLICE = 512  # products that are added one by one


@dataclass(frozen=True)
class Blocks:
    """An item has `tiles` tiles of `height` rows, and `panels` panels.

    It goes through the depth in slices of `taps` taps, or of `run` floats of one tap.
    """

    height: int
    tiles: int
    panels: int
    taps: int
    run: int
    streams_weights: bool  # a slice of a panel meets all the tiles in turn; or else a tile meets all the panels


def choose_blocks(cpu: Cpu, rows: int, panels: int, width: int, taps: int, run: int, parts: int) -> Blocks:
    """For `parts` separate products of (rows, taps × run) by (taps × run, panels × width)."""
    cache, run = cpu.l2 // 4, max(1, run)
    depth, columns = taps * run, panels * width
    height = tile_height(cpu, rows, width // cpu.lanes)
    tiles = ceil_div(rows, height)
    items, fewest = (ceil_div(cpu.threads * count, parts) for count in (_ITEMS, _FEWEST_ITEMS))

    # Small weights stay in half of L2, while the input and the result pass by once, in order.
    if depth * columns <= cache // 2 and tiles >= fewest and depth <= LONG_SUM:
        return Blocks(height, even_part(tiles, max(1, tiles // items)), panels, taps, run, streams_weights=False)

    # Otherwise a slice of a panel takes an eighth of L2, and the rows that it meets take half.
    deepest = max(LINE, cache // 8 // width)
    if depth > LONG_SUM:
        deepest = min(deepest, _LONG_SUMS_SLICE)
    slice_run = run if run <= deepest else round_up(even_part(run, deepest), LINE)
    slice_taps = even_part(taps, max(1, deepest // slice_run))
    item_tiles = even_part(tiles, max(1, cache // 2 // (height * max(slice_run, width))))
    if panels * ceil_div(tiles, item_tiles) < fewest:
        item_tiles = even_part(tiles, max(min(item_tiles, 4), tiles * panels // fewest))
    item_panels = panels * ceil_div(tiles, item_tiles) // items
    if slice_taps * slice_run < depth:  # the unfinished sums wait in a quarter of L2
        item_panels = min(item_panels, cache // 4 // (item_tiles * height * width))
    item_panels = even_part(panels, max(1, item_panels))
    return Blocks(height, item_tiles, item_panels, slice_taps, slice_run, streams_weights=True)
