"""Pooling of arrays (batch, *space, channels)."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.language.control import fold
from exjax_kernels.native.language.functions import fma, larger, maximum, smaller
from exjax_kernels.native.language.kernel import (
    Kernel,
    Shape,
    ceil_div,
    check_sizes,
    even_part,
    shape_of,
    typed,
)
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import CHAINS, bundles, cascade, rows_per_item, share
from exjax_kernels.native.layers.layer_kernel import RowKernel
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.windows import Sizes, Window, sliding_windows

Span = tuple[Int, Int, int]  # the start, the stop and the step of a window along one axis, in elements

_PART = 128  # positions that are summed at a time: few enough to round little, and to stay in the cache


def max_pool(cpu: Cpu, x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> Array:
    """With PyTorch's arguments. A NaN wins."""
    windows = _windows(x, size, stride, padding, dilation, ceil_mode)
    return launch(Pool(shape_of(x), _pooled(x, windows), windows, cpu=cpu), x)[0]


def avg_pool(
    cpu: Cpu,
    x: Array,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Array:
    """With PyTorch's arguments."""
    if divisor_override is not None:
        check_sizes("A pool's divisor", divisor_override, least=-(2**63), most=2**63 - 1)
    windows = _windows(x, size, stride, padding, (1,), ceil_mode)
    kernel = Pool(tuple(x.shape), _pooled(x, windows), windows, True, count_include_pad, divisor_override, cpu=cpu)
    return launch(kernel, x)[0]


def spatial_mean(cpu: Cpu, x: Array) -> Array:
    """(batch, channels): the mean over all positions."""
    if not x.size:
        return jnp.full((len(x), x.shape[-1]), np.nan, np.float32)
    return spatial_sum(cpu, x, 1 / math.prod(x.shape[1:-1]))


def spatial_sum(cpu: Cpu, x: Array, factor: float = 1.0) -> Array:
    """In float32, also of bytes."""
    sums = launch(ChannelSums.in_parts(cpu, shape_of(x), factor), x)[0]
    if (parts := sums.shape[1]) > 1:
        sums = launch(ChannelSums(sums.shape, parts, cpu=cpu), sums)[0]
    return sums.reshape(len(x), x.shape[-1])


def _windows(x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> tuple[Window, ...]:
    check_sizes("A pool's window, stride and dilation", *size, *stride, *dilation, least=1)
    check_sizes("A pool's padding", *padding)
    windows = sliding_windows(x.shape, tuple(range(1, x.ndim - 1)), size, stride, padding, dilation, ceil)
    if len(windows) != x.ndim - 2 or any(window.count < 0 for window in windows):
        raise ValueError(f"Windows {size} do not fit an input {x.shape}")
    return tuple(windows)


def _pooled(x: Array, windows: Sequence[Window]) -> Output:
    return Output(typed((len(x), *(window.count for window in windows), x.shape[-1]), x.dtype))


@dataclass(frozen=True)
class Pool(RowKernel):
    """A maximum or an average. Each window is cut to the input, so padding is never read."""

    windows: tuple[Window, ...]
    is_average: bool = False
    counts_padding: bool = False
    divisor: int | None = None

    @property
    def floats_per_pixel(self) -> int:
        return self.width * math.prod(window.size for window in self.windows)

    @property
    def step(self) -> int:
        return rows_per_item(self.cpu, self.rows, self.floats_per_pixel // CHAINS)

    @property
    def cost(self) -> int:
        return 4 * self.rows * ceil_div(self.floats_per_pixel, self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for pixel in share(item, self.step, self.rows):
            image, spans, count = self._locate(pixel)
            x, factor = operands[0] + image, 1.0 / Vector.of(self.divisor or count)
            for columns, mask in bundles(self.width, 2 * CHAINS if self.cpu.registers >= 32 else CHAINS):
                pooled = self._reduce(x, spans, columns, mask, [0.0 if self.is_average else -np.inf] * len(columns))
                for at, vector in zip(columns, pooled):
                    results[0].store(pixel * self.width + at, vector * factor if self.is_average else vector, mask)

    def _locate(self, pixel: Int) -> tuple[Int, list[Span], Int]:
        """Of one output: where its image starts, its window along each axis, and the inputs that an average counts."""
        rest, stride, count, spans = pixel, self.width, Int.of(1), list[Span]()
        for window in reversed(self.windows):
            rest, position = rest // window.count, rest % window.count
            start = position * window.stride - window.padding
            end = start + (window.size - 1) * window.dilation + 1
            taps_on_padding = (larger(-start, 0) + window.dilation - 1) // window.dilation
            first, stop = start + taps_on_padding * window.dilation, smaller(end, window.length)
            count *= smaller(end, window.length + window.padding) - start if self.counts_padding else stop - first
            spans.insert(0, (first * stride, stop * stride, window.dilation * max(stride, 1)))
            stride *= window.length
        return rest * stride, spans, count

    def _reduce(
        self, x: Pointer, spans: list[Span], columns: list[Index], mask: Mask | None, so_far: list
    ) -> list[Vector]:
        if not spans:
            combine: Callable[[Vector, Vector], Vector] = operator.add if self.is_average else maximum
            return [combine(x.load(at, mask), vector) for at, vector in zip(columns, so_far)]
        (start, stop, step), *inner = spans

        def add(at: Int, so_far: list[Vector]) -> list[Vector]:
            return self._reduce(x + at, inner, columns, mask, so_far)

        if not self.is_average or math.prod(window.size for window in self.windows) <= _PART:
            return fold(start, stop, add, so_far, step)
        sums = cascade(start, stop, add, [0.0] * len(columns), step, self.windows[-len(spans)].size)
        return list(map(operator.add, sums, so_far))


@dataclass(frozen=True)
class ChannelSums(Kernel):
    """Splits the positions into parts of `step`, and gives (batch, parts, channels): each one's sum times `factor`.

    With `moments` it gives each part's mean and its variance instead.
    """

    shape: Shape
    step: int
    factor: float = 1.0
    moments: bool = False

    @staticmethod
    def in_parts(cpu: Cpu, shape: Shape, factor: float = 1.0, moments: bool = False) -> "ChannelSums":
        """The parts decide the rounding, so they do not depend on the threads."""
        return ChannelSums(shape, even_part(math.prod(shape[1:-1]), _PART), factor, moments, cpu=cpu)

    @property
    def positions(self) -> int:
        return math.prod(self.shape[1:-1])

    @property
    def parts(self) -> int:
        return ceil_div(self.positions, self.step)

    @property
    def operands(self) -> Sequence[Shape]:
        return [self.shape]

    @property
    def results(self) -> Sequence[Shape]:
        return [(self.shape[0], self.parts, self.shape[-1])] * (1 + self.moments)

    @property
    def items(self) -> int:
        return self.shape[0] * self.parts

    @property
    def cost(self) -> int:
        return 4 * math.prod(self.shape) // self.cpu.lanes

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        channels, first = self.shape[-1], item % self.parts * self.step
        x = operands[0] + (item // self.parts * self.positions + first) * channels
        count = smaller(self.positions - first, self.step)
        for columns, mask in bundles(channels, CHAINS if self.moments else 2 * CHAINS):
            statistics = (self._moments if self.moments else self._sums)([x + at for at in columns], mask, count)
            for result, row in zip(results, statistics):
                for at, vector in zip(columns, row):
                    result.store(item * channels + at, vector, mask)

    def _sums(self, columns: list[Pointer], mask: Mask | None, count: Int) -> list[list[Vector]]:
        def add(row: Int, sums: list[Vector]) -> list[Vector]:
            return [total + column.load(row * self.shape[-1], mask) for column, total in zip(columns, sums)]

        return [[total * self.factor for total in cascade(0, count, add, [0.0] * len(columns), 1, self.step)]]

    def _moments(self, columns: list[Pointer], mask: Mask | None, count: Int) -> list[list[Vector]]:
        """In one pass. Distances are from the part's first value, so little cancels however large the mean is."""
        origins = [column.load(0, mask) for column in columns]

        def add(row: Int, carried: list[list[Vector]]) -> list[list[Vector]]:
            gaps = [column.load(row * self.shape[-1], mask) - origin for column, origin in zip(columns, origins)]
            return [list(map(operator.add, gaps, carried[0])), list(map(fma, gaps, gaps, carried[1]))]

        factor, totals = 1.0 / Vector.of(count), fold(0, count, add, [[0.0] * len(columns)] * 2)
        means, squares = ([total * factor for total in row] for row in totals)
        variances = [larger(0.0, fma(-mean, mean, square)) for mean, square in zip(means, squares)]
        return [list(map(operator.add, origins, means)), variances]
