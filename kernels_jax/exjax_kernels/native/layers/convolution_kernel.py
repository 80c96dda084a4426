"""The base of the convolutions that have loops of their own, in place of the driver's."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.kernel import Kernel, Shape, ceil_div
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Bool, Pointer
from exjax_kernels.native.layers.geometry import Axis


@dataclass(frozen=True)
class ConvolutionKernel(Kernel):
    """Its operands are the input, the weight's arrays, and those of the output, which is (batch, *space, channels)."""

    input: Shape
    axes: tuple[Axis, ...]
    output: Output

    @property
    @abc.abstractmethod
    def weights(self) -> Packed | Unpacked: ...

    @property
    def panels(self) -> int:
        return ceil_div(self.output.shape[-1], self.weights.width)

    @property
    def operands(self) -> list[Shape]:
        return [self.input, *self.weights.operands(1, self.panels), *self.output.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    def shifted(self, zero_point: Any) -> Any:
        """What has become of the input's zero point in the bytes that are multiplied."""
        return zero_point

    def weight(self, operands: Sequence[Pointer]) -> Sequence[Pointer]:
        return operands[1 : 1 + len(self.weights.operands(1, 1))]

    def writer(self, operands: Sequence[Pointer], result: Pointer) -> Writer:
        return Writer(self.output, operands[1 + len(self.weight(operands)) :], result, self.shifted)

    def all_panels(self, operands: Sequence[Pointer], unpacked: Pointer, is_there: Bool | bool) -> Pointer:
        """A narrow weight's are first written to `unpacked`, unless an earlier item has left them there."""
        return self.weights.whole_panels(self.weight(operands), 0, self.panels, unpacked, is_there)

    def held_panels(self, operands: Sequence[Pointer], scratch: Scratch) -> Pointer:
        """`all_panels`, for a kernel whose scratch holds nothing else from one item to the next."""
        is_there = self.weights.is_prepared and scratch.holds(0)
        if self.weights.is_prepared:
            scratch.hold(0)
        return self.all_panels(operands, scratch.unpacked, is_there)
