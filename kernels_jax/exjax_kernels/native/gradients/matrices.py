"""Products of matrices that are small enough for one item, and lie anywhere."""

import math
from typing import NamedTuple

from exjax_kernels.native.gemm.operands import MatrixView
from exjax_kernels.native.gemm.tiles import multiply, tile_height, zero_sums
from exjax_kernels.native.language.control import loop, when
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller
from exjax_kernels.native.language.values import Index, Int, Pointer, Vector
from exjax_kernels.native.language.vector_loops import panel_vectors


class Span(NamedTuple):
    """A range whose ends are multiples of `unit`, or the end of the whole."""

    start: Index
    stop: Index
    unit: int


def multiply_into(
    result: MatrixView,
    left: MatrixView,
    packed: Pointer,
    width: int,
    adds: bool = False,
    rows: Span | None = None,
    columns: Span | None = None,
    terms: Span | None = None,
) -> None:
    """A span limits the work to some `rows` in whole tiles, `columns` in whole panels, or `terms` of each sum."""
    cpu, depth = module().cpu, left.columns
    height = tile_height(cpu, left.rows, width // cpu.lanes)
    rows, columns, terms = (
        span or Span(0, size, size) for span, size in [(rows, left.rows), (columns, result.columns), (terms, depth)]
    )
    length, divisor = terms.stop - terms.start, math.gcd(terms.unit, depth)
    for panel in loop(columns.start // width, (columns.stop + (width - 1)) // width):
        for own in loop(rows.start, rows.stop, height):
            top = smaller(own, left.rows - height)  # the last tile moves up, so as to be whole
            corner = left.row(top) + terms.start * left.spacing
            weights = packed + (panel * depth + terms.start) * width
            starts = [corner + row * left.stride for row in range(height)]
            sums = multiply(zero_sums(height, width // cpu.lanes), starts, [weights], length, divisor, left.spacing)
            _write(result, top, own, panel, width, sums, adds)


def _write(
    result: MatrixView, top: Index, own: Int, panel: Int, width: int, sums: list[list[Vector]], adds: bool
) -> None:
    corner, repeated = result.start + (top * result.stride + panel * width), -result.rows % len(sums)
    for present in panel_vectors(panel, width, result.columns):
        for row, totals in enumerate(sums):
            with when(not adds or row >= repeated or own.equals(top)):
                for (start, mask), total in zip(present, totals):
                    at = row * result.stride + start
                    corner.store(at, total + corner.load(at, mask) if adds else total, mask)
