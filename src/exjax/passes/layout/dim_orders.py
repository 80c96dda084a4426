"""Write dim orders on values, so that the registry's keys yield the fast kernels."""

from collections.abc import Sequence
from dataclasses import replace

from exjax.lowering.orders import Order, is_pointwise, works_along_dim
from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, rewrite
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program
from exjax_ir.types import TensorType
from exjax_kernels.registry import TensorMeta


def assign_dim_orders(program: Program, target: Target) -> Program:
    """A convolution turns its input channels-last, and the ops after it keep that order for as long as they can."""
    return rewrite(program, target, _assign)


def _assign(b: Rewriter, node: Node) -> Sequence[Value] | None:
    orders = _wanted(b, node)
    if orders is None:
        return None
    meta = [TensorMeta(value.tensor.dtype, order) for value, order in zip(node.tensors, orders)]
    kernels = b.target.registry.candidates(node.op, meta, node, b.target.platform)
    if not kernels or not (kernels[0].key or is_pointwise(node) or works_along_dim(node)):
        return None
    remaining = iter(orders)
    args = map_args(lambda v: b.reorder(v, next(remaining)) if isinstance(v.type, TensorType) else v, node.args)
    order = orders[0] if kernels[0].key else max(orders, key=len)
    types = [t.with_order(order) if isinstance(t, TensorType) and t.rank == len(order) else t for t in node.types]
    return b.append(replace(node, args=args, types=types)).outputs


def _wanted(b: Rewriter, node: Node) -> list[Order] | None:
    """The order for each tensor argument; `None` leaves the node in PyTorch's order."""
    types = [value.tensor for value in node.tensors]
    orders = [tuple(range(type.rank)) for type in types]
    if "convolution" in node.op and len(types) > 1:
        spatial = tuple(range(2, types[0].rank))
        return [(0, *spatial, 1), (*spatial, 1, 0), *orders[2:]] if types[1].rank == types[0].rank else None
    if "linear" in node.op.split(".")[1].split("_") and len(types) > 1:
        # A weight that something else uses too, as a tied embedding does, would be held in both orders.
        weight = node.tensors[1]
        private = types[1].rank == 2 and b.is_constant(weight) and b.uses(weight) <= 1
        return [orders[0], (1, 0), *orders[2:]] if private else None
    permuted = next((type.dim_order for type in types if type.is_permuted), None)
    if permuted is None:
        return None
    if is_pointwise(node) or works_along_dim(node):
        ranks = {len(permuted), 0}
        return [permuted if type.rank else () for type in types] if {type.rank for type in types} <= ranks else None
    return [types[0].dim_order, *orders[1:]] if types[0].is_permuted else None
