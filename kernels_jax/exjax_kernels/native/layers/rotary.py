"""The rotation of a rotary position embedding, with the products and the sum around it as its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.language.kernel import shape_of
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import share, vectors
from exjax_kernels.native.layers.layer_kernel import RowKernel
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


def rotate_half(cpu: Cpu, x: Array, epilogue: Epilogue, extras: Sequence[Array] = ()) -> Array:
    """The epilogue of `cat([-second, first])`, where those are the two halves of each row of `x`."""
    if x.shape[-1] % 2:
        raise ValueError(f"The rows of {x.shape} have no halves")
    output = Finish(epilogue=epilogue, extras=extras).output(x.shape)
    return launch(RotateHalf(shape_of(x), output, cpu=cpu), x, *extras)[0]


@dataclass(frozen=True)
class RotateHalf(RowKernel):
    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        writer, half = self.writer(operands, results[0]), self.width // 2
        for row in share(item, self.step, self.rows):
            x = operands[0] + row * self.width
            for at, mask in vectors(half):
                writer.write(row, at, mask, -x.load(half + at, mask))
                writer.write(row, half + at, mask, x.load(at, mask))
