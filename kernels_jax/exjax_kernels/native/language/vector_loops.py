"""Loops over sizes that are not a multiple of their step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax

from exjax_kernels.native.language.control import either, fold, loop
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import across_lanes, first_lanes, smaller, where
from exjax_kernels.native.language.kernel import ceil_div, even_part
from exjax_kernels.native.language.values import Index, Int, Mask, Vector
from exjax_kernels.native.runtime.cpu import Cpu

# Independent sums that hide most of an addition's latency.
CHAINS = 4
# A sum's rounding error grows with the terms that are added one by one. Up to so many are; more go in short runs.
_SHORT_SUM, _RUN = 128, 32
# Likewise in a product, whose registers have no room for the sums of runs.
LONG_SUM = 8192


def vectors(size: int, start: Index = 0, stop: Index | None = None) -> Iterator[tuple[Index, Mask | None]]:
    """Where each vector of `size` floats starts, and its mask.

    The last one overlaps the one before it, since masks are slow without AVX-512. So the body must not mind seeing a
    float twice. Only less than one vector has a mask.
    """
    for (at,), mask in bundles(size, 1, start, stop):
        yield at, mask


def bundles(
    size: int, most: int, start: Index = 0, stop: Index | None = None
) -> Iterator[tuple[list[Index], Mask | None]]:
    """Like `vectors`, up to `most` of them at a time."""
    lanes = module().cpu.lanes
    step = even_part(ceil_div(size, lanes), most) * lanes
    if size > lanes:
        for first in loop(start, size if stop is None else stop, step):
            starts = [first + offset if offset else first for offset in range(0, step, lanes)]
            yield [smaller(at, size - lanes) if size % step else at for at in starts], None
    elif size:
        yield [0], first_lanes(size)


def panel_vectors(panel: Index, width: int, columns: int) -> Iterator[list[tuple[int, Mask | None]]]:
    """Where each vector starts in a panel, and its mask.

    The body is written for whole panels, and again for a partial last one, since masks are slow before AVX-512.
    """
    whole, left = divmod(columns, width)
    for is_whole in either(Int.of(panel) < whole if whole and left else bool(whole)):
        count = width if is_whole else left
        yield [(start, first_lanes(count - start)) for start in range(0, count, module().cpu.lanes)]


def fold_vectors(size: int, body: Callable[[Index, Mask | None, Any], Any], initial: Any) -> Any:
    """Like `fold`, over each of `size` floats exactly once: the last vector has a mask if it is not whole."""
    lanes = module().cpu.lanes
    whole = size - size % lanes
    carried = fold(0, whole, lambda at, carried: body(at, None, carried), initial, lanes) if whole else initial
    return body(whole, first_lanes(size % lanes), carried) if size % lanes else carried


def cascade(
    start: Index,
    stop: Index,
    body: Callable[[Int, Any], Any],
    initial: Any,
    step: int,
    terms: int,
    combine: Callable[[Vector, Vector], Vector] = operator.add,
) -> Any:
    """Like `fold`, for a body that adds up to `terms` times, from zeros. Many terms are summed in runs of runs."""

    def in_runs(start: Index, stop: Index, terms_in_run: int) -> Any:
        if terms_in_run == 1:
            return fold(start, stop, body, initial, step)

        def add_run(first: Int, sums: Any) -> Any:
            run = in_runs(first, smaller(first + terms_in_run * step, stop), terms_in_run // _RUN)
            return jax.tree.map(combine, sums, run)

        return fold(start, stop, add_run, initial, terms_in_run * step)

    terms_in_run = 1
    while terms > _SHORT_SUM and terms_in_run * _RUN < terms:
        terms_in_run *= _RUN
    return in_runs(start, stop, terms_in_run)


def sum_vectors(size: int, body: Callable[[Index, Mask | None, Any], Any], zeros: Any) -> Any:
    """`fold_vectors` for a body that adds, by a `cascade`."""
    lanes = module().cpu.lanes
    whole = size - size % lanes
    sums = cascade(0, whole, lambda at, sums: body(at, None, sums), zeros, lanes, size // lanes) if whole else zeros
    return body(whole, first_lanes(size % lanes), sums) if size % lanes else sums


def reduce_row(
    size: int,
    body: Callable[[Index, Mask | None, Vector], Vector],
    combine: Callable[[Vector, Vector], Vector],
    initial: float,
) -> Vector:
    """Like `sum_vectors`, in several chains. It then combines the chains and the lanes."""
    lanes = module().cpu.lanes
    chains = [Vector.of(initial)] * min(CHAINS, ceil_div(size, lanes))
    whole = size - size % (CHAINS * lanes)

    def step(at: Int, chains: list[Vector]) -> list[Vector]:
        return [body(at + i * lanes, None, chain) for i, chain in enumerate(chains)]

    if whole:
        chains = cascade(0, whole, step, chains, CHAINS * lanes, whole // (CHAINS * lanes), combine)
    for i, at in enumerate(range(whole, size, lanes)):
        chains[i] = body(at, first_lanes(size - at), chains[i])
    return across_lanes(combine, functools.reduce(combine, chains))


def pieces(size: int, step: int) -> Iterator[tuple[Index, int]]:
    """The start and length of each piece. The body is written once for the whole pieces, and again for the rest."""
    whole = size - size % step
    if whole:
        for at in loop(0, whole, step):
            yield at, step
    if size % step:
        yield whole, size % step


def share(item: Int, step: int, size: int) -> Iterator[Int]:
    """Loops over an item's share of `size` things."""
    return loop(item * step, smaller(item * step + step, size))


def stretch_count(size: int, step: int) -> int:
    return max(1, size // step)


def stretch(number: Int, size: int, step: int) -> tuple[Int, Int]:
    """The bounds of one of `stretch_count` parts. The last takes what is left, so `vectors` overlap only within it."""
    return number * step, where(number < stretch_count(size, step) - 1, number * step + step, size)


def rows_per_item(cpu: Cpu, rows: int, width: int) -> int:
    """About the size of L1: enough to outweigh the taking of an item, and little for other threads to wait for."""
    return even_part(rows, max(1, cpu.l1 // 4 // max(width, 1)))
