"""An epilogue on its own, and the base of kernels that map each row of an array to a row of the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax import Array

from exjax_kernels.native.gemm.epilogue import Epilogue, can_read, read_input
from exjax_kernels.native.gemm.store import Finish, Output, Writer
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, shape_of, typed
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import rows_per_item, share, stretch, stretch_count, vectors
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

_STRETCH = 4096  # floats of a long row that are an item


def elementwise(cpu: Cpu, x: Array, epilogue: Epilogue, extras: Sequence[Array] = ()) -> Array:
    """The epilogue of `x` and of extra operands, whose shapes `epilogue.can_read` accepts."""
    shape = x.shape
    if all(can_read(extra.shape, shape) and extra.size in (1, x.size) for extra in extras):  # rows do not matter
        x, extras = x.ravel(), [extra.ravel() for extra in extras]
    kernel = Elementwise(shape_of(x), finish=Finish(epilogue=epilogue, extras=extras).map(shape_of), cpu=cpu)
    return launch(kernel, x, *extras)[0].reshape(shape)


@dataclass(frozen=True)
class RowKernel(Kernel):
    """A row is the last axis. The operands are the input, any `parameters`, and those whose shapes `finish` has."""

    shape: Shape
    finish: Finish = field(default=Finish(), kw_only=True)

    @property
    def output(self) -> Output:
        return Output(typed(self.shape, self.finish.epilogue.dtype), self.finish)

    @property
    def parameters(self) -> Sequence[Shape]:
        return []

    @property
    def operands(self) -> Sequence[Shape]:
        return [self.shape, *self.parameters, *self.output.operands]

    @property
    def results(self) -> Sequence[Shape]:
        return [self.output.shape]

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
        return self.rows * ceil_div(self.width, self.cpu.lanes) * self.output.cost

    def writer(self, operands: Sequence[Pointer], result: Pointer) -> Writer:
        return Writer(self.output, operands[1 + len(self.parameters) :], result)


@dataclass(frozen=True)
class Elementwise(RowKernel):
    @property
    def items(self) -> int:
        return super().items * stretch_count(self.width, _STRETCH)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        writer, across = self.writer(operands, results[0]), stretch_count(self.width, _STRETCH)
        bounds = stretch(item % across, self.width, _STRETCH) if across > 1 else ()
        for row in share(item // across, self.step, self.rows):
            for at, mask in vectors(self.width, *bounds):
                writer.write(row, at, mask, read_input(operands[0], row * self.width + at, mask))
