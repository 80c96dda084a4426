"""The ops of the shape dialect."""

from collections.abc import Sequence
from dataclasses import replace

from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Node, Value
from exjax_ir.types import INDEX

DIM = "shape.dim"
TIE_PRODUCT_EQUAL = "shape.tie_product_equal"


def dim(name: str) -> Node:
    """The size that the symbol `name` stands for."""
    return Node(name, DIM, {}, [INDEX])


def rename(node: Node, name: str) -> Node:
    return replace(node, name=name)


def tie_product_equal(lhs_count: int, rhs_count: int, dims: Sequence[Value]) -> Node:
    """States that the first `lhs_count` of `dims` have the same product as the other `rhs_count`."""
    if min(lhs_count, rhs_count) < 0 or lhs_count + rhs_count != len(dims):
        raise SpecViolationError(f"sides of {lhs_count} and {rhs_count} cannot be made from {len(dims)} dims")
    return Node("tie", TIE_PRODUCT_EQUAL, {"lhs": tuple(dims[:lhs_count]), "rhs": tuple(dims[lhs_count:])}, [])
