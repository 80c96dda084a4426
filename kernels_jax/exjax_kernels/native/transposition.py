"""Moves the channels from first to last, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from exjax_kernels.native import cpu
from exjax_kernels.native.functions import transpose
from exjax_kernels.native.kernel import LINE, Kernel, Shape
from exjax_kernels.native.language import Int, Pointer
from exjax_kernels.native.launch import launch
from exjax_kernels.native.sweeps import stretch, stretch_count, vectors

_SIDE = 4 * LINE  # of an item's square, which fits in L1 along with its transpose


def to_channels_last(x: Array) -> Array:
    """(batch, channels, *space) to (batch, *space, channels)."""
    batch, channels, *space = x.shape
    return swap_last_axes(x.reshape(batch, channels, math.prod(space))).reshape(batch, *space, channels)


def to_channels_first(x: Array) -> Array:
    """(batch, *space, channels) to (batch, channels, *space)."""
    batch, *space, channels = x.shape
    return swap_last_axes(x.reshape(batch, math.prod(space), channels)).reshape(batch, channels, *space)


def swap_last_axes(x: Array) -> Array:
    if min(x.shape[-2:]) < cpu.current().lanes:  # most lanes would idle, and XLA's loop is faster
        return x.swapaxes(-1, -2)
    return launch(Transposition(tuple(x.shape)), x)[0]


@dataclass(frozen=True)
class Transposition(Kernel):
    shape: Shape

    @property
    def operands(self) -> Sequence[Shape]:
        return [self.shape]

    @property
    def results(self) -> Sequence[Shape]:
        return [(*self.shape[:-2], self.shape[-1], self.shape[-2])]

    @property
    def items(self) -> int:
        return math.prod(self.shape[:-2]) * math.prod(stretch_count(size, _SIDE) for size in self.shape[-2:])

    @property
    def cost(self) -> int:
        return 8 * math.prod(self.shape) // self.cpu.lanes

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        rows, columns = self.shape[-2:]
        down, across = stretch_count(rows, _SIDE), stretch_count(columns, _SIDE)
        x, result = (array + item // (down * across) * (rows * columns) for array in (*operands, *results))
        # An item's neighbour continues along the shorter axis, so that a thread stays within few rows of either array.
        i, j = (item // across % down, item % across) if rows > columns else (item % down, item // down % across)
        for left, loaded in vectors(columns, *stretch(j, columns, _SIDE)):
            for top, stored in vectors(rows, *stretch(i, rows, _SIDE)):
                source, target = x + (top * columns + left), result + (left * rows + top)
                block = [source.load(min(row, rows - 1) * columns, loaded) for row in range(self.cpu.lanes)]
                for column, vector in enumerate(transpose(block)[:columns]):
                    target.store(column * rows, vector, stored)
