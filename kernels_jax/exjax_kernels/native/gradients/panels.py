"""Operands that change at every step, packed into scratch as they are used: (panels, depth, width)."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller, transpose
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.sweeps import panel_vectors, vectors
from exjax_kernels.native.language.values import Index, Int, Pointer


def pack_lines(
    packed: Pointer,
    at: Callable[[Int, Index], Pointer],
    depth: int,
    columns: int,
    width: int,
    first: Index,
    stop: Index,
) -> None:
    """The panels from `first` to `stop`, where `at(k, column)` is the start of a vector of columns."""
    lanes = module().cpu.lanes
    for k in loop(0, depth):
        for panel in loop(first, stop):
            line = packed + ((panel - first) * depth + k) * width
            for masks in map(dict, panel_vectors(panel, width, columns)):
                for start in range(0, width, lanes):
                    line[start] = at(k, panel * width + start).load(0, masks[start]) if start in masks else 0.0


def pack_columns(
    packed: Pointer, source: Pointer, stride: int, depth: int, columns: int, width: int, first: Index, stop: Index
) -> None:
    """The same, where each column is a run of floats, `stride` from the next. The last fills what is left over."""
    lanes = module().cpu.lanes
    for panel in loop(first, stop):
        for start in loop(0, width, lanes):
            runs = [source + smaller(panel * width + start + lane, columns - 1) * stride for lane in range(lanes)]
            target = packed + ((panel - first) * (depth * width) + start)
            for k, mask in vectors(depth):
                for step, line in enumerate(transpose([run.load(k, mask) for run in runs])[:depth]):
                    target[(k + step) * width] = line


class Right(abc.ABC):
    """The right side of a product: (depth, columns)."""

    array: Shape

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def pack(self, packed: Pointer, x: Pointer, k: Index, length: int, width: int, first: Index, stop: Index) -> None:
        """The panels from `first` to `stop`, for `length` steps of the depth from `k`."""


@dataclass(frozen=True)
class Straight(Right):
    array: Shape

    @property
    def shape(self) -> Shape:
        return self.array

    def pack(self, packed: Pointer, x: Pointer, k: Index, length: int, width: int, first: Index, stop: Index) -> None:
        columns = self.array[1]
        pack_lines(packed, lambda step, at: x + ((k + step) * columns + at), length, columns, width, first, stop)


@dataclass(frozen=True)
class Transposed(Right):
    array: Shape

    @property
    def shape(self) -> Shape:
        return self.array[::-1]

    def pack(self, packed: Pointer, x: Pointer, k: Index, length: int, width: int, first: Index, stop: Index) -> None:
        columns, depth = self.array
        pack_columns(packed, x + k, depth, length, columns, width, first, stop)
