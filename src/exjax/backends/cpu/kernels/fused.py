"""Kernels for fused nodes. Each follows the node's plan."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from exjax.backends.cpu import plans
from exjax.backends.cpu.kernels.registries import native
from exjax.backends.cpu.layouts import can_read_in
from exjax.backends.cpu.plans import Algorithm
from exjax_ir.graph import Node
from exjax_ir.layout import Order, convert
from exjax_kernels.context import Context
from exjax_kernels.native.gemm.store import Finish, Scaling
from exjax_kernels.native.layers.convolution import convolution
from exjax_kernels.native.layers.depthwise import depthwise
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.expansion import Stage, expansion
from exjax_kernels.native.layers.linear import LinearLayer, linear
from exjax_kernels.native.layers.normalization import group_norm
from exjax_kernels.native.layers.transposed import transposed
from exjax_kernels.registry import Declared


def _has_plan(kind: type) -> Callable[[Node], bool]:
    """A fused node from a file has none, and runs its graph."""
    return lambda node: isinstance(node.plan, kind)


def _plan(node: Node | None) -> Any:
    assert node
    plan = node.plan
    if isinstance(plan, plans.ConvolutionPlan) and plan.for_image:
        return plan if node.args["operands"][plan.input.index].tensor.is_permuted else plan.for_image
    return plan


def _as_planned(node: Node) -> Declared:
    plan = _plan(node)
    return {"operands": list(plan.layouts)}, plan.order


def _in_order(extra: Array, order: Order) -> Array:
    """One of a lower rank has no such order yet."""
    missing = len(order) - extra.ndim
    return convert(jnp.expand_dims(extra, range(missing)), (), order) if missing > 0 else extra


class _Arrays:
    """The arrays of one call, by the names that its plan has for them."""

    def __init__(self, operands: Sequence[Array], order: Order) -> None:
        self._operands, self._order = operands, order

    def __getitem__(self, item: object) -> Any:
        """What is no operand, a number or None, stands for itself."""
        return self._operands[item.index] if isinstance(item, plans.Operand) else item

    def extras(self, extras: Sequence[plans.Operand]) -> list[Array]:
        return [_in_order(self[extra], self._order) for extra in extras]

    def weights(self, plan: plans.LayerPlan) -> list[list[Array | None]]:
        return [[self[each.weight], self[each.scales], self[each.zero_points]] for each in plan.parameters]

    def finish(self, plan: plans.LayerPlan) -> Finish:
        scaling = Scaling(*(self[item] for item in plan.scaling)) if plan.scaling else None
        return Finish([self[each.bias] for each in plan.parameters], plan.epilogue, self.extras(plan.extras), scaling)


@native("exjax.linear", layout=_as_planned, condition=_has_plan(plans.LinearPlan))
def fused_linear(graph: Any, operands: Sequence[Array], ctx: Context) -> Any:
    plan: plans.LinearPlan = _plan(ctx.node)
    arrays = _Arrays(operands, plan.order)
    x = arrays[plan.input]
    layers = [LinearLayer(layer.shape[0], arrays.weights(layer), arrays.finish(layer)) for layer in plan.layers]
    input_scales = plan.input_scales and arrays[plan.input_scales].reshape(*x.shape[:-1], 1)
    return linear(ctx.machine, x, layers, plan.packing, plan.microkernel, input_scales)


@native("exjax.convolution", layout=_as_planned, condition=_has_plan(plans.ConvolutionPlan))
def fused_convolution(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    plan: plans.ConvolutionPlan = _plan(ctx.node)
    cpu, arrays = ctx.machine, _Arrays(operands, plan.order)
    x, first = arrays[plan.input], plan.stages[0]

    def as_stage(stage: plans.StagePlan) -> Stage:
        weight, finish = arrays.weights(stage.layer)[0], arrays.finish(stage.layer)
        return Stage(weight, finish, stage.layer.shape, stage.geometry, stage.packing, stage.microkernel)

    if len(plan.stages) > 1:
        return expansion(cpu, x, *map(as_stage, plan.stages))
    if first.algorithm is Algorithm.TRANSPOSED:
        return transposed(cpu, x, *as_stage(first), output_padding=first.output_padding)
    run = depthwise if first.algorithm is Algorithm.DEPTHWISE else convolution
    return run(cpu, x, *as_stage(first))


@native("exjax.group_norm", layout=_as_planned, condition=_has_plan(plans.GroupNormPlan))
def fused_group_norm(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    plan: plans.GroupNormPlan = _plan(ctx.node)
    arrays = _Arrays(operands, plan.order)
    input, weight, bias = arrays[plan.input], arrays[plan.weight], arrays[plan.bias]
    extras = arrays.extras(plan.extras)
    return group_norm(ctx.machine, input, plan.groups, weight, bias, plan.eps, plan.epilogue, extras)


def _pointwise_order(node: Node) -> Order:
    """That of an operand, if the others can be read in it."""
    shape, types = node.output.tensor.shape, [value.tensor for value in node.tensors]
    orders = (type.dim_order for type in types if type.shape == shape and type.is_permuted)
    readable = (order for order in orders if all(can_read_in(order, type.shape, shape) for type in types))
    return next(readable, tuple(range(len(shape))))


def _pointwise_layout(node: Node) -> Declared:
    order = _pointwise_order(node)
    return {"operands": order}, order


@native("exjax.pointwise", layout=_pointwise_layout, condition=_has_plan(plans.PointwisePlan))
def fused_pointwise(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    """The first operand has the result's shape."""
    assert ctx.node
    order = _pointwise_order(ctx.node)
    first, *others = (_in_order(operand, order) for operand in operands)
    return elementwise(ctx.machine, first, ctx.node.plan.epilogue, others)
