"""Convolutions, as products whose rows are windows of the input, with weights of any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.microkernels.bytes import Bytes
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import InPlace, Matrix, Reader
from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.functions import filled, where
from exjax_kernels.native.language.kernel import Kernel, Shape, shape_of, unravel
from exjax_kernels.native.language.values import Index, Int, Pointer
from exjax_kernels.native.layers.convolution_base import ConvolutionLayer
from exjax_kernels.native.layers.geometry import Axis, Geometry, pixel
from exjax_kernels.native.layers.line_convolution import LineConvolution
from exjax_kernels.native.layers.winograd.floats import Winograd
from exjax_kernels.native.layers.winograd.integers import ByteWinograd
from exjax_kernels.native.layers.winograd.patches import suits_winograd
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

FEW_CHANNELS = 8  # below this, a tap is too short to pay for checking its bounds


def convolution_packing(cpu: Cpu, shape: Shape, geometry: Geometry, *, channels_first: bool = False) -> Panels:
    """For a weight (outputs, inputs / groups, *window), and an input of any size.

    With `channels_first` the input is (batch, channels, *space). That suits a first layer, which has few channels.
    """
    return Panels(panel_width(cpu, [shape[0] // geometry.groups]), geometry.groups, channels_first)


class DenseConvolution(ConvolutionLayer):
    """It may have groups. An input of bytes is padded with its zero point."""

    def __call__(self, cpu: Cpu, x: Any) -> jax.Array:
        lines, channels_first = self.by_lines(cpu, x.shape), self.packing.channels_first
        axes = lines.axes
        is_padded = any(axis.is_padded for axis in axes)
        if channels_first and is_padded and lines.applies:
            return launch(lines, x, *self.arrays)[0]
        if (channels_first or x.shape[-1] < FEW_CHANNELS) and is_padded:
            pads = [(axis.low, axis.high, 0) for axis in axes]
            pads = [(0, 0, 0), (0, 0, 0), *pads] if channels_first else [(0, 0, 0), *pads, (0, 0, 0)]
            x = jax.lax.pad(x, x.dtype.type(lines.output.zero_point), pads)
            axes = tuple(axis.after_padding() for axis in axes)
        return launch(self._kernel(cpu, shape_of(x), lines.output, axes), x, *self.arrays)[0]

    def by_lines(self, cpu: Cpu, input: Shape) -> LineConvolution:
        """The convolution line by line. Ask whether that `applies`."""
        shape, geometry, packing, groups = self.shape, self.geometry, self.packing, self.geometry.groups
        channels, space = (input[1], input[2:]) if packing.channels_first else (input[-1], input[1:-1])
        if channels != shape[1] * groups or shape[0] % groups or packing.groups != groups or packing.transposed:
            raise ValueError(f"An input {input} and a weight {shape} in {packing} do not make a convolution {geometry}")
        axes = geometry.axes(space, shape[2:])
        return LineConvolution(tuple(input), self.output(input[0], axes), axes, self.microkernel, packing, cpu=cpu)

    def _kernel(self, cpu: Cpu, input: Shape, output: Output, axes: tuple[Axis, ...]) -> Kernel:
        packing, microkernel = self.packing, self.microkernel
        if suits_winograd(axes, packing.groups) and not packing.channels_first:
            sizes = input, output, axes, packing.width
            if isinstance(microkernel, Bytes):
                winograd: ByteWinograd | Winograd = ByteWinograd(*sizes, microkernel.has_unsigned_weights, cpu=cpu)
            else:
                winograd = Winograd(*sizes, microkernel, cpu=cpu)
            if winograd.pays:
                return winograd
        if packing.channels_first:
            rows: InPlace = Planes(input, axes, packing.groups)
        elif packing.groups == 1 and all(axis == Axis(axis.size, 1) for axis in axes):
            rows = Matrix(input)
        else:
            rows = Windows(input, axes, packing.groups, output.zero_point)
        return Product(*microkernel.parts(cpu, rows, packing.width), (output,), cpu=cpu)


@dataclass(frozen=True)
class Sliding(InPlace):
    """A row for each position of a window. The rows, and each row's taps, are counted along several axes."""

    axes: tuple[Axis, ...]
    groups: int = 1

    @property
    def row_counts(self) -> list[int]:
        return [self.input[0], *(axis.outputs for axis in self.axes)]

    @property
    def count(self) -> int:
        return math.prod(self.row_counts)

    @property
    def tap_counts(self) -> list[int]:
        return [axis.window for axis in self.axes]

    @property
    def taps(self) -> int:
        return math.prod(self.tap_counts)

    @property
    def window(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    def corner(self, row: Index) -> tuple[Index, list[Index]]:
        """The batch item, and where the row's window starts."""
        item, *position = unravel(row, self.row_counts)
        return item, [at * axis.stride - axis.low for at, axis in zip(position, self.axes)]

    def pixel(self, image: Index, position: Sequence[Index]) -> Index:
        return pixel(image, position, [axis.size for axis in self.axes])


@dataclass(frozen=True)
class Windows(Sliding):
    """Of an input (batch, *space, channels). A run is a pixel's channels, or a line of pixels where they adjoin."""

    fill: int = 0  # the padding of bytes

    @property
    def tap_counts(self) -> list[int]:
        *outer, last = self.axes
        adjoin = self.groups == last.dilation == 1 and not last.is_padded
        return [*(axis.window for axis in outer), 1 if adjoin else last.window]

    @property
    def run(self) -> int:
        return self.input[-1] // self.groups * self.axes[-1].window // self.tap_counts[-1]

    def locate(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        channels = self.input[-1]
        corners = [self.corner(top + row) for row in range(height)]
        starts = [x + (self.pixel(*corner) * channels + group * self.run) for corner in corners]

        def read(tap: Index) -> list[Pointer]:
            shifts = [at * axis.dilation for at, axis in zip(unravel(tap, self.tap_counts), self.axes)]
            offset = self.pixel(0, shifts) * channels
            pointers = [start + offset for start in starts]
            for number, (axis, shift) in enumerate(zip(self.axes, shifts)):
                if axis.is_padded:
                    inside = [Int.of(position[number] + shift).within(axis.size) for _, position in corners]
                    padding = filled(self.run, self.fill, x.dtype)
                    pointers = [where(ok, pointer, padding) for ok, pointer in zip(inside, pointers)]
            return pointers

        return read


@dataclass(frozen=True)
class Planes(Sliding):
    """Of an input (batch, channels, *space) that has its padding. A run is one line of the window, in one channel."""

    window = 1  # the depth is in PyTorch's order

    @property
    def tap_counts(self) -> list[int]:
        return [max(1, self.input[1] // self.groups), *(axis.window for axis in self.axes[:-1]), 1]

    @property
    def run(self) -> int:
        return self.axes[-1].window if self.input[1] else 0

    @property
    def spacing(self) -> int:
        return self.axes[-1].dilation

    def locate(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        corners = [self.corner(top + row) for row in range(height)]
        starts = [x + self.pixel(item * self.input[1] + group * self.tap_counts[0], at) for item, at in corners]

        def read(tap: Index) -> list[Pointer]:
            channel, *position = unravel(tap, self.tap_counts)
            offset = self.pixel(channel, [at * axis.dilation for at, axis in zip(position, self.axes)])
            return [start + offset for start in starts]

        return read
