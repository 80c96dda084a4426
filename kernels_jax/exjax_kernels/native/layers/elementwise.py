"""An epilogue on its own, and the base of kernels that map each row of an array to a row of the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jax import Array

from exjax_kernels.native.gemm.epilogue import IDENTITY, Epilogue, can_read, read_extra, read_input
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, shape_of, typed
from exjax_kernels.native.language.sweeps import rows_per_item, share, stretch, stretch_count, vectors
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

Store = Callable[[Index, Index, Mask | None, Vector], None]

_STRETCH = 4096  # floats of a long row that are an item


def elementwise(cpu: Cpu, x: Array, epilogue: Epilogue, extras: Sequence[Array] = ()) -> Array:
    """The epilogue of `x` and of extra operands, whose shapes `epilogue.can_read` accepts."""
    shape = x.shape
    if all(can_read(extra.shape, shape) and extra.size in (1, x.size) for extra in extras):  # rows do not matter
        x, extras = x.ravel(), [extra.ravel() for extra in extras]
    kernel = Elementwise(shape_of(x), epilogue=epilogue, extras=shapes(extras), cpu=cpu)
    return launch(kernel, x, *extras)[0].reshape(shape)


def shapes(arrays: Sequence[Array]) -> tuple[Shape, ...]:
    return tuple(map(shape_of, arrays))


def storing(result: Pointer, shape: Shape, epilogue: Epilogue, extras: Sequence[tuple[Pointer, Shape]]) -> Store:
    """A function that applies the epilogue to a vector, and stores it at a row and a column of the result."""

    def store(row: Index, column: Index, mask: Mask | None, vector: Vector) -> None:
        others = [read_extra(array, extra, shape, row, column, mask) for array, extra in extras]
        result.store(row * shape[-1] + column, epilogue(vector, *others), mask)

    return store


@dataclass(frozen=True)
class RowKernel(Kernel):
    """A row is the last axis. The operands are the input, any `parameters`, and the epilogue's `extras`."""

    shape: Shape
    epilogue: Epilogue = field(default=IDENTITY, kw_only=True)
    extras: tuple[Shape, ...] = field(default=(), kw_only=True)

    @property
    def parameters(self) -> Sequence[Shape]:
        return []

    @property
    def operands(self) -> Sequence[Shape]:
        return [self.shape, *self.parameters, *self.extras]

    @property
    def results(self) -> Sequence[Shape]:
        return [typed(self.shape, self.epilogue.dtype)]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def step(self) -> int:
        return rows_per_item(self.cpu, self.rows, self.width)

    @property
    def items(self) -> int:
        return ceil_div(self.rows, self.step)

    @property
    def cost(self) -> int:
        return self.rows * ceil_div(self.width, self.cpu.lanes) * (8 + 8 * len(self.epilogue.steps))

    def storing(self, operands: Sequence[Pointer], result: Pointer) -> Store:
        extras = zip(operands[1 + len(self.parameters) :], self.extras)
        return storing(result, self.shape, self.epilogue, list(extras))


@dataclass(frozen=True)
class Elementwise(RowKernel):
    @property
    def items(self) -> int:
        return super().items * stretch_count(self.width, _STRETCH)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        store, across = self.storing(operands, results[0]), stretch_count(self.width, _STRETCH)
        bounds = stretch(item % across, self.width, _STRETCH) if across > 1 else ()
        for row in share(item // across, self.step, self.rows):
            for at, mask in vectors(self.width, *bounds):
                store(row, at, mask, read_input(operands[0], row * self.width + at, mask))
