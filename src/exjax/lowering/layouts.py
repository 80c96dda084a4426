"""The layouts in which a kernel takes a node's operands and gives its results."""

from typing import NamedTuple

from exjax_ir.graph import Node, values_in
from exjax_ir.layout import Layout, Order
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.registry import Kernel


class Layouts(NamedTuple):
    """One layout for each of the node's tensors, and the order of the results that have its rank."""

    operands: list[Layout]
    results: Order


def layouts_of(node: Node, kernel: Kernel) -> Layouts | None:
    """What the kernel declares. A fallback declares nothing."""
    if kernel.layout:
        named, results = kernel.layout(node)
        operands: list[Layout] = []
        for name, argument in node.args.items():
            count = sum(isinstance(value.type, TensorType) for value in values_in(argument))
            wanted = named.get(name, ())
            operands += wanted if isinstance(wanted, list) else [wanted] * count
        return Layouts(operands, results)
    return Layouts([meta.dim_order for meta in kernel.key], kernel.key[0].dim_order) if kernel.key else None


def in_one_order(node: Node, order: Order) -> Layouts:
    return Layouts([order] * len(node.tensors), order)


def works_along_dim(node: Node) -> bool:
    """Whether the node can run in any dim order, once its `dim` is renumbered."""
    if not node.has(Trait.ALONG_DIM) or (not node.args["dim"] and node.args["dim"] != 0):
        return False
    return len({value.tensor.rank for value in (*node.tensors, *node.outputs)}) == 1


def renumbered(dim: int | Order, order: Order) -> int | Order:
    return order.index(dim % len(order)) if isinstance(dim, int) else tuple(order.index(d % len(order)) for d in dim)
