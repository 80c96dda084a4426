"""GELU and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.functions import erf, exp, fma, tanh
from exjax_kernels.native.language.kernel import Kernel
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer, Vector
from exjax_kernels.native.language.vector_loops import stretch, stretch_count, vectors
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.pointwise.activations import gelu

_STRETCH = 8192  # floats in an item


@dataclass(frozen=True)
class Gelu(TrainingLayer):
    approximate: str

    def plain(self, x: Array) -> Array:
        return gelu(x, self.approximate)

    def forward(self, x: Array) -> Array:
        step = Step("aten.gelu.default", (("self", 0),), (("approximate", self.approximate),))
        return elementwise(self.cpu, x, Epilogue(1, (step,), 1))

    def backward(self, wanted: Wanted, gradient: Array, x: Array) -> Gradients:
        kernel = GeluGradient(x.size, self.approximate == "tanh", cpu=self.cpu)
        return [launch(kernel, gradient.ravel(), x.ravel())[0].reshape(x.shape)]


@dataclass(frozen=True)
class GeluGradient(Kernel):
    size: int
    by_tanh: bool

    operands = property(lambda self: [(self.size,)] * 2)
    results = property(lambda self: [(self.size,)])
    items = property(lambda self: stretch_count(self.size, _STRETCH))
    cost = property(lambda self: 32 * self.size // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for at, mask in vectors(self.size, *stretch(item, self.size, _STRETCH)):
            results[0].store(at, operands[0].load(at, mask) * self._derivative(operands[1].load(at, mask)), mask)

    def _derivative(self, x: Vector) -> Vector:
        if not self.by_tanh:
            density = exp(x * x * -0.5) * (2 * math.pi) ** -0.5
            return fma(x, density, fma(erf(x * math.sqrt(0.5)), 0.5, 0.5))
        scale = math.sqrt(2 / math.pi)
        y = tanh(x * fma(x * x, 0.044715 * scale, scale))
        return fma(x * fma(y, -y, 1.0), fma(x * x, 1.5 * 0.044715 * scale, 0.5 * scale), fma(y, 0.5, 0.5))
