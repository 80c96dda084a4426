"""Layer, RMS and group norm, and softmax."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.native.gemm.store import Finish, Output
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.functions import exp, fma, lane_sum, larger, smaller, sqrt, where
from exjax_kernels.native.language.kernel import Kernel, Shape, check_sizes
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import cascade, reduce_row, share, sum_vectors, vectors
from exjax_kernels.native.layers.layer_kernel import RowKernel
from exjax_kernels.native.layers.pooling import ChannelSums
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

# Where a softmax's running maximum starts. It is finite, so a row of -inf has weights of zero.
LOWEST_MAXIMUM = float(np.finfo(np.float32).min)


def row_norm(
    cpu: Cpu, x: Array, weight: Array | None, bias: Array | None, eps: float, axes: int = 1, *, centred: bool = True
) -> Array:
    """Layer norm, or RMS norm if not `centred`. Over the last `axes` axes, whose shape the weight and the bias have."""
    check_sizes("A norm's axes", axes, most=x.ndim)
    shape = math.prod(x.shape[: x.ndim - axes]), math.prod(x.shape[x.ndim - axes :])
    kernel = RowNorm(shape, Output(shape), centred, weight is not None, bias is not None, float(eps), cpu=cpu)
    parameters = [array.ravel() for array in (weight, bias) if array is not None]
    return launch(kernel, x.reshape(shape), *parameters)[0].reshape(x.shape)


class GroupNorm(NamedTuple):
    """Of (batch, *space, channels)."""

    groups: int
    weight: Any
    bias: Any
    eps: float
    finish: Finish = Finish()

    def __call__(self, cpu: Cpu, x: Array) -> Array:
        channels = x.shape[-1]
        check_sizes("A norm's groups", self.groups, least=1)
        if channels % self.groups:
            raise ValueError(f"{channels} channels do not make {self.groups} groups")
        if not x.size:
            return jnp.zeros(x.shape, np.float32)
        weight = jnp.ones(channels, np.float32) if self.weight is None else self.weight
        bias = jnp.zeros(channels, np.float32) if self.bias is None else self.bias
        sums = ChannelSums.in_parts(cpu, x.shape, moments=True)
        mean, scale = launch(GroupStatistics(sums, self.groups, float(self.eps), cpu=cpu), *launch(sums, x), weight)
        kernel = ChannelNorm(tuple(x.shape), self.finish.output(x.shape), cpu=cpu)
        return launch(kernel, x, mean, scale, bias, *self.finish.arrays)[0]


def softmax(cpu: Cpu, x: Array, *, safe: bool = False) -> Array:
    """Over the last axis. With `safe`, a row that is all -inf gives zeros, not NaN."""
    return launch(Softmax(x.shape, Output(x.shape), safe, cpu=cpu), x)[0]


@dataclass(frozen=True)
class RowNorm(RowKernel):
    """The mean comes before the variance, since E[x²] − E[x]² cancels when the mean is large."""

    centred: bool
    has_weight: bool
    has_bias: bool
    eps: float

    @property
    def parameters(self) -> Sequence[Shape]:
        return [(self.width,)] * (self.has_weight + self.has_bias)

    @property
    def cost(self) -> int:
        return 2 * super().cost

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        writer = self.writer(operands, results[0])
        for row in share(item, self.step, self.rows):
            x = operands[0] + row * self.width
            mean = row_mean(x, self.width) if self.centred else Vector.of(0.0)
            scale = 1.0 / sqrt(row_variance(x, self.width, mean) + self.eps)
            for at, mask in vectors(self.width):
                y = (x.load(at, mask) - mean) * scale
                y = y * operands[1].load(at, mask) if self.has_weight else y
                y = y + operands[1 + self.has_weight].load(at, mask) if self.has_bias else y
                writer.write(row, at, mask, y)


def row_mean(x: Pointer, size: int) -> Vector:
    origin = x.splat()  # distances from a typical value add up with less rounding
    total = reduce_row(size, lambda at, mask, total: total + (x.load(at, mask, origin) - origin), operator.add, 0.0)
    return fma(total, 1 / size, origin)


def row_variance(x: Pointer, size: int, mean: Vector) -> Vector:
    def add(at: Index, mask: Mask | None, total: Vector) -> Vector:
        distance = x.load(at, mask, mean) - mean
        return fma(distance, distance, total)

    return reduce_row(size, add, operator.add, 0.0) * (1 / size)


@dataclass(frozen=True)
class GroupStatistics(Kernel):
    """From the moments of parts of channels, and the weight: each batch item's mean and scale for each channel.

    A whole's variance is that within its parts plus that between them, so nothing cancels.
    """

    sums: ChannelSums
    groups: int
    eps: float

    @property
    def channels(self) -> int:
        return self.sums.shape[-1]

    @property
    def operands(self) -> Sequence[Shape]:
        return [*self.sums.results, (self.channels,)]

    @property
    def results(self) -> Sequence[Shape]:
        return [(self.items, self.channels)] * 2

    @property
    def items(self) -> int:
        return self.sums.shape[0]

    @property
    def cost(self) -> int:
        return self.items * (8 * self.sums.parts * self.channels // self.cpu.lanes + 60 * self.groups)

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(means=self.channels, variances=self.channels)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        means, variances, size = scratch.means, scratch.variances, self.channels // self.groups
        for at, mask in vectors(self.channels):
            first = item * (self.sums.parts * self.channels) + at
            for target, moment in zip((means, variances), self._merge(operands[0] + first, operands[1] + first, mask)):
                target.store(at, moment, mask)
        for group in loop(0, self.channels, size):
            mean = row_mean(means + group, size)
            variance = row_mean(variances + group, size) + row_variance(means + group, size, mean)
            scale = 1.0 / sqrt(variance + self.eps)
            for at, mask in vectors(size):
                for result, vector in zip(results, [mean, scale * operands[2].load(group + at, mask)]):
                    result.store(item * self.channels + group + at, vector, mask)

    def _merge(self, means: Pointer, variances: Pointer, mask: Mask | None) -> tuple[Vector, Vector]:
        sums, origin = self.sums, means.load(0, mask)

        def average(value: Callable[[Int], Vector]) -> Vector:
            def add(part: Int, total: Vector) -> Vector:
                count = smaller(sums.positions - part * sums.step, sums.step)
                return fma(value(part * self.channels), Vector.of(count), total)

            return cascade(0, sums.parts, add, 0.0, 1, sums.parts) * (1 / sums.positions)

        def spread(at: Int) -> Vector:
            distance = means.load(at, mask) - mean
            return fma(distance, distance, variances.load(at, mask))

        mean = origin + average(lambda at: means.load(at, mask) - origin)
        return mean, average(spread)


@dataclass(frozen=True)
class ChannelNorm(RowKernel):
    """(x − mean) · scale + bias, with a mean and a scale for each batch item and channel."""

    @property
    def parameters(self) -> Sequence[Shape]:
        return [(self.input[0], self.width), (self.input[0], self.width), (self.width,)]

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        writer, (x, means, scales, biases) = self.writer(operands, results[0]), operands[:4]
        for row in share(item, self.step, self.rows):
            sample = row // (self.rows // self.input[0]) * self.width
            for at, mask in vectors(self.width):
                centred = x.load(row * self.width + at, mask) - means.load(sample + at, mask)
                writer.write(row, at, mask, fma(centred, scales.load(sample + at, mask), biases.load(at, mask)))


@dataclass(frozen=True)
class Softmax(RowKernel):
    safe: bool

    @property
    def cost(self) -> int:
        return 3 * super().cost

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(weights=self.width + self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for row in share(item, self.step, self.rows):
            self._row(operands[0] + row * self.width, scratch.weights, results[0] + row * self.width)

    def _row(self, x: Pointer, weights: Pointer, result: Pointer) -> None:
        def raise_maximum(at: Index, mask: Mask | None, maximum: Vector) -> Vector:
            return larger(x.load(at, mask, LOWEST_MAXIMUM), maximum)  # it passes over a NaN, which reaches the total

        maximum = reduce_row(self.width, raise_maximum, larger, LOWEST_MAXIMUM)

        def weigh(at: Index, mask: Mask | None, total: Vector) -> Vector:
            weights[at] = weight = exp(x.load(at, mask, -np.inf) - maximum)
            return total + weight

        factor = inverse_total(lane_sum(sum_vectors(self.width, weigh, 0.0)), self.safe)
        for at, mask in vectors(self.width):
            result.store(at, weights[at] * factor, mask)


def inverse_total(total: Vector, safe: bool) -> Vector:
    """What a softmax's weights are multiplied by. A row of -inf then gives zeros if `safe`, and otherwise NaN."""
    return 1.0 / (where(total.equals(0.0), 1.0, total) if safe else total)
