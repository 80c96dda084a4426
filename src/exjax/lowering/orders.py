"""Dim orders: which ops can work in any, and moving an array from one to another."""

from typing import Any

from exjax_ir.graph import Node
from exjax_ir.traits import Trait

Order = tuple[int, ...]


def is_pointwise(node: Node) -> bool:
    return node.has(Trait.POINTWISE)


def works_along_dim(node: Node) -> bool:
    """Whether the node can run in any dim order, once its `dim` is renumbered."""
    if not node.has(Trait.ALONG_DIM) or (not node.args["dim"] and node.args["dim"] != 0):
        return False
    return len({value.tensor.rank for value in (*node.tensors, *node.outputs)}) == 1


def renumbered(dim: int | Order, order: Order) -> int | Order:
    return order.index(dim % len(order)) if isinstance(dim, int) else tuple(order.index(d % len(order)) for d in dim)


def reorder(array: Any, current: Order, wanted: Order) -> Any:
    """Permute an array's axes from one dim order to another. An order of another rank stands for the logical one."""
    logical = tuple(range(array.ndim))
    current, wanted = (order if len(order) == array.ndim else logical for order in (current, wanted))
    return array if current == wanted else array.transpose([current.index(dim) for dim in wanted])
