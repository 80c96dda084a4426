"""The dim orders that the native kernels work in."""

from collections.abc import Sequence

from exjax_ir.layout import Order
from exjax_ir.shape.sizes import Size
from exjax_kernels.native.gemm.epilogue import can_read

# An image has too few channels to fill a vector, so a first layer reads it as it comes.
IMAGE_CHANNELS = 4


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def can_read_in(order: Order, operand: Sequence[Size], result: Sequence[Size]) -> bool:
    """Whether an epilogue can broadcast the operand to the result, when arrays have their axes in this order."""
    sizes = (*[1] * (len(result) - len(operand)), *operand)
    return can_read([sizes[dim] for dim in order], [result[dim] for dim in order])
