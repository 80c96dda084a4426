"""Kernels for fused nodes. Each follows the node's plan."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax.backends.cpu.kernels.registries import native
from exjax.backends.cpu.layouts import can_read_in
from exjax.backends.cpu.plans import LayerPlan, Operand, PointwisePlan
from exjax_ir.graph import Node
from exjax_ir.layout import Layout, Order, convert
from exjax_kernels.context import Context
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.rotary import rotate_half
from exjax_kernels.registry import Declared


def _has_plan(kind: type) -> Callable[[Node], bool]:
    """A fused node from a file has none, and runs its graph."""
    return lambda node: isinstance(node.plan, kind)


def _plan(node: Node) -> LayerPlan:
    plan = node.plan
    is_image = plan.for_image and not node.args["operands"][plan.input.index].tensor.is_permuted
    return plan.for_image if is_image else plan


def _as_planned(node: Node) -> Declared:
    plan = _plan(node)
    return {"operands": list(plan.layouts)}, plan.order


def _in_order(array: Array, layout: Layout) -> Array:
    """An operand that is broadcast may have a lower rank than its dim order, and is then not yet in that order."""
    missing = len(layout) - array.ndim if isinstance(layout, tuple) else 0
    return convert(jnp.expand_dims(array, range(missing)), (), layout) if missing > 0 else array


@native("exjax.linear", "exjax.convolution", "exjax.group_norm", layout=_as_planned, condition=_has_plan(LayerPlan))
def fused_layer(graph: Any, operands: Sequence[Array], ctx: Context) -> Array | list[Array]:
    """Puts this call's arrays in the places of the plan's `Operand`s, and runs its layer."""
    assert ctx.node
    plan = _plan(ctx.node)

    def array(operand: Operand) -> Array:
        return _in_order(operands[operand.index], plan.layouts[operand.index])

    def bind(part: Any) -> Any:
        if isinstance(part, Finish):
            return part.map(array)
        return array(part) if isinstance(part, Operand) else part

    x, layer = jax.tree.map(bind, (plan.input, plan.layer))
    return layer(ctx.machine, x)


def _pointwise_order(node: Node) -> Order:
    """That of an operand, if the others can be read in it."""
    shape, types = node.output.tensor.shape, [value.tensor for value in node.tensors]
    orders = (type.dim_order for type in types if type.shape == shape and type.is_permuted)
    readable = (order for order in orders if all(can_read_in(order, type.shape, shape) for type in types))
    return next(readable, tuple(range(len(shape))))


def _pointwise_layout(node: Node) -> Declared:
    order = _pointwise_order(node)
    return {"operands": order}, order


def _can_run_pointwise(node: Node) -> bool:
    """Fusion has made sure of that, but not for a rotation, whose tables can be read only in some orders."""
    if not isinstance(node.plan, PointwisePlan):
        return False
    order, shape = _pointwise_order(node), node.output.tensor.shape
    is_readable = all(can_read_in(order, value.tensor.shape, shape) for value in node.tensors)
    return not node.plan.rotates or (is_readable and order[-1] == len(shape) - 1)


@native("exjax.pointwise", layout=_pointwise_layout, condition=_can_run_pointwise)
def fused_pointwise(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    """The first operand has the result's shape."""
    assert ctx.node
    order = _pointwise_order(ctx.node)
    first, *others = (_in_order(operand, order) for operand in operands)
    plan = ctx.node.plan
    return (rotate_half if plan.rotates else elementwise)(ctx.machine, first, plan.epilogue, others)
