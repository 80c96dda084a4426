"""What fusion has decided for a fused node, which is all that its native kernel needs to know.

A plan holds a layer of `native/layers/`, with an `Operand` in the place of each array. A layer is a named
tuple, so `jax.tree.map` reaches its fields.
"""

from dataclasses import dataclass

from exjax_ir.layout import Layout, Order
from exjax_kernels.native.gemm.epilogue import Epilogue
from exjax_kernels.native.layers.convolution_base import ConvolutionLayer
from exjax_kernels.native.layers.expansion import ConvolutionChain
from exjax_kernels.native.layers.experts import Experts
from exjax_kernels.native.layers.linear import LinearLayers
from exjax_kernels.native.layers.normalization import GroupNorm


@dataclass(frozen=True)
class Operand:
    """A place among the fused node's operands."""

    index: int


@dataclass(frozen=True)
class LayerPlan:
    """`layouts` has one for each operand, and `order` is that of the results.

    Values have no layouts yet when a plan is made. So a convolution of few channels has a second plan, `for_image`,
    which takes the place of this one if the input then has PyTorch's order.
    """

    layouts: tuple[Layout, ...]
    order: Order
    input: Operand
    layer: LinearLayers | Experts | ConvolutionLayer | ConvolutionChain | GroupNorm
    for_image: "LayerPlan | None" = None


@dataclass(frozen=True)
class PointwisePlan:
    """The epilogue reads the operands in their order, and works in whichever dim order they come to have.

    With `rotates` it gets the first operand as a rotary embedding turns it.
    """

    epilogue: Epilogue
    rotates: bool = False
