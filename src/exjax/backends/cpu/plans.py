"""What fusion has decided for a fused node, which is all that its native kernel needs to know."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exjax_ir.layout import Layout, Order

if TYPE_CHECKING:
    from exjax_kernels.native.gemm.epilogue import Epilogue
    from exjax_kernels.native.gemm.microkernels.base import Microkernel
    from exjax_kernels.native.gemm.packing import Panels
    from exjax_kernels.native.gemm.store import Scaling
    from exjax_kernels.native.layers.geometry import Geometry


@dataclass(frozen=True)
class Operand:
    """A place among the fused node's operands."""

    index: int


@dataclass(frozen=True)
class Parameters:
    """A weight of integers that multiplies floats has `scales`, and may have `zero_points`."""

    weight: Operand
    bias: Operand | None
    scales: Operand | None = None
    zero_points: Operand | None = None


@dataclass(frozen=True)
class LayerPlan:
    """A layer and its epilogue, which reads the layer's result and then `extras`.

    A gated layer has two sets of `parameters`, and its epilogue reads both results. `shape` is a weight's.
    """

    shape: tuple[int, ...]
    parameters: tuple[Parameters, ...]
    epilogue: Epilogue
    extras: tuple[Operand, ...]
    scaling: Scaling | None  # of a layer on bytes, with operands in place of its arrays


@dataclass(frozen=True)
class Plan:
    """`layouts` has one for each operand, and `order` is that of the results."""

    layouts: tuple[Layout, ...]
    order: Order


@dataclass(frozen=True)
class LinearPlan(Plan):
    """Layers that read one input, and give a result each. `input_scales` go with an input that was bytes."""

    input: Operand
    layers: tuple[LayerPlan, ...]
    packing: Panels
    microkernel: Microkernel
    input_scales: Operand | None


class Algorithm(enum.Enum):
    DENSE = enum.auto()
    DEPTHWISE = enum.auto()
    TRANSPOSED = enum.auto()


@dataclass(frozen=True)
class StagePlan:
    """One convolution."""

    layer: LayerPlan
    algorithm: Algorithm
    geometry: Geometry
    output_padding: tuple[int, ...]
    packing: Panels
    microkernel: Microkernel


@dataclass(frozen=True)
class ConvolutionPlan(Plan):
    """One convolution; or an expansion, the depthwise convolution that reads it, and perhaps a projection.

    Values have no layouts yet when it is made. `for_image` takes its place if the input then has PyTorch's order.
    """

    input: Operand
    stages: tuple[StagePlan, ...]
    for_image: ConvolutionPlan | None = None


@dataclass(frozen=True)
class GroupNormPlan(Plan):
    input: Operand
    weight: Operand | None
    bias: Operand | None
    groups: int
    eps: float
    epilogue: Epilogue
    extras: tuple[Operand, ...]


@dataclass(frozen=True)
class PointwisePlan:
    """The epilogue reads the operands in their order, and works in whichever dim order they come to have."""

    epilogue: Epilogue
