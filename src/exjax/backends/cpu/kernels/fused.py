"""Kernels for fused nodes. Each follows the node's plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax.backends.cpu import plans
from exjax.backends.cpu.kernels.registries import native
from exjax.backends.cpu.layouts import can_read_in
from exjax.backends.cpu.plans import Algorithm
from exjax_ir.graph import Node
from exjax_ir.layout import Layout, Order, convert
from exjax_kernels.context import Context
from exjax_kernels.native.layers.convolution import convolution
from exjax_kernels.native.layers.depthwise import depthwise
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.expansion import expansion
from exjax_kernels.native.layers.linear import linear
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


def _in_order(array: Array, layout: Layout) -> Array:
    """An operand that is broadcast may have a lower rank than its dim order, and is then not yet in that order."""
    missing = len(layout) - array.ndim if isinstance(layout, tuple) else 0
    return convert(jnp.expand_dims(array, range(missing)), (), layout) if missing > 0 else array


def _binder(plan: plans.Plan, operands: Sequence[Array]) -> Callable[[Any], Any]:
    """A function that puts the arrays of one call in the places of some `Operand`s."""
    return partial(jax.tree.map, lambda operand: _in_order(operands[operand.index], plan.layouts[operand.index]))


@native("exjax.linear", layout=_as_planned, condition=_has_plan(plans.LinearPlan))
def fused_linear(graph: Any, operands: Sequence[Array], ctx: Context) -> list[Array]:
    plan: plans.LinearPlan = _plan(ctx.node)
    bind = _binder(plan, operands)
    x = bind(plan.input)
    layers = [replace(layer, weights=bind(layer.weights), finish=layer.finish.map(bind)) for layer in plan.layers]
    input_scales = plan.input_scales and bind(plan.input_scales).reshape(*x.shape[:-1], 1)
    return linear(ctx.machine, x, layers, plan.packing, plan.microkernel, input_scales)


@native("exjax.convolution", layout=_as_planned, condition=_has_plan(plans.ConvolutionPlan))
def fused_convolution(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    plan: plans.ConvolutionPlan = _plan(ctx.node)
    bind = _binder(plan, operands)
    x = bind(plan.input)
    stages = [stage._replace(weight=bind(stage.weight), finish=stage.finish.map(bind)) for stage in plan.stages]
    if plan.algorithm is Algorithm.EXPANSION:
        return expansion(ctx.machine, x, *stages)
    if plan.algorithm is Algorithm.TRANSPOSED:
        return transposed(ctx.machine, x, *stages[0], output_padding=plan.output_padding)
    run = depthwise if plan.algorithm is Algorithm.DEPTHWISE else convolution
    return run(ctx.machine, x, *stages[0])


@native("exjax.group_norm", layout=_as_planned, condition=_has_plan(plans.GroupNormPlan))
def fused_group_norm(graph: Any, operands: Sequence[Array], ctx: Context) -> Array:
    plan: plans.GroupNormPlan = _plan(ctx.node)
    x, weight, bias, extras = _binder(plan, operands)((plan.input, plan.weight, plan.bias, plan.extras))
    return group_norm(ctx.machine, x, plan.groups, weight, bias, plan.eps, plan.epilogue, extras)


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
