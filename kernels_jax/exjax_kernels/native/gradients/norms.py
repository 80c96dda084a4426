"""Layer norm, and batch norm in training, with their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.control import fold
from exjax_kernels.native.language.functions import fma, lane_sum, smaller, sqrt
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, check_sizes, even_part
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import CHAINS, bundles, share, sum_vectors, vectors
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.normalization import batch_norm, layer_norm

_PARTS = 32  # of a layer norm's rows, whatever the threads, so that sums have the same bits
_MOST_ROWS = 512  # of such a part, which are added one by one
_BATCH_ROWS = 128  # of a batch norm, that are summed at a time: few enough to round little, and to stay in the cache


@dataclass(frozen=True)
class LayerNorm(TrainingLayer):
    """Over the last axis of (rows, width)."""

    eps: float

    def plain(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return layer_norm(x, x.shape[1:], weight, bias, self.eps)

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return normalization.row_norm(self.cpu, x, weight, bias, self.eps)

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
class Moments(TrainingLayer):
    """Each channel's mean, and its variance. XLA merges the calls that have one input."""

    def plain(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        return jnp.stack([rows.mean(0), rows.var(0)])

    def forward(self, x: Array) -> Array:
        rows = x.reshape(1, -1, x.shape[-1])
        kernel = pooling.ChannelSums.in_parts(self.cpu, rows.shape, moments=True)
        (means,), (variances,) = launch(kernel, rows)
        shares = np.diff([*range(0, kernel.positions, kernel.step), kernel.positions])[:, None] / kernel.positions
        shares = shares.astype(np.float32)
        mean = means[0] + (shares * (means - means[0])).sum(0)
        return jnp.stack([mean, (shares * (variances + jnp.square(means - mean))).sum(0)])

    def backward(self, wanted: Wanted, gradient: Array, x: Array) -> Gradients:
        return [None]


@dataclass(frozen=True)
class BatchNorm(TrainingLayer):
    """Of (batch, *space, channels). Only the sums are native, so that XLA can fuse the rest."""

    eps: float

    def plain(self, x: Array, weight: Array, bias: Array) -> Array:
        return batch_norm(x, weight, bias, None, None, True, 0.0, self.eps, channel_axis=-1)

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        mean, variance = Moments(self.cpu).forward(x)
        return (x - mean) * (weight * lax.rsqrt(variance + self.eps)) + bias

    def backward(self, wanted: Wanted, gradient: Array, x: Array, weight: Array, bias: Array) -> Gradients:
        mean, variance = Moments(self.cpu).forward(x)
        scale, rows = lax.rsqrt(variance + self.eps), math.prod(x.shape[:-1])
        kernel = CentredSums((rows, x.shape[-1]), cpu=self.cpu)
        (parts,) = launch(kernel, gradient.reshape(kernel.shape), x.reshape(kernel.shape), mean)
        for_bias, products = parts.sum(0)
        projection = products * scale * scale / rows
        for_x = (gradient - for_bias / rows - (x - mean) * projection) * (weight * scale)
        return [for_x, products * scale, for_bias]


@dataclass(frozen=True)
class CentredSums(Kernel):
    """For each part of the rows: the sums of a gradient's columns, and of their products with `x - mean`."""

    shape: Shape

    def __post_init__(self) -> None:
        check_sizes("A norm's sizes", *self.shape, least=1)

    operands = property(lambda self: [self.shape, self.shape, self.shape[1:]])
    results = property(lambda self: [(self.items, 2, self.shape[1])])
    step = property(lambda self: even_part(self.shape[0], _BATCH_ROWS))
    items = property(lambda self: ceil_div(self.shape[0], self.step))
    cost = property(lambda self: 6 * math.prod(self.shape) // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for columns, mask in bundles(self.shape[1], CHAINS):
            for at, sums in zip(columns, self._sums(item, operands, columns, mask)):
                for number, total in enumerate(sums):
                    results[0].store((2 * item + number) * self.shape[1] + at, total, mask)

    def _sums(self, item: Int, operands: Sequence[Pointer], columns: list[Index], mask: Mask | None) -> Any:
        (rows, channels), means = self.shape, [operands[2].load(at, mask) for at in columns]

        def add(row: Int, sums: list[list[Vector]]) -> list[list[Vector]]:
            given, xs = ([array.load(row * channels + at, mask) for at in columns] for array in operands[:2])
            return [[a + g, fma(g, x - mean, b)] for g, x, mean, (a, b) in zip(given, xs, means, sums)]

        return fold(item * self.step, smaller((item + 1) * self.step, rows), add, [[0.0, 0.0]] * len(columns))
