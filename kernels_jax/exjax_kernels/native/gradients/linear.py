"""A linear layer: three products of matrices as they lie."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.native.gradients.panels import Right, Straight, Transposed
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.gradients.product import MatrixProduct
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


def product(cpu: Cpu, left: Array, right: Array, bias: Array | None = None, *, transposed: bool = False) -> Array:
    """`left @ right + bias`, or with `right.T`."""
    side = (Transposed if transposed else Straight)(tuple(right.shape))
    kernel = MatrixProduct(len(left), side, biased=bias is not None, cpu=cpu)
    return launch(kernel, left, right, *[bias] * kernel.biased)[0]


def weight_gradient(cpu: Cpu, left: Array, right: Array, side: Right, for_input: Array | None) -> Array:
    """`left.T @ right`, after the input's gradient. That reads the weight, which XLA would else copy to update it."""
    awaited = [] if for_input is None else [for_input]
    kernel = MatrixProduct(
        left.shape[1], side, True, awaited=None if for_input is None else tuple(for_input.shape), cpu=cpu
    )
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
        for_weight = weight_gradient(self.cpu, left, right, Straight(tuple(right.shape)), for_x) if wanted[1] else None
        return [for_x, for_weight, gradient.sum(0)]
