"""Right sides that change at every step, as in training. They are packed into scratch as they are used."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm.item import Item, Slice
from exjax_kernels.native.gemm.weights import Prepared
from exjax_kernels.native.language.control import either, loop
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller, transpose
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.values import Index, Int, Pointer
from exjax_kernels.native.language.vector_loops import panel_vectors, vectors

Range = tuple[Index, Index]  # the first panel, and how many


def pack_lines(
    target: Pointer,
    apart: int,
    at: Callable[[Int, Index], Pointer],
    depth: Index,
    columns: int,
    width: int,
    panels: Range,
) -> None:
    """Writes panels that start `apart`, where `at(k, column)` is the start of a vector of columns."""
    lanes, (first, count) = module().cpu.lanes, panels
    for k in loop(0, depth):
        for panel in loop(first, first + count):
            line = target + ((panel - first) * apart + k * width)
            for masks in map(dict, panel_vectors(panel, width, columns)):
                for start in range(0, width, lanes):
                    line[start] = at(k, panel * width + start).load(0, masks[start]) if start in masks else 0.0


def pack_columns(
    target: Pointer, apart: int, source: Pointer, stride: int, depth: int, columns: int, width: int, panels: Range
) -> None:
    """The same, where each column is a run of floats, `stride` from the next. The last fills what is left over."""
    lanes, (first, count) = module().cpu.lanes, panels
    for panel in loop(first, first + count):
        for start in loop(0, width, lanes):
            runs = [source + smaller(panel * width + start + lane, columns - 1) * stride for lane in range(lanes)]
            corner = target + ((panel - first) * apart + start)
            for k, mask in vectors(depth):
                for step, line in enumerate(transpose([run.load(k, mask) for run in runs])[:depth]):
                    corner[(k + step) * width] = line


@dataclass(frozen=True)
class Operand(Prepared):
    array: Shape

    time, share = 2.0, 3 / 8

    @property
    @abc.abstractmethod
    def columns(self) -> int: ...

    def operands(self, groups: int, panels: int) -> list[Shape]:
        return [self.array]


class Straight(Operand):
    """An array (depth, columns)."""

    columns = property(lambda self: self.array[1])

    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        columns, panels = self.columns, (item.first_panel, item.panels)
        first = arrays[0] + part.start * columns
        pack_lines(target, apart, lambda k, at: first + (k * columns + at), part.length, columns, self.width, panels)


class Transposed(Operand):
    """An array (columns, depth)."""

    columns = property(lambda self: self.array[0])

    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        (columns, depth), panels = self.array, (item.first_panel, item.panels)
        whole, rest = item.blocks.run, depth % item.blocks.run
        for is_short in either(part.is_last if rest else False):
            length = rest if is_short else whole
            pack_columns(target, apart, arrays[0] + part.start, depth, length, columns, self.width, panels)
