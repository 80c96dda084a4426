"""Branches, loops and fused nodes. A nested graph arrives as a function from its inputs to the list of its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_ir.graph import Node
from exjax_ir.op_def import ops_with
from exjax_ir.shape.sizes import symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.registry import kernel

Body = Callable[..., list[Any]]
Values = Sequence[Any]

_LOOPED = "carried_inputs", "additional_inputs"


def _truth(predicate: Any) -> Array:
    return jnp.asarray(predicate).reshape(()) != 0


@kernel(*ops_with(Trait.FUSED))
def fused(graph: Body, operands: Values) -> Values:
    return graph(*operands)


@kernel("higher_order.cond")
def cond(pred: Any, true_fn: Body, false_fn: Body, operands: Values, ctx: Context) -> Values:
    if isinstance(pred, bool | int):  # a test of sizes, which tracing settles
        return (true_fn if pred else false_fn)(*operands)
    branches = (ctx.threaded(lambda fn=fn: fn(*operands)) for fn in (true_fn, false_fn))
    ctx.effects, results = lax.cond(_truth(pred), *branches, ctx.effects)
    return results


def _branches_differ(node: Node) -> bool:
    """Whether the size of a result, or a Python number among them, depends on the branch that is taken."""
    known = {name for value in node.tensors for size in value.tensor.shape for name in symbols_of(size)}
    pairs = zip(node.args["true_fn"].outputs, node.args["false_fn"].outputs, node.types)
    return isinstance(getattr(node.args["pred"], "type", None), TensorType) and any(
        not isinstance(type, TensorType)
        or (getattr(a, "type", None) != getattr(b, "type", None) and set().union(*map(symbols_of, type.shape)) - known)
        for a, b, type in pairs
    )


@kernel("higher_order.cond", variant="sized", condition=_branches_differ, host=True, moves=("operands",))
def cond_on_host(pred: Any, true_fn: Body, false_fn: Body, operands: Values) -> Values:
    return (true_fn if pred else false_fn)(*operands)


@kernel("higher_order.while_loop")
def while_loop(cond_fn: Body, body_fn: Body, carried_inputs: Values, additional_inputs: Values, ctx: Context) -> Values:
    def test(carried: Values) -> Array:
        go_on = _truth(cond_fn(*carried, *additional_inputs)[0])
        # After a failed check the values mean nothing, and the loop might never end.
        return go_on if ctx.effects.failure is None else go_on & (ctx.effects.failure[0] == 0)

    def step(state: tuple[Values, Array]) -> tuple[Values, Array]:
        carried = body_fn(*state[0], *additional_inputs)
        return carried, test(carried)

    first = (list(carried_inputs), test(carried_inputs))
    body = ctx.threaded(step)
    ctx.effects, (results, _) = lax.while_loop(lambda loop: loop[1][1], lambda loop: body(*loop), (ctx.effects, first))
    return results


def _counts_in_python(node: Node) -> bool:
    return not all(isinstance(type, TensorType) for type in node.types)


@kernel("higher_order.while_loop", variant="counted", condition=_counts_in_python, host=True, moves=_LOOPED)
def while_loop_on_host(cond_fn: Body, body_fn: Body, carried_inputs: Values, additional_inputs: Values) -> Values:
    while cond_fn(*carried_inputs, *additional_inputs)[0]:
        carried_inputs = body_fn(*carried_inputs, *additional_inputs)
    return carried_inputs


@kernel("higher_order.scan")
def scan(combine_fn: Body, init: Values, xs: Values, additional_inputs: Values, ctx: Context) -> Values:
    body = ctx.threaded(combine_fn)

    def step(loop: Any, items: Any) -> tuple[Any, Values]:
        effects, results = body(loop[0], *loop[1], *items, *additional_inputs)
        return (effects, results[: len(init)]), results[len(init) :]

    (ctx.effects, carried), stacked = lax.scan(step, (ctx.effects, list(init)), list(xs))
    return [*carried, *stacked]


@kernel("higher_order.map_impl")
def map_impl(f: Body, xs: Values, pos_args: Values, ctx: Context) -> Values:
    return scan(f, (), xs, pos_args, ctx)
