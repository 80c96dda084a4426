"""A dense 2-D convolution. Its value and its input's gradient come from the kernels of inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.native.gemm.item import Item, Slice
from exjax_kernels.native.gemm.operands import PackedOnUse
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.gradients.linear import weight_gradient
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import smaller
from exjax_kernels.native.language.kernel import Shape, ceil_div, round_up, unravel
from exjax_kernels.native.language.values import Pointer
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.geometry import Axis, Geometry, pixel
from exjax_kernels.native.layers.transposed import TransposedConvolution, transposed_packing
from exjax_kernels.native.runtime.cpu import Cpu


@dataclass(frozen=True)
class Convolution(TrainingLayer):
    """Of (batch, height, width, channels), with a weight as PyTorch holds it."""

    geometry: Geometry

    def plain(self, x: Array, weight: Array, bias: Array | None) -> Array:
        geometry, layout = self.geometry, ("NHWC", "HWIO", "NHWC")
        sizes = geometry.stride, geometry.padding, None, geometry.dilation
        total = lax.conv_general_dilated(x, weight.transpose(2, 3, 1, 0), *sizes, layout, precision="highest")
        return total if bias is None else total + bias

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return _convolve(self.cpu, x, weight, bias, self.geometry)

    def backward(self, wanted: Wanted, gradient: Array, x: Array, weight: Array, bias: Array | None) -> Gradients:
        axes = self.geometry.axes(x.shape[1:3], weight.shape[2:])
        for_x = self._for_input(gradient, weight, axes) if wanted[0] else None
        return [for_x, _for_weight(self.cpu, gradient, x, axes, for_x) if wanted[1] else None, gradient.sum((0, 1, 2))]

    def _for_input(self, gradient: Array, weight: Array, axes: tuple[Axis, ...]) -> Array:
        if all(axis.stride == 1 and max(axis.low, axis.high) < axis.span for axis in axes):  # Winograd's may serve
            padding = tuple((axis.span - 1 - axis.low, axis.span - 1 - axis.high) for axis in axes)
            mirrored = weight[:, :, ::-1, ::-1].swapaxes(0, 1)
            return _convolve(self.cpu, gradient, mirrored, None, Geometry((1, 1), padding, self.geometry.dilation))
        packing = transposed_packing(self.cpu, weight.shape, self.geometry)
        unread = tuple((axis.low + axis.size + axis.high - axis.span) % axis.stride for axis in axes)
        packed, geometry = packing.pack(jnp.asarray(weight)), replace(self.geometry, output_padding=unread)
        return TransposedConvolution(packed, Finish(), weight.shape, geometry, packing)(self.cpu, gradient)


def _convolve(cpu: Cpu, x: Array, weight: Array, bias: Array | None, geometry: Geometry) -> Array:
    packing = convolution_packing(cpu, weight.shape, geometry)
    return DenseConvolution(packing.pack(weight), Finish((bias,)), weight.shape, geometry, packing)(cpu, x)


def _for_weight(cpu: Cpu, gradient: Array, x: Array, axes: tuple[Axis, ...], for_x: Array | None) -> Array:
    """The product of the transposed gradient and the input's windows."""
    (down, across), channels = axes, x.shape[-1]
    pixels = across.window if across.dilation == 1 else 1
    run = round_up(pixels * channels, cpu.lanes)
    beyond = ceil_div(run, channels) - pixels
    padded = jnp.pad(x, [(0, 0), (down.low, down.high), (across.low, across.high + beyond), (0, 0)])
    runs, outputs = across.window // pixels, gradient.shape[-1]
    depth, columns = math.prod(gradient.shape[:-1]), down.window * runs * run
    windows = _Windows(panel_width(cpu, [columns]), depth, columns, tuple(padded.shape), axes, runs, run)
    sums = weight_gradient(cpu, gradient.reshape(-1, outputs), padded, for_x, windows)
    by_tap = sums.reshape(outputs, -1, run)[..., : pixels * channels]
    return by_tap.reshape(outputs, down.window, across.window, channels).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class _Windows(PackedOnUse):
    """A line for each window of an input that has its padding. Each row of a window is `runs` runs of whole vectors."""

    array: Shape
    axes: tuple[Axis, ...]
    runs: int
    run: int

    def operands(self, groups: int, panels: int) -> list[Shape]:
        return [self.array]

    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        (down, across), (batch, *space, channels), lanes = self.axes, self.array, module().cpu.lanes
        for panel in loop(0, item.panels):
            offsets = []
            for start in range(0, self.width, lanes):
                column = smaller((item.first_panel + panel) * self.width + start, self.columns - lanes)
                row, run, at = unravel(column, [down.window, self.runs, self.run])
                offsets.append(pixel(0, [row * down.dilation, run * across.dilation], space) * channels + at)
            for step in loop(0, part.length):
                image, top, left = unravel(part.start + step, [batch, down.outputs, across.outputs])
                corner = arrays[0] + pixel(image, [top * down.stride, left * across.stride], space) * channels
                line = target + (panel * apart + step * self.width)
                for number, offset in enumerate(offsets):
                    line[number * lanes] = corner[offset]
