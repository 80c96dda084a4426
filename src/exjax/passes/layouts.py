"""Write layouts on values, so that each node's best kernel gets its operands as it declares them."""

from collections.abc import Sequence
from dataclasses import replace

from exjax.lowering.layouts import Layouts, in_one_order, layouts_of, works_along_dim
from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.registry import Kernel, is_ours

rules = Rules()


def assign_layouts(program: Program, target: Target) -> Program:
    """A convolution turns its input channels-last, and the ops after it keep that order for as long as they can."""
    return rewrite(program, target, rules)


@rules.on(op().where(lambda node: node.tensors))
def _serve(b: Rewriter, node: Node) -> Sequence[Value] | None:
    layouts = _declared(b, node) or _inherited(node)
    if layouts is None:
        return None
    remaining = iter(layouts.operands)
    args = map_args(lambda v: b.reorder(v, next(remaining)) if isinstance(v.type, TensorType) else v, node.args)
    types = [type.with_layout(layouts.results) if isinstance(type, TensorType) else type for type in node.types]
    return b.append(replace(node, args=args, types=types)).outputs


def _declared(b: Rewriter, node: Node) -> Layouts | None:
    for kernel in b.target.in_any_layout(node):
        if (layouts := layouts_of(node, kernel)) and _is_served(b, node, kernel, layouts):
            return layouts
    return None


def _is_served(b: Rewriter, node: Node, kernel: Kernel, layouts: Layouts) -> bool:
    """Whether the kernel gets the moves that it needs. A user's key in PyTorch's order does, whatever we did before."""
    in_torch_order = all(meta.dim_order == tuple(sorted(meta.dim_order)) for meta in kernel.key)
    if kernel.layout or (in_torch_order and not is_ours(kernel)):
        return True
    roles, first = node.definition.roles, node.tensors[0].tensor
    if node.has(Trait.CONVOLUTION):
        return True
    if roles and node.has(Trait.PRODUCT):
        # A weight that something else uses too, as a tied embedding does, would be held in both orders.
        weight = node.args[roles.weight]
        return b.is_constant(weight) and b.uses(weight) <= 1
    return first.is_permuted and first.dim_order == layouts.results


def _inherited(node: Node) -> Layouts | None:
    """An op that works in any order takes that of its operands."""
    types = [value.tensor for value in node.tensors]
    order = next((type.dim_order for type in types if type.is_permuted), None)
    if order is None or not (node.has(Trait.POINTWISE) or works_along_dim(node)) or node.op == "exjax.reorder":
        return None
    return in_one_order(node, order) if {type.rank for type in types} <= {len(order), 0} else None
