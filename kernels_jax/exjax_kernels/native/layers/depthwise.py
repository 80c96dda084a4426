"""Depthwise convolution of arrays (batch, *space, channels), in one or two dimensions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Strip, Writer
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.control import branch, fold
from exjax_kernels.native.language.functions import fma, larger, smaller, where, zeros
from exjax_kernels.native.language.kernel import Shape, ceil_div, dtype_of, even_part, shape_of, typed
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import rows_per_item, share, vectors
from exjax_kernels.native.layers.byte_depthwise import MOST_TAPS, ByteDepthwise
from exjax_kernels.native.layers.convolution_base import ConvolutionKernel, ConvolutionLayer
from exjax_kernels.native.layers.geometry import Axis
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

# Where a line of the input starts, from its image and its number there.
Place = Callable[[Int, Int], Pointer]

_MOST_TAPS = 7  # of a row of the window, in registers at once
_MOST_EDGES = 3  # tiles that get their own code


def depthwise_packing(cpu: Cpu, shape: Shape, *, on_bytes: bool = False) -> Panels:
    """For a weight (outputs, 1, *window). Each vector's taps lie together, unless the last vector overlaps another."""
    return Panels(shape[0] if on_bytes or shape[0] % cpu.lanes else cpu.lanes)


class DepthwiseConvolution(ConvolutionLayer):
    """It has a group for each input channel. The input is floats, or bytes if `finish` has a scaling."""

    def __call__(self, cpu: Cpu, x: Array) -> Array:
        kernel = self.kernel(cpu, shape_of(x))
        if kernel.channels != x.shape[-1]:
            x = jnp.repeat(x, kernel.channels // x.shape[-1], -1)
        return launch(kernel, x, *self.arrays)[0]

    def kernel(self, cpu: Cpu, input: Shape) -> Depthwise | ByteDepthwise:
        """It takes an input in which each channel is repeated for each of its outputs."""
        shape, geometry = self.shape, self.geometry
        channels, axes = input[-1], geometry.axes(input[1:-1], shape[2:])
        is_served = math.prod(shape[2:]) <= MOST_TAPS if self.finish.scaling else len(axes) in (1, 2)
        if not is_served or (shape[1], geometry.groups) != (1, channels) or shape[0] % channels:
            raise ValueError(f"An input {input} and a weight {shape} do not make a depthwise convolution {geometry}")
        repeated, output = (*input[:-1], shape[0]), self.output(input[0], axes)
        if self.finish.scaling:
            return ByteDepthwise(typed(repeated, dtype_of(input)), output, axes, cpu=cpu)
        if self.packing != depthwise_packing(cpu, shape):
            raise ValueError(f"A depthwise convolution cannot read a weight {shape} in {self.packing}")
        return Depthwise(repeated, output, axes, self.microkernel, self.packing.width, cpu=cpu)


@dataclass(frozen=True)
class Depthwise(ConvolutionKernel):
    """A tile is neighbouring outputs of one row, for one vector of channels.

    It holds a row of taps in registers, so it loads each input once for all the outputs that use it.
    """

    microkernel: Microkernel
    panel: int

    @property
    def down(self) -> Axis:
        return self.axes[0] if len(self.axes) == 2 else Axis(1, 1)

    @property
    def across(self) -> Axis:
        return self.axes[-1]

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def weights(self) -> Packed | Unpacked:
        return self.microkernel.float_weights(self.panel, self.taps, window=1)

    @property
    def held(self) -> int:
        """The taps in registers. A wider window takes several turns."""
        return even_part(self.across.window, _MOST_TAPS)

    @property
    def width(self) -> int:
        """A tile's outputs, which share the registers with the taps and one input. Eight sums hide an FMA's latency."""
        return even_part(self.across.outputs, min(8, self.cpu.registers - self.held - 1))

    @property
    def tiles_in_row(self) -> int:
        return ceil_div(self.across.outputs, self.width)

    @property
    def tiles(self) -> int:
        return self.input[0] * self.down.outputs * self.tiles_in_row

    @property
    def step(self) -> int:
        return rows_per_item(self.cpu, self.tiles, self.width * self.channels)

    @property
    def items(self) -> int:
        return ceil_div(self.tiles, self.step)

    @property
    def cost(self) -> int:
        each = 2 * self.taps + 8 * len(self.output.epilogue.steps)
        return self.tiles * self.width * ceil_div(self.channels, self.cpu.lanes) * each

    @functools.cached_property
    def inner(self) -> range:
        """The tiles of a row that touch no padding."""
        axis = self.across
        first = min(ceil_div(max(axis.low, 0), axis.stride * self.width), self.tiles_in_row)
        inside = min((axis.low + axis.size - axis.span) // axis.stride + 1, axis.outputs)
        return range(first, max(first, inside // self.width))

    def left(self, tile: Index) -> Index:
        """A tile's first output. The last tile overlaps the one before it, and stores the same values again."""
        return smaller(tile * self.width, self.across.outputs - self.width)

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(unpacked=self.weights.scratch(self.panels))

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        def place(image: Int, y: Int) -> Pointer:
            return operands[0] + (image * self.down.size + y) * (self.across.size * self.channels)

        weights, writer = self.held_panels(operands, scratch), self.writer(operands, results[0])
        for number in share(item, self.step, self.tiles):
            self.write(number // self.tiles_in_row, number % self.tiles_in_row, place, weights, writer)

    def write(self, row: Int, tile: Int, place: Place, weight: Pointer, writer: Writer) -> None:
        """One tile. `row` counts through all the images."""
        down, across, channels = self.down, self.across, self.channels
        image, top, left = row // down.outputs, row % down.outputs * down.stride - down.low, self.left(tile)
        corner = (left * across.stride - across.low) * channels
        first, stop = ((larger(edge - top, 0) + down.dilation - 1) // down.dilation for edge in (0, down.size))
        inside = first, smaller(stop, down.window)  # the window's rows that are not padding
        for channel, mask in vectors(channels):

            def x(i: Int, offset: Index = corner + channel) -> Pointer:
                return place(image, top + i * down.dilation) + offset

            weights = weight + (channel if self.panel == channels else channel * self.taps)
            strip = Strip(writer, channel, [mask], adds_bias=False)  # the sums start from it, which saves a step
            (bias,) = strip.biases[0] or [Vector.of(0.0)]
            sums = self._by_edge(tile, functools.partial(self._window, x, weights, bias, mask, inside))
            strip.write_rows(row * across.outputs + left, [[total] for total in sums])

    def _by_edge(self, tile: Int, write: Callable[[Index | None], list[Vector]]) -> list[Vector]:
        """Calls `write` with the first output of a tile that may touch padding, and with None for one that does not.

        A few edges each get their own code, which leaves the padding out. Otherwise loads are checked as they run.
        """
        edges = [range(self.inner.start), range(self.inner.stop, self.tiles_in_row)]
        if self.held < self.across.window or sum(map(len, edges)) > _MOST_EDGES:
            return write(self.left(tile))

        def choose(edge: int | None, *others: int | None) -> list[Vector]:
            if edge is None:
                return write(None)
            return branch(
                tile.equals(edge) if others else True, lambda: write(self.left(edge)), lambda: choose(*others)
            )

        return choose(*edges[0], *edges[1], *[None] * bool(self.inner))

    def _window(
        self,
        x: Callable[[Int], Pointer],
        weights: Pointer,
        bias: Vector,
        mask: Mask | None,
        rows: tuple[Int, Int],
        left: Index | None,
    ) -> list[Vector]:
        start = None if left is None else left * self.across.stride - self.across.low

        def add_row(i: Int, sums: list[Vector]) -> list[Vector]:
            return self._row(x(i), weights + i * (self.across.window * self.panel), start, mask, sums)

        return fold(*rows, add_row, [bias] * self.width)

    def _row(
        self, x: Pointer, taps: Pointer, start: Index | None, mask: Mask | None, sums: list[Vector]
    ) -> list[Vector]:
        """Adds one row of the window. `start` is the column that `x` is at, if any of the tile's may be padding."""
        axis = self.across

        def load(column: Index) -> Vector | None:
            address = x + column * self.channels
            if start is None:
                return address.load(0, mask)
            if isinstance(at := start + column, int):
                return address.load(0, mask) if 0 <= at < axis.size else None
            return where(at.within(axis.size), address, zeros(self.cpu.lanes)).load(0, mask)

        def turn(first: Index, count: int, sums: list[Vector]) -> list[Vector]:
            sums, held = list(sums), [taps.load((first + k) * self.panel, mask) for k in range(count)]
            uses = sorted((j * axis.stride + k * axis.dilation, j, k) for j in range(len(sums)) for k in range(count))
            for offset, group in itertools.groupby(uses, lambda use: use[0]):
                if (value := load(first * axis.dilation + offset)) is not None:
                    for _, j, k in group:
                        sums[j] = fma(value, held[k], sums[j])
            return sums

        whole = axis.window - axis.window % self.held
        if whole == self.held:
            sums = turn(0, self.held, sums)
        else:
            sums = fold(0, whole, lambda first, sums: turn(first, self.held, sums), sums, self.held)
        return turn(whole, axis.window - whole, sums)
