"""Right sides that change at every step, as in training. They are packed into scratch as they are used."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from exjax_kernels.native.gemm.item import Item, Slice
from exjax_kernels.native.gemm.weights import Prepared
from exjax_kernels.native.language.control import either, loop
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller, transpose
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.values import Index, Pointer
from exjax_kernels.native.language.vector_loops import panel_vectors, vectors


@dataclass(frozen=True)
class MatrixView:
    """Its rows start `stride` apart, and its columns `spacing`."""

    start: Pointer
    rows: int
    columns: int
    stride: int
    spacing: int = 1

    def row(self, number: Index) -> Pointer:
        return self.start + number * self.stride

    def part(self, top: Index, rows: int) -> "MatrixView":
        return MatrixView(self.row(top), rows, self.columns, self.stride)

    @property
    def transposed(self) -> "MatrixView":
        return MatrixView(self.start, self.columns, self.rows, self.spacing, self.stride)

    def pack(self, target: Pointer, apart: int, width: int, first: Index, count: Index) -> None:
        """Writes `count` panels of its columns from panel `first`. They start `apart`."""
        (self._pack_rows if self.spacing == 1 else self._pack_columns)(target, apart, width, first, count)

    def _pack_rows(self, target: Pointer, apart: int, width: int, first: Index, count: Index) -> None:
        for k in loop(0, self.rows):
            for panel in loop(0, count):
                source, line = self.row(k) + (first + panel) * width, target + (panel * apart + k * width)
                for masks in map(dict, panel_vectors(first + panel, width, self.columns)):
                    for start in range(0, width, module().cpu.lanes):
                        line[start] = source.load(start, masks[start]) if start in masks else 0.0

    def _pack_columns(self, target: Pointer, apart: int, width: int, first: Index, count: Index) -> None:
        """Each column is a run of floats, and squares of them are transposed. The last column fills the last panel."""
        lanes = module().cpu.lanes
        for panel in loop(0, count):
            for start in loop(0, width, lanes):
                left, corner = (first + panel) * width + start, target + (panel * apart + start)
                runs = [self.start + smaller(left + lane, self.columns - 1) * self.spacing for lane in range(lanes)]
                for k, mask in vectors(self.rows):
                    for step, values in enumerate(transpose([run.load(k, mask) for run in runs])[: self.rows]):
                        corner[(k + step) * width] = values


@dataclass(frozen=True)
class PackedOnUse(Prepared):
    """An array (depth, columns), or if it `is_transposed` (columns, depth)."""

    columns: int
    is_transposed: bool = field(default=False, kw_only=True)

    time, share = 2.0, 3 / 8

    def operands(self, groups: int, panels: int) -> list[Shape]:
        return [(self.columns, self.depth) if self.is_transposed else (self.depth, self.columns)]

    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        stride, spacing = (1, self.depth) if self.is_transposed else (self.columns, 1)
        whole, rest = item.blocks.run, self.depth % item.blocks.run
        for is_short in either(part.is_last if rest else False):
            view = MatrixView(
                arrays[0] + part.start * stride, rest if is_short else whole, self.columns, stride, spacing
            )
            view.pack(target, apart, self.width, item.first_panel, item.panels)
