"""The base of the convolutions that have loops of their own, in place of the driver's."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.language.kernel import Kernel, Shape
from exjax_kernels.native.language.values import Pointer
from exjax_kernels.native.layers.geometry import Axis


@dataclass(frozen=True)
class ConvolutionKernel(Kernel):
    """Its operands are the input, the packed weight, and those of the output, which is (batch, *space, channels)."""

    input: Shape
    axes: tuple[Axis, ...]
    output: Output

    @property
    @abc.abstractmethod
    def weight(self) -> Shape: ...

    @property
    def operands(self) -> list[Shape]:
        return [self.input, self.weight, *self.output.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    def shifted(self, zero_point: Any) -> Any:
        """What has become of the input's zero point in the bytes that are multiplied."""
        return zero_point

    def writer(self, operands: Sequence[Pointer], result: Pointer) -> Writer:
        return Writer(self.output, operands[2:], result, self.shifted)
