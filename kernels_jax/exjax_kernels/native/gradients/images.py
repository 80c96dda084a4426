"""Batch norm in training, and max pooling, of arrays (batch, *space, channels)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.functions import fma, larger, smaller, where
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div, check_sizes
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.sweeps import CHAINS, bundles, even_step, fold_vectors, vectors
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.layers import pooling
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.normalization import batch_norm
from exjax_kernels.xla.nn.pooling import max_pool
from exjax_kernels.xla.windows import Sizes, Window, sliding_windows

_PART = 128  # rows that are summed at a time: few enough to round little, and to stay in the cache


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
    """Only the sums are native, so that XLA can fuse the rest with its neighbours."""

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
    step = property(lambda self: even_step(self.shape[0], _PART))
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


@dataclass(frozen=True)
class MaxPool(TrainingLayer):
    """In 2-D, without dilation."""

    size: Sizes
    stride: Sizes
    padding: Sizes
    ceil_mode: bool

    def plain(self, x: Array) -> Array:
        return max_pool(x, self.size, self.stride, self.padding, (1,), self.ceil_mode, channel_axis=-1)

    def forward(self, x: Array) -> Array:
        return pooling.max_pool(self.cpu, x, self.size, self.stride, self.padding, (1,), self.ceil_mode)

    def backward(self, wanted: Wanted, gradient: Array, x: Array) -> Gradients:
        windows = sliding_windows(x.shape, (1, 2), self.size, self.stride, self.padding, (1,), self.ceil_mode)
        return launch(MaxPoolGradient(tuple(x.shape), tuple(windows), cpu=self.cpu), gradient, x)


@dataclass(frozen=True)
class MaxPoolGradient(Kernel):
    """An item is an image. As in PyTorch, a window's gradient goes to the first of equal maxima, or the last NaN."""

    shape: Shape
    windows: tuple[Window, ...]

    pooled = property(lambda self: (self.shape[0], *(window.count for window in self.windows), self.shape[3]))
    operands = property(lambda self: [self.pooled, self.shape])
    results = property(lambda self: [self.shape])
    items = property(lambda self: self.shape[0])
    cost = property(lambda self: 16 * math.prod(self.shape) // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        (down, across), size, channels = self.windows, math.prod(self.shape[1:]), self.shape[3]
        x, result = operands[1] + item * size, results[0] + item * size
        for at, mask in vectors(size):
            result.store(at, 0.0, mask)
        for row in loop(0, down.count):
            for column in loop(0, across.count):
                gradient = operands[0] + ((item * down.count + row) * across.count + column) * channels
                self._window(gradient, x, result, _span(down, row), _span(across, column))

    def _window(
        self, gradient: Pointer, x: Pointer, result: Pointer, rows: tuple[Int, Int], columns: tuple[Int, Int]
    ) -> None:
        width, channels = self.shape[2:]

        def over_taps(body: Callable[[Int, Any], Any], initial: Any) -> Any:
            def line(row: Int, carried: Any) -> Any:
                return fold(*columns, lambda column, carried: body((row * width + column) * channels, carried), carried)

            return fold(*rows, line, initial)

        def spread(at: Index, mask: Mask | None, _: None) -> None:
            def compare(offset: Int, carried: list[Vector]) -> list[Vector]:
                (best, winner, tap), value = carried, x.load(offset + at, mask)
                wins = (value > best) | value.is_nan()
                return [where(wins, value, best), where(wins, tap, winner), tap + 1.0]

            def add(offset: Int, tap: Vector) -> Vector:
                result.store(offset + at, result.load(offset + at, mask) + where(tap.equals(winner), given, 0.0), mask)
                return tap + 1.0

            winner, given = over_taps(compare, [-math.inf, 0.0, 0.0])[1], gradient.load(at, mask)
            over_taps(add, 0.0)

        fold_vectors(channels, spread, None)


def _span(window: Window, number: Int) -> tuple[Int, Int]:
    start = number * window.stride - window.padding
    return larger(start, 0), smaller(start + window.size, window.length)
