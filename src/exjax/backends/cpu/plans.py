"""What fusion has decided for a fused node, which is all that its native kernel needs to know.

A plan holds the arguments of a function in `native/layers/`, with an `Operand` in the place of each array.
"""

import enum
from dataclasses import dataclass

from exjax_ir.layout import Layout, Order
from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.layers.expansion import Stage
from exjax_kernels.native.layers.linear import LinearLayer


@dataclass(frozen=True)
class Operand:
    """A place among the fused node's operands."""

    index: int


@dataclass(frozen=True)
class Plan:
    """`layouts` has one for each operand, and `order` is that of the results."""

    layouts: tuple[Layout, ...]
    order: Order
    input: Operand


@dataclass(frozen=True)
class LinearPlan(Plan):
    """Layers that read one input, and give a result each. `input_scales` go with an input that was bytes."""

    layers: tuple[LinearLayer, ...]
    packing: Panels
    microkernel: Microkernel
    input_scales: Operand | None


class Algorithm(enum.Enum):
    DENSE = enum.auto()
    DEPTHWISE = enum.auto()
    TRANSPOSED = enum.auto()
    EXPANSION = enum.auto()  # a dense convolution, the depthwise one that reads it, and perhaps a 1×1 one


@dataclass(frozen=True)
class ConvolutionPlan(Plan):
    """Values have no layouts yet when it is made. `for_image` takes its place if the input then has PyTorch's order."""

    algorithm: Algorithm
    stages: tuple[Stage, ...]
    output_padding: tuple[int, ...]
    for_image: "ConvolutionPlan | None" = None


@dataclass(frozen=True)
class GroupNormPlan(Plan):
    groups: int
    weight: Operand | None
    bias: Operand | None
    eps: float
    epilogue: Epilogue
    extras: tuple[Operand, ...]


@dataclass(frozen=True)
class PointwisePlan:
    """The epilogue reads the operands in their order, and works in whichever dim order they come to have."""

    epilogue: Epilogue
