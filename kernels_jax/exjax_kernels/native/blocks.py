"""How a product is cut up, for the caches and for the threads."""

from dataclasses import dataclass

from exjax_kernels.native.cpu import Cpu
from exjax_kernels.native.kernel import ceil_div, even_part, round_up
from exjax_kernels.native.tiles import T, tile_height

_ITEMS_PER_THREAD = 8  # enough that a thread which starts late, or is held up, leaves little waiting
T.update(slice=8, rows=2, small=2, items=8, pf=1, pfo=1)


@dataclass(frozen=True)
class Blocks:
    """An item has `item_tiles` tiles of `height` rows, and `item_panels` panels.

    It goes through its tiles `sweep` at a time, and through the depth in slices of `taps` taps, or `run` floats of one.
    Each slice of a panel serves the whole sweep, while the next slice is prefetched.
    """

    height: int
    sweep: int
    item_tiles: int
    item_panels: int
    taps: int
    run: int
    splits_rows: bool  # whether neighbouring items, which one thread tends to take, have the same rows
    streams_weights: bool


def choose_blocks(cpu: Cpu, rows: int, panels: int, width: int, taps: int, run: int, parts: int) -> Blocks:
    """For `parts` separate products of (rows, taps × run) by (taps × run, panels × width)."""
    cache, depth = cpu.l2 // 4, max(1, taps * run)
    height = tile_height(cpu, rows, width // cpu.lanes)
    tiles, items = ceil_div(rows, height), ceil_div(cpu.threads * T["items"], parts)
    splits_rows = rows >= panels * width * taps

    # Weights that stay in L2 are swept by one tile at a time, so the input and the result pass by once, in order.
    if depth * panels * width <= cache // T["small"] and tiles >= items:
        return Blocks(height, 1, even_part(tiles, tiles // items), panels, taps, max(1, run), True, False)

    # Otherwise a slice of a panel takes an eighth of L2, and the rows that it serves take half.
    deepest = cache // T["slice"] // width
    slice_run = round_up(even_part(max(1, run), deepest), 12) if run > deepest else max(1, run)
    slice_taps = even_part(taps, max(1, deepest // slice_run))
    sweep = even_part(tiles, max(1, int(cache / T["rows"]) // (height * max(slice_run, width))))
    item_panels = even_part(panels, max(1, panels * ceil_div(tiles, sweep) // items))
    if slice_taps * slice_run < depth:  # the unfinished sums wait in L2 too
        item_panels = even_part(panels, max(1, min(item_panels, cache // 4 // (sweep * height * width))))
    if panels * ceil_div(tiles, sweep) < items:
        sweep = even_part(tiles, max(min(sweep, 4), tiles * panels // items))
    return Blocks(height, sweep, sweep, item_panels, slice_taps, slice_run, splits_rows, True)
