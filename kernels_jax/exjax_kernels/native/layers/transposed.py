"""Transposed convolutions.

Outputs whose positions are equal modulo the stride form a phase. They all use the same taps, on neighbouring inputs,
so each phase is an ordinary convolution with a smaller window, and nothing is multiplied by an inserted zero.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import Reader
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.functions import where, zeros
from exjax_kernels.native.language.kernel import Shape, ceil_div, unravel
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer
from exjax_kernels.native.layers.convolution import Sliding
from exjax_kernels.native.layers.convolution_base import ConvolutionLayer
from exjax_kernels.native.layers.geometry import Geometry, pixel
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


def transposed_packing(cpu: Cpu, shape: Shape, geometry: Geometry) -> Panels:
    """For a weight (inputs, outputs / groups, *window), and an input of any size."""
    return Panels(panel_width(cpu, [shape[1]]), geometry.groups, transposed=True)


class TransposedConvolution(ConvolutionLayer):
    """Of an input (batch, *space, channels). The geometry's padding is cut from the result.

    A narrow weight is a matrix with a row for each output channel here too, and the row is (inputs / groups, *window).
    """

    def __call__(self, cpu: Cpu, x: Any) -> jax.Array:
        input, shape, geometry, packing = tuple(x.shape), self.shape, self.geometry, self.packing
        groups = geometry.groups
        if input[-1] != shape[0] or shape[0] % groups or packing != Panels(packing.width, groups, transposed=True):
            raise ValueError(f"An input {input} and a weight {shape} in {packing} do not make a convolution {geometry}")
        axes = geometry.axes(input[1:-1], shape[2:])
        space = tuple(
            max(0, (axis.size - 1) * axis.stride + axis.span - axis.low - axis.high + more)
            for axis, more in zip(axes, geometry.output_padding or [0] * len(axes), strict=True)
        )
        output = self.finish.output((input[0], *space, shape[1] * groups))
        parts = self.microkernel.parts(cpu, Phases(input, axes, groups, space=space), packing.width)
        return launch(Product(*parts, (output,), cpu=cpu), x, *self.arrays)[0]


@dataclass(frozen=True)
class Phases(Sliding):
    """Along an axis, tap t takes input i to output i × stride + t × dilation − low. `space` is the result's."""

    space: Shape = field(kw_only=True)

    @property
    def row_counts(self) -> list[int]:
        return [self.input[0], *(ceil_div(size, axis.stride) for size, axis in zip(self.space, self.axes))]

    @property
    def run(self) -> int:
        return self.input[-1] // self.groups

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.axes)

    def shifts(self, tap: Index, phase: Index) -> list[tuple[Int, Int]]:
        """For each axis, how far the tap's input is from the row's position, and the remainder."""
        shifts = []
        for axis, at, offset in zip(self.axes, unravel(tap, self.tap_counts), self.offsets(phase)):
            lift = axis.span + abs(axis.low)  # whole strides, to keep the division's operand positive
            distance = Int.of(offset + (axis.low + lift * axis.stride) - at * axis.dilation)
            shifts.append((distance // axis.stride - lift, distance % axis.stride))
        return shifts

    def offsets(self, phase: Index) -> list[Index]:
        return unravel(phase, [axis.stride for axis in self.axes])

    def uses(self, tap: Index, phase: Index) -> Bool:
        return _all([remainder.equals(0) for _, remainder in self.shifts(tap, phase)])

    def locate(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        sizes, channels = self.input[1:-1], self.input[-1]
        places = [unravel(top + row, self.row_counts) for row in range(height)]
        starts = [x + (pixel(item, position, sizes) * channels + group * self.run) for item, *position in places]

        def read(tap: Index) -> list[Pointer]:
            shifts = [shift for shift, _ in self.shifts(tap, phase)]
            offset = pixel(0, shifts, sizes) * channels
            inside = [_all([(s + at).within(n) for s, at, n in zip(shifts, place[1:], sizes)]) for place in places]
            return [where(ok, start + offset, zeros(self.run)) for ok, start in zip(inside, starts)]

        return read

    def destination(self, row: Index, phase: Index) -> tuple[Index, Bool]:
        item, *place = unravel(row, self.row_counts)
        position = [
            Int.of(at * axis.stride + offset) for at, axis, offset in zip(place, self.axes, self.offsets(phase))
        ]
        return pixel(item, position, self.space), _all([at < size for at, size in zip(position, self.space)])


def _all(conditions: Sequence[Bool]) -> Bool:
    return functools.reduce(operator.and_, conditions)
