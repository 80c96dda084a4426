"""Max pooling of arrays (batch, height, width, channels), and its gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.functions import larger, smaller, where
from exjax_kernels.native.language.kernel import Kernel, Shape
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import fold_vectors, vectors
from exjax_kernels.native.layers import pooling
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.pooling import max_pool
from exjax_kernels.xla.windows import Sizes, Window, sliding_windows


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
