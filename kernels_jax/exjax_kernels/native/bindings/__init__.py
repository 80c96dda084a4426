"""The native kernels as the registry knows them: which nodes each serves, and in which layouts."""

from collections.abc import Callable, Sequence
from typing import Any

from exjax_ir.graph import Node
from exjax_ir.layout import Order
from exjax_ir.shape.sizes import Size
from exjax_kernels.native.gemm.epilogue import can_read
from exjax_kernels.registry import Ability, Declared, Function, kernel

# An image has too few channels to fill a vector, so a first layer reads it as it comes.
IMAGE_CHANNELS = 4


def native(
    *ops: str, layout: Callable[[Node], Declared], condition: Callable[[Node], bool] | None = None
) -> Callable[[Function], Function]:
    """XLA cannot see into a call of native code, so it can only repeat it for `vmap`."""
    needs: dict[str, Any] = {"platforms": ["cpu"], "features": ["native"], "abilities": Ability.BATCH}
    return kernel(*ops, variant="native", layout=layout, condition=condition, **needs)


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def can_read_in(order: Order, operand: Sequence[Size], result: Sequence[Size]) -> bool:
    """Whether an epilogue can broadcast the operand to the result, when arrays have their axes in this order."""
    sizes = (*[1] * (len(result) - len(operand)), *operand)
    return can_read([sizes[dim] for dim in order], [result[dim] for dim in order])
