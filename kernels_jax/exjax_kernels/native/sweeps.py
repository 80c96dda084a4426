"""Loops over sizes that are not a multiple of the step, and how to share rows among items."""

from collections.abc import Callable, Iterator
from typing import Any

from exjax_kernels.native.control import fold, loop
from exjax_kernels.native.cpu import Cpu
from exjax_kernels.native.emitter import module
from exjax_kernels.native.functions import first_lanes, smaller
from exjax_kernels.native.kernel import ceil_div
from exjax_kernels.native.language import Index, Int, Mask


def vectors(size: int) -> Iterator[tuple[Index, Mask | None]]:
    """Where each vector of `size` floats starts, and its mask.

    The last one overlaps the one before it, since masks are slow without AVX-512. So the body must not mind seeing a
    float twice. Only less than one vector has a mask.
    """
    lanes = module().cpu.lanes
    if size > lanes:
        for at in loop(0, size, lanes):
            yield smaller(at, size - lanes) if size % lanes else at, None
    elif size:
        yield 0, first_lanes(size)


def fold_vectors(size: int, body: Callable[[Index, Mask | None, Any], Any], initial: Any) -> Any:
    """Like `fold`, over each of `size` floats exactly once: the last vector has a mask if it is not whole."""
    lanes = module().cpu.lanes
    whole = size - size % lanes
    carried = fold(0, whole, lambda at, carried: body(at, None, carried), initial, lanes) if whole else initial
    return body(whole, first_lanes(size % lanes), carried) if size % lanes else carried


def pieces(size: int, step: int) -> Iterator[tuple[Index, int]]:
    """The start and length of each piece. The body is written once for the whole pieces, and again for the rest."""
    whole = size - size % step
    if whole:
        for at in loop(0, whole, step):
            yield at, step
    if size % step:
        yield whole, size % step


def even_step(size: int, limit: int) -> int:
    """The smallest step that covers `size` in as few pieces as `limit` does."""
    return ceil_div(size, ceil_div(size, limit)) if size else 1


def share(item: Int, step: int, size: int) -> Iterator[Int]:
    """Loops over an item's share of `size` things."""
    return loop(item * step, smaller(item * step + step, size))


def rows_per_item(cpu: Cpu, rows: int, width: int) -> int:
    """About the size of L1: enough to outweigh the taking of an item, and little for other threads to wait for."""
    return even_step(rows, max(1, cpu.l1 // 4 // max(width, 1)))
