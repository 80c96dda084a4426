"""A linear layer: three products of matrices as they lie."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.microkernels.base import FLOAT32
from exjax_kernels.native.gemm.operands import PackedOnUse
from exjax_kernels.native.gemm.rows import Matrix, TransposedMatrix
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.gradients.pages import ask_for_huge_pages_around
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


@dataclass(frozen=True)
class _InStep(Product):
    """A product in a training step. `awaited` operands are not read: they tell XLA that the product comes later."""

    awaited: tuple[Shape, ...] = ()

    @property
    def operands(self) -> list[Shape]:
        return [*super().operands, *self.awaited]

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        ask_for_huge_pages_around(results[0], self.results[0], item)
        super().emit(item, operands, results, scratch)


def product(cpu: Cpu, left: Array, right: Array, bias: Array | None = None, *, transposed: bool = False) -> Array:
    """`left @ right + bias`, or with `right.T`."""
    depth, columns = left.shape[1], right.shape[0 if transposed else 1]
    finish = Finish((bias,))
    weights = PackedOnUse(panel_width(cpu, [columns]), depth, columns, is_transposed=transposed)
    kernel = _InStep(Matrix(tuple(left.shape)), weights, FLOAT32, (finish.output((len(left), columns)),), cpu=cpu)
    return launch(kernel, left, right, *finish.arrays)[0]


def weight_gradient(
    cpu: Cpu, left: Array, right: Array, for_input: Array | None, side: PackedOnUse | None = None
) -> Array:
    """`left.T @ right`, after the input's gradient. That reads the weight, which XLA would else copy to update it.

    `side` says how to read a `right` that is no matrix.
    """
    side = side or PackedOnUse(panel_width(cpu, right.shape[1:]), len(left), right.shape[1])
    awaited = [] if for_input is None else [for_input]
    rows, output = TransposedMatrix(tuple(left.shape)), Finish().output((left.shape[1], side.columns))
    kernel = _InStep(rows, side, FLOAT32, (output,), tuple(tuple(array.shape) for array in awaited), cpu=cpu)
    return launch(kernel, left, right, *awaited)[0]


@dataclass(frozen=True)
class Linear(TrainingLayer):
    """Of (rows, inputs). The weight is (outputs, inputs), as in PyTorch's layer, or with `by_input` its transpose."""

    by_input: bool = False

    def plain(self, x: Array, weight: Array, bias: Array | None) -> Array:
        total = jnp.matmul(x, weight if self.by_input else weight.T, precision=lax.Precision.HIGHEST)
        return total if bias is None else total + bias[None]

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return product(self.cpu, x, weight, bias, transposed=not self.by_input)

    def backward(self, wanted: Wanted, gradient: Array, x: Array, weight: Array, bias: Array | None) -> Gradients:
        for_x = product(self.cpu, gradient, weight, transposed=self.by_input) if wanted[0] else None
        left, right = (x, gradient) if self.by_input else (gradient, x)
        for_weight = weight_gradient(self.cpu, left, right, for_x) if wanted[1] else None
        return [for_x, for_weight, gradient.sum(0)]
