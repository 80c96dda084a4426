"""An epilogue on its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from exjax_kernels.native.gemm.epilogue import Epilogue, can_read, read_input
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.language.kernel import shape_of
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import share, stretch, stretch_count, vectors
from exjax_kernels.native.layers.layer_kernel import RowKernel
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

_STRETCH = 4096  # floats of a long row that are an item


def elementwise(cpu: Cpu, x: Array, epilogue: Epilogue, extras: Sequence[Array] = ()) -> Array:
    """The epilogue of `x` and of extra operands, whose shapes `epilogue.can_read` accepts."""
    shape = x.shape
    if all(can_read(extra.shape, shape) and extra.size in (1, x.size) for extra in extras):  # rows do not matter
        x, extras = x.ravel(), [extra.ravel() for extra in extras]
    kernel = Elementwise(shape_of(x), Finish(epilogue=epilogue, extras=extras).output(x.shape), cpu=cpu)
    return launch(kernel, x, *extras)[0].reshape(shape)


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
