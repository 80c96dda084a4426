"""Convolutions with short sums, one line of the result at a time. Within a line, a tile needs no index arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.tiles import Sums, multiply, tile_height, zero_sums
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.control import fold, loop
from exjax_kernels.native.language.functions import smaller, where, zeros
from exjax_kernels.native.language.kernel import LINE, ceil_div, round_up
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import rows_per_item, share, vectors
from exjax_kernels.native.layers.convolution_base import ConvolutionKernel
from exjax_kernels.native.layers.geometry import Axis

_SHORTEST = 12  # pixels in a line; fewer would leave its tiles part empty


@dataclass(frozen=True)
class LineConvolution(ConvolutionKernel):
    """In two dimensions and one group: any window over (batch, channels, *space), or one pixel of channels last.

    The lines of an image that the windows cover are first copied to scratch, with their padding.
    """

    microkernel: Microkernel
    packing: Panels

    @property
    def applies(self) -> bool:
        """Every line reads all the weights, so they must stay in L2."""
        is_plain = len(self.axes) == 2 and self.packing.groups == 1 and 0 not in (*self.input, *self.output.shape)
        if not is_plain or self.axes[1].outputs < _SHORTEST or self.weight_count > self.cpu.l2 // 8:
            return False
        if self.packing.channels_first:
            return self.axes[1].low >= 0 and self.copies <= self.cpu.l2 // 16
        return all(axis == Axis(axis.size, 1) for axis in self.axes)

    @property
    def taps(self) -> int:
        return self.input[1] * self.axes[0].window if self.packing.channels_first else 1

    @property
    def run(self) -> int:
        return self.axes[1].window if self.packing.channels_first else self.input[-1]

    @property
    def weights(self) -> Packed | Unpacked:
        return self.microkernel.float_weights(self.packing.width, self.taps * self.run, window=1)

    @property
    def weight_count(self) -> int:
        return self.panels * self.taps * self.run * self.packing.width

    @property
    def count(self) -> int:
        return self.input[0] * self.axes[0].outputs

    @property
    def length(self) -> int:
        """Of a line of the result, in floats."""
        return self.axes[1].outputs * self.output.shape[-1]

    @property
    def pitch(self) -> int:
        """Of the lines in scratch."""
        across = self.axes[1]
        return round_up(across.low + across.size + max(across.high, 0), LINE)

    @property
    def step(self) -> int:
        return rows_per_item(self.cpu, self.count, self.length)

    @property
    def items(self) -> int:
        return ceil_div(self.count, self.step)

    @property
    def cost(self) -> int:
        return self.count * ceil_div(self.length, self.cpu.lanes) * (self.taps * self.run + 4)

    @property
    def copies(self) -> int:
        """The floats in the padded copies of the input's lines."""
        return self.taps * self.pitch if self.packing.channels_first else 0

    @property
    def scratch(self) -> ScratchLayout:
        return ScratchLayout(copies=self.copies, unpacked=self.weights.scratch(self.panels))

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        panels = self.held_panels(operands, scratch)
        for line in share(item, self.step, self.count):
            self.write(line, operands[0], panels, self.writer(operands, results[0]), scratch)

    def write(self, line: Int, input: Pointer, panels: Pointer, writer: Writer, scratch: Scratch) -> None:
        """One line, which counts through all the images."""
        across, width, run = self.axes[1], self.packing.width, self.run
        height = tile_height(self.cpu, across.outputs, width // self.cpu.lanes)
        if self.packing.channels_first:
            self._copy(line, input, scratch.copies)
            x, apart = scratch.copies, across.stride
        else:
            x, apart = input + line * (across.size * run), run
        for panel in loop(0, self.panels):
            weights = panels + panel * (self.taps * run * width)
            for start in loop(0, across.outputs, height):
                left = smaller(start, across.outputs - height)  # the last tile overlaps the one before
                sums = self._tile([x + left * apart + row * apart for row in range(height)], weights)
                writer.write_tile(line * across.outputs + left, panel, sums)

    def _tile(self, starts: list[Pointer], weights: Pointer) -> Sums:
        width, run = self.packing.width, self.run
        sums = zero_sums(len(starts), width // self.cpu.lanes)
        if not self.packing.channels_first:
            return multiply(sums, starts, [weights], run, run)
        # Or else LLVM keeps the values that windows share in registers, and spills the sums.
        starts = [start.opaque() for start in starts]

        def add_tap(tap: Int, sums: Sums) -> Sums:
            rows = [start + tap * self.pitch for start in starts]
            return multiply(sums, rows, [weights + tap * (run * width)], run, run, self.axes[1].dilation)

        return fold(0, self.taps, add_tap, sums)

    def _copy(self, line: Int, x: Pointer, copies: Pointer) -> None:
        down, across = self.axes
        image, top = line // down.outputs, line % down.outputs * down.stride - down.low
        for tap in loop(0, self.taps):
            plane, y = image * self.input[1] + tap // down.window, top + tap % down.window * down.dilation
            source = where(y.within(down.size), x + (plane * down.size + y) * across.size, zeros(across.size))
            target = copies + tap * self.pitch
            for start, count in [(0, across.low), (across.low + across.size, max(across.high, 0))]:
                for at, mask in vectors(count):
                    target.store(start + at, 0.0, mask)
            for at, mask in vectors(across.size):
                target.store(across.low + at, source.load(at, mask), mask)
                source.prefetch(at + down.stride * across.size)
