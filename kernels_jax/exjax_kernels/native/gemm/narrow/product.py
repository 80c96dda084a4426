"""Rows of floats times narrow weights."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.gemm.narrow.arithmetic import choose_arithmetic
from exjax_kernels.native.gemm.narrow.blocks import Blocks, choose_blocks
from exjax_kernels.native.gemm.narrow.inputs import Inputs
from exjax_kernels.native.gemm.narrow.item import Item
from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.gemm.tiles import check_width
from exjax_kernels.native.language.kernel import LINE, Kernel, Shape, ceil_div, round_up, typed
from exjax_kernels.native.language.values import Int, Pointer

LONGEST_SPAN = 64


@dataclass(frozen=True)
class NarrowProduct(Kernel):
    """Its operands are the input, each row's step if it `has_steps`, each output's, and each weight's parameters.

    With `input_bits`, each span of the input is rounded to so many.
    """

    input: Shape
    format: Format
    width: int
    span: int
    input_bits: int | None
    has_steps: bool
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        check_width(self.cpu, self.width)
        depth, groups = self.input[-1], self.format.groups
        if (
            self.span % LINE
            or not 0 < self.span <= LONGEST_SPAN
            or not depth
            or (groups > 1 and depth % (groups * self.span))
        ):
            raise ValueError(f"{groups} groups in {depth} weights do not come in spans of {self.span}")

    @functools.cached_property
    def inputs(self) -> Inputs:
        arithmetic = choose_arithmetic(self.cpu, self.format, self.input_bits)
        return Inputs(arithmetic, self.input[-1], self.span, self.input_bits)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return choose_blocks(self.cpu, self.inputs, self.rows, sum(self.panels), self.width)

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def panels(self) -> list[int]:
        return [ceil_div(output.shape[-1], self.width) for output in self.outputs]

    @property
    def meeting(self) -> int:
        return self.outputs[0].products

    @property
    def words(self) -> int:
        """In a span."""
        return self.span // self.format.per_word

    @property
    def operands(self) -> list[Shape]:
        dtype, shapes = self.format.dtype, [self.input, *[(*self.input[:-1], 1)] * self.has_steps]
        for output, count in zip(self.outputs, self.panels):
            packed = count, self.inputs.spans * self.words, self.width, 4 // dtype.itemsize
            shapes += [typed(packed, dtype)] * self.meeting
            shapes += output.operands
        for count in self.panels:
            shapes += [
                typed((1, count, self.format.groups, self.width), d) for d in self.format.parameters
            ] * self.meeting
        return shapes

    @property
    def results(self) -> list[Shape]:
        return [output.shape for output in self.outputs]

    @property
    def column_blocks(self) -> list[int]:
        return [ceil_div(count, self.blocks.panels) for count in self.panels]

    @property
    def items(self) -> int:
        return ceil_div(self.rows, self.blocks.rows) * sum(self.column_blocks)

    @property
    def cost(self) -> int:
        return (self.rows + 2) * self.input[-1] * self.meeting * sum(self.panels) * self.width // self.cpu.lanes

    @property
    def scratch_parts(self) -> list[int]:
        """The number of the block of rows that it holds, their totals, a slice of unpacked weights, and the rows."""
        inputs, blocks = self.inputs, self.blocks
        unpacked = blocks.spans * self.words * inputs.arithmetic.steps * self.width * blocks.unpacks_first
        sizes = (
            1,
            blocks.rows * self.meeting * self.width,
            unpacked,
            blocks.rows * inputs.row_floats * inputs.are_copied,
        )
        return [round_up(size, LINE) for size in sizes]

    @property
    def scratch(self) -> int:
        return sum(self.scratch_parts)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        Item(self, item, operands, results, scratch).emit()
