"""What convolutions share: their arguments, and the base of the kernels that do not use the driver's loops."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from exjax_kernels.native.gemm.microkernels.base import FLOAT32, Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Finish, Output
from exjax_kernels.native.gemm.weights import Packed, Unpacked
from exjax_kernels.native.language.kernel import Shape, ceil_div
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Bool, Pointer
from exjax_kernels.native.layers.geometry import Axis, Geometry
from exjax_kernels.native.layers.layer_kernel import LayerKernel


class ConvolutionLayer(NamedTuple):
    """Each kind is a subclass, whose `layer(cpu, x)` gives (batch, *space, channels).

    `weight` is an array, or a sequence of it and its scales and zero points, in `microkernel.packings(packing)`.
    `shape` is the filter's, as PyTorch has it.
    """

    weight: Any
    finish: Finish
    shape: Shape
    geometry: Geometry
    packing: Panels
    microkernel: Microkernel = FLOAT32

    @property
    def arrays(self) -> list[Any]:
        """A kernel's operands, after the input."""
        return [*jax.tree.leaves(self.weight), *self.finish.arrays]

    def output(self, batch: int, axes: Sequence[Axis]) -> Output:
        return self.finish.output((batch, *(axis.outputs for axis in axes), self.shape[0]))


@dataclass(frozen=True)
class ConvolutionKernel(LayerKernel):
    """Its parameters are the weight's arrays."""

    axes: tuple[Axis, ...]

    @property
    @abc.abstractmethod
    def weights(self) -> Packed | Unpacked: ...

    @property
    def panels(self) -> int:
        return ceil_div(self.output.shape[-1], self.weights.width)

    @property
    def channels(self) -> int:
        """Of an input that has them last."""
        return self.input[-1]

    @property
    def parameters(self) -> list[Shape]:
        return self.weights.operands(1, self.panels)

    def weight(self, operands: Sequence[Pointer]) -> Sequence[Pointer]:
        return operands[1 : 1 + len(self.parameters)]

    def all_panels(self, operands: Sequence[Pointer], unpacked: Pointer, is_there: Bool | bool) -> Pointer:
        """A narrow weight's are first written to `unpacked`, unless an earlier item has left them there."""
        return self.weights.whole_panels(self.weight(operands), 0, self.panels, unpacked, is_there)

    def held_panels(self, operands: Sequence[Pointer], scratch: Scratch) -> Pointer:
        """`all_panels`, for a kernel whose scratch holds nothing else from one item to the next."""
        is_there = self.weights.is_prepared and scratch.holds(0)
        if self.weights.is_prepared:
            scratch.hold(0)
        return self.all_panels(operands, scratch.unpacked, is_there)
