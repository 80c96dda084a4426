"""The bases of the kernels that have one input and one result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div
from exjax_kernels.native.language.values import Pointer
from exjax_kernels.native.language.vector_loops import rows_per_item


@dataclass(frozen=True)
class LayerKernel(Kernel):
    """Its operands are the input, any `parameters`, and those of the output."""

    input: Shape
    output: Output

    @property
    def parameters(self) -> Sequence[Shape]:
        return []

    @property
    def operands(self) -> Sequence[Shape]:
        return [self.input, *self.parameters, *self.output.operands]

    @property
    def results(self) -> Sequence[Shape]:
        return [self.output.shape]

    def shifted(self, zero_point: Any) -> Any:
        """What has become of the input's zero point in the bytes that are multiplied."""
        return zero_point

    def writer(self, operands: Sequence[Pointer], result: Pointer) -> Writer:
        return Writer(self.output, operands[1 + len(self.parameters) :], result, self.shifted)


@dataclass(frozen=True)
class RowKernel(LayerKernel):
    """An item is `step` rows of the result. A row is its last axis."""

    @property
    def rows(self) -> int:
        return math.prod(self.output.shape[:-1])

    @property
    def width(self) -> int:
        return self.output.shape[-1]

    @property
    def step(self) -> int:
        return rows_per_item(self.cpu, self.rows, self.width)

    @property
    def items(self) -> int:
        return ceil_div(self.rows, self.step)

    @property
    def cost(self) -> int:
        return self.rows * ceil_div(self.width, self.cpu.lanes) * self.output.cost
