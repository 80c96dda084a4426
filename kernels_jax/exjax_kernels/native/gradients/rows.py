"""Layers that work along rows: layer norm, GELU, and the look-up of an embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.functions import erf, exp, fma, lane_sum, sqrt, tanh
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, check_sizes, even_part
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.sweeps import share, stretch, stretch_count, sum_vectors, vectors
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.layers import normalization
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.embedding import embedding, table_rows
from exjax_kernels.xla.nn.normalization import layer_norm
from exjax_kernels.xla.pointwise.activations import gelu

_PARTS = 32  # of the rows, whatever the threads, so that sums have the same bits
_MOST_ROWS = 512  # of a part, which are added one by one
_STRETCH = 8192  # floats


@dataclass(frozen=True)
class LayerNorm(TrainingLayer):
    """Over the last axis of (rows, width)."""

    eps: float

    def plain(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return layer_norm(x, x.shape[1:], weight, bias, self.eps)

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return normalization.layer_norm(self.cpu, x, weight, bias, self.eps)

    def backward(self, wanted: Wanted, gradient: Array, x: Array, weight: Array, bias: Array | None) -> Gradients:
        for_x, parts = launch(LayerNormGradient(tuple(x.shape), self.eps, cpu=self.cpu), gradient, x, weight)
        return [for_x, *parts.sum(0)]


@dataclass(frozen=True)
class LayerNormGradient(Kernel):
    """Gives the input's gradient, and each item's part of those of the weight and the bias."""

    shape: Shape
    eps: float

    def __post_init__(self) -> None:
        check_sizes("A norm's sizes", *self.shape, least=1)

    operands = property(lambda self: [self.shape, self.shape, self.shape[1:]])
    results = property(lambda self: [self.shape, (self.items, 2, self.shape[1])])
    step = property(lambda self: even_part(self.shape[0], min(max(16, ceil_div(self.shape[0], _PARTS)), _MOST_ROWS)))
    items = property(lambda self: ceil_div(self.shape[0], self.step))
    cost = property(lambda self: 24 * math.prod(self.shape) // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        rows, width = self.shape
        sums = results[1] + item * (2 * width)
        for at, mask in vectors(2 * width):
            sums.store(at, 0.0, mask)
        for row in share(item, self.step, rows):
            gradient, x, result = (array + row * width for array in (*operands[:2], results[0]))
            self._row(gradient, x, operands[2], result, sums)

    def _row(self, gradient: Pointer, x: Pointer, weight: Pointer, result: Pointer, sums: Pointer) -> None:
        width = self.shape[1]
        mean = normalization.row_mean(x, width)
        scale = 1.0 / sqrt(normalization.row_variance(x, width, mean) + self.eps)

        def add(at: Index, mask: Mask | None, totals: list[Vector]) -> list[Vector]:
            given, normalized = gradient.load(at, mask), (x.load(at, mask, mean) - mean) * scale
            sums.store(at, fma(given, normalized, sums.load(at, mask)), mask)
            sums.store(width + at, given + sums.load(width + at, mask), mask)
            scaled = given * weight.load(at, mask)
            return [totals[0] + scaled, fma(scaled, normalized, totals[1])]

        # The input's gradient is the scaled gradient, less its mean and less its projection on the normalized input.
        shift, projection = (lane_sum(total) * (-1 / width) for total in sum_vectors(width, add, [Vector.of(0.0)] * 2))
        for at, mask in vectors(width):
            centred = fma(gradient.load(at, mask), weight.load(at, mask), shift)
            normalized = (x.load(at, mask) - mean) * scale
            result.store(at, fma(normalized, projection, centred) * scale, mask)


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


@dataclass(frozen=True)
class Embedding(TrainingLayer):
    padding_idx: int

    def plain(self, weight: Array, indices: Array) -> Array:
        return embedding(weight, indices, Context(), self.padding_idx)

    forward = plain

    def backward(self, wanted: Wanted, gradient: Array, weight: Array, indices: Array) -> Gradients:
        size = len(weight)
        rows = table_rows(indices, size, Context())
        table = jnp.reshape(launch(Zeros(weight.size, tuple(gradient.shape), cpu=self.cpu), gradient)[0], weight.shape)
        rows = jnp.where(rows == self.padding_idx, size, rows)  # past the end, so that it is dropped
        return [jnp.asarray(table).at[rows].add(gradient, mode="drop"), None]


@dataclass(frozen=True)
class Zeros(Kernel):
    """It has an operand only to wait for. XLA would fill a table at the start of a step, in memory of its own."""

    size: int
    awaited: Shape

    operands = property(lambda self: [self.awaited])
    results = property(lambda self: [(self.size,)])
    items = property(lambda self: stretch_count(self.size, 8 * _STRETCH))
    cost = property(lambda self: 4 * self.size // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for at, mask in vectors(self.size, *stretch(item, self.size, 8 * _STRETCH)):
            results[0].store(at, 0.0, mask)
