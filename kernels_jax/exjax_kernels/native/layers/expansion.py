"""A convolution that widens its input, a depthwise one, and one that narrows it, without the wide arrays between."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax import Array

from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.functions import larger, smaller, where
from exjax_kernels.native.language.kernel import LINE, Kernel, Shape, ceil_div, even_part, round_up
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import share
from exjax_kernels.native.layers.convolution import DenseConvolution
from exjax_kernels.native.layers.depthwise import Depthwise, DepthwiseConvolution
from exjax_kernels.native.layers.line_convolution import LineConvolution
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

_ITEMS = 16  # for each thread


class ConvolutionChain(NamedTuple):
    """Convolutions of which each reads the one before. They share a kernel where that pays.

    That does not change the bits, so long as no microkernel rounds its input.
    """

    first: DenseConvolution
    second: DepthwiseConvolution
    third: DenseConvolution | None = None

    def __call__(self, cpu: Cpu, x: Any) -> Array:
        first, second, third = self
        lines = first.by_lines(cpu, x.shape)
        middle = second.kernel(cpu, lines.output.shape)
        assert isinstance(middle, Depthwise)
        kernel = Expansion(lines, middle, cpu=cpu)
        if third:
            whole = replace(kernel, third=third.by_lines(cpu, middle.output.shape))
            if whole.pays:
                return launch(whole, x, *first.arrays, *second.arrays, *third.arrays)[0]
        x = launch(kernel, x, *first.arrays, *second.arrays)[0] if kernel.pays else second(cpu, first(cpu, x))
        return third(cpu, x) if third else x


@dataclass(frozen=True)
class Expansion(Kernel):
    """Scratch has a ring of the wide array's lines: those under the depthwise window. An item is lines of the result.

    A thread mostly takes items in order, and then finds in the ring the lines that they share. A third
    convolution reads each line of the depthwise result from scratch too.
    """

    first: LineConvolution
    second: Depthwise
    third: LineConvolution | None = None

    @property
    def stages(self) -> list[LineConvolution | Depthwise]:
        return [self.first, self.second, *([self.third] if self.third else [])]

    @property
    def pays(self) -> bool:
        """If a thread's share of each wide array would not stay in its L2, and is several times the ring."""
        first, third, cache = self.first, self.third, self.cpu.l2 // 4
        if not first.applies or self.second.channels != first.output.shape[-1]:
            return False
        if third:
            weights = first.weight_count + third.weight_count
            fits = third.applies and not third.packing.channels_first and weights <= cache // 2
            if not fits or self.count * self.line // self.cpu.threads <= cache:
                return False
        return first.count * first.length // self.cpu.threads > max(cache, 3 * self.ring)

    @property
    def line(self) -> int:
        """The floats in a line of the depthwise result."""
        return self.second.across.outputs * self.second.channels

    @property
    def ring(self) -> int:
        return round_up(self.second.down.span * self.first.length, LINE)

    @property
    def operands(self) -> list[Shape]:
        return [self.first.input, *(shape for stage in self.stages for shape in stage.operands[1:])]

    @property
    def results(self) -> Sequence[Shape]:
        return self.stages[-1].results

    @property
    def count(self) -> int:
        return self.second.input[0] * self.second.down.outputs

    @property
    def step(self) -> int:
        return even_part(self.count, ceil_div(self.count, _ITEMS * self.cpu.threads))

    @property
    def items(self) -> int:
        return ceil_div(self.count, self.step)

    @property
    def cost(self) -> int:
        return sum(stage.cost for stage in self.stages)

    @property
    def scratch(self) -> ScratchLayout:
        """It holds the number of the item for which the ring is ready."""
        weights = {f"weights{number}": stage.weights.scratch(stage.panels) for number, stage in enumerate(self.stages)}
        return ScratchLayout(ring=self.ring, copies=self.first.copies, line=self.line if self.third else 0, **weights)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        first, second, down = self.first, self.second, self.second.down
        is_ready = scratch.holds(item)
        scratch.hold(item + 1)
        # Each stage's operands, as it would have them by itself. Only the first reads the input.
        x, rest = operands[0], iter(operands[1:])
        own = [[x, *(next(rest) for _ in stage.operands[1:])] for stage in self.stages]
        panels = [
            stage.all_panels(own[number], getattr(scratch, f"weights{number}"), is_ready)
            for number, stage in enumerate(self.stages)
        ]

        def place(image: Int, y: Int) -> Pointer:
            # LLVM takes longer to analyse a remainder in a loop than to compile all the rest.
            return scratch.ring + (y.opaque() % down.span * first.length).opaque()

        for row in share(item, self.step, self.count):
            image, position = row // down.outputs, row % down.outputs
            top = position * down.stride - down.low
            follows = (is_ready | (row > item * self.step)) & (position > 0)
            held = where(follows, max(0, down.span - down.stride), 0)
            for y in loop(larger(top + held, 0), smaller(top + down.span, down.size)):
                line = image * down.size + y
                # Where the whole array would start, if this line were part of it.
                writer = first.writer(own[0], place(image, y) + line * -first.length)
                first.write(line, x, panels[0], writer, scratch)
            target = scratch.line + row * -self.line if self.third else results[0]
            for tile in loop(0, second.tiles_in_row):
                second.write(row, tile, place, panels[1], second.writer(own[1], target))
            if self.third:
                self.third.write(row, target, panels[2], self.third.writer(own[2], results[0]), scratch)
