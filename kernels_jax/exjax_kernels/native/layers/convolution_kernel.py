"""The base of the convolutions that have loops of their own, in place of the driver's."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.store import Output, Writer
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.kernel import Kernel, Shape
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
    def weight_arrays(self) -> list[Shape]: ...

    @property
    def operands(self) -> list[Shape]:
        return [self.input, *self.weight_arrays, *self.output.operands]

    @property
    def results(self) -> list[Shape]:
        return [self.output.shape]

    def shifted(self, zero_point: Any) -> Any:
        """What has become of the input's zero point in the bytes that are multiplied."""
        return zero_point

    def writer(self, operands: Sequence[Pointer], result: Pointer) -> Writer:
        return Writer(self.output, operands[1 + len(self.weight_arrays) :], result, self.shifted)


@dataclass(frozen=True)
class FloatConvolution(ConvolutionKernel):
    """It reads all its panels as float32. Each thread first unpacks those of a narrow weight into its scratch."""

    microkernel: Microkernel

    @property
    @abc.abstractmethod
    def panels(self) -> int: ...

    @property
    @abc.abstractmethod
    def panel_shape(self) -> tuple[int, int]:
        """Its depth, which is in PyTorch's order, and its width."""

    @property
    def weights(self) -> Packed | Unpacked:
        depth, width = self.panel_shape
        return self.microkernel.float_weights(width, depth, window=1)

    @property
    def weight_arrays(self) -> list[Shape]:
        return self.weights.operands(1, self.panels)

    @property
    def unpacked(self) -> Shape:
        """The scratch for them."""
        return self.weights.scratch(self.panels, self.panel_shape[0])

    def all_panels(self, operands: Sequence[Pointer], unpacked: Pointer, is_there: Bool | bool) -> Pointer:
        arrays = operands[1 : 1 + len(self.weight_arrays)]
        return self.weights.whole_panels(arrays, 0, self.panels, unpacked, is_there)

    def held_panels(self, operands: Sequence[Pointer], scratch: Scratch) -> Pointer:
        """For a kernel whose scratch holds nothing else from one item to the next."""
        is_there = self.weights.is_prepared and scratch.holds(0)
        if self.weights.is_prepared:
            scratch.hold(0)
        return self.all_panels(operands, scratch.unpacked, is_there)
