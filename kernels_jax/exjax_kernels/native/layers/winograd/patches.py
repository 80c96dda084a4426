"""What the two kernels of Winograd's F(4 × 4, 3 × 3) share: their patches, their items and their stores.

A patch is 4 × 4 outputs, and the 6 × 6 inputs that they read. Those inputs and the window are both transformed to
values at 6 × 6 points. Each point is a product over the channels, and a third transform gives the outputs. That takes
36 multiplications in place of 144. The weights are transformed as they are used, a slice of the channels at a time. So
they are packed as for any convolution, and take a quarter of the memory and bandwidth that transformed ones would.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.tiles import check_width
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.functions import filled, smaller, where
from exjax_kernels.native.language.kernel import ceil_div, unravel
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer, Vector
from exjax_kernels.native.layers.convolution_base import ConvolutionKernel
from exjax_kernels.native.layers.geometry import Axis, pixel

OUTPUTS, POINTS = 4, 6  # along one side of a patch, which has as many inputs as points


def suits_winograd(axes: Sequence[Axis], groups: int) -> bool:
    return groups == 1 and [(axis.window, axis.stride, axis.dilation) for axis in axes] == [(3, 1, 1)] * 2


@dataclass(frozen=True)
class PatchKernel(ConvolutionKernel):
    """An item is a block of patches times a panel of `width`. A thread keeps the block that it transformed last."""

    width: int

    def __post_init__(self) -> None:
        check_width(self.cpu, self.width)

    @property
    def patch_counts(self) -> list[int]:
        return [self.input[0], *(ceil_div(axis.outputs, OUTPUTS) for axis in self.axes)]

    @property
    def patches(self) -> int:
        return math.prod(self.patch_counts)

    @property
    def vectors(self) -> int:
        return self.width // self.cpu.lanes

    @property
    @abc.abstractmethod
    def block(self) -> int:
        """The patches in an item."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.patches, self.block)

    @property
    def items(self) -> int:
        return self.blocks * self.panels

    @abc.abstractmethod
    def transform_inputs(self, x: Pointer, first: Int, scratch: Scratch) -> None:
        """Takes the block that starts with patch `first` to the points."""

    @abc.abstractmethod
    def convolve(self, x: Pointer, weights: Pointer, first: Int, panel: Int, writer: Writer, scratch: Scratch) -> None:
        """Multiplies that block by one panel, and stores each of its patches."""

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        x = operands[0]
        block, panel = item // self.panels, item % self.panels
        first = block * self.block
        with scratch.unless_held(block):
            self.transform_inputs(x, first, scratch)
        weights = self.weights.whole_panels(self.weight(operands), panel, 1, scratch.unpacked)
        self.convolve(x, weights, first, panel, self.writer(operands, results[0]), scratch)

    def patches_from(self, first: Int) -> Int:
        """How many a block has. The last may have fewer."""
        return smaller(self.patches - first, self.block)

    def corner(self, patch: Index) -> tuple[Int, Int, Int]:
        """A patch's image, and the row and the column of its first output."""
        image, down, across = map(Int.of, unravel(patch, self.patch_counts))
        return image, down * OUTPUTS, across * OUTPUTS

    def source(self, x: Pointer, patch: Index, down: Index, across: Index) -> Pointer:
        """The channels of one of a patch's inputs, or the padding."""
        image, top, left = self.corner(patch)
        row, left = top + down - self.axes[0].low, left - self.axes[1].low
        line = x + pixel(image, (row, left), self.input[1:3]) * self.channels
        inside = row.within(self.input[1]) & (left + across).within(self.input[2])
        return where(inside, line + across * self.channels, filled(self.channels, self.output.zero_point, x.dtype))

    def store(self, writer: Writer, patch: Index, panel: Int, sums: Pointer, down: int, across: int) -> None:
        """Those of a patch's outputs that exist. Their sums lie `down` and `across` apart."""
        image, top, left = self.corner(patch)
        _, height, width, _ = self.output.shape
        for strip in writer.panel(panel, self.width):
            for i in loop(0, smaller(height - top, OUTPUTS)):
                line = pixel(image, (top + i, left), (height, width))
                for j in loop(0, smaller(width - left, OUTPUTS)):
                    strip.write_from(line + j, sums + (i * down + j * across))


def scatter(start: Pointer, spacing: int, values: Sequence[Vector | Ints]) -> None:
    for number, value in enumerate(values):
        start[number * spacing] = value
