"""Products of matrices that are small enough for one item, and lie anywhere."""

from exjax_kernels.native.gemm.operands import MatrixView
from exjax_kernels.native.gemm.tiles import multiply, tile_height, zero_sums
from exjax_kernels.native.language.control import loop, when
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller
from exjax_kernels.native.language.kernel import ceil_div
from exjax_kernels.native.language.values import Index, Int, Pointer, Vector
from exjax_kernels.native.language.vector_loops import panel_vectors


def multiply_into(result: MatrixView, left: MatrixView, packed: Pointer, width: int, adds: bool = False) -> None:
    cpu, depth = module().cpu, left.columns
    height = tile_height(cpu, left.rows, width // cpu.lanes)
    for panel in loop(0, ceil_div(result.columns, width)):
        for own in loop(0, left.rows, height):
            top = smaller(own, left.rows - height)  # the last tile moves up, so as to be whole
            corner, weights = left.row(top), packed + panel * (depth * width)
            starts = [corner + row * left.stride for row in range(height)]
            sums = multiply(zero_sums(height, width // cpu.lanes), starts, [weights], depth, depth, left.spacing)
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
