"""A model's repeated blocks, as one loop over their stacked weights."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from exjax_ir.graph import SCAN, Value
from exjax_ir.layout import convert
from exjax_kernels.context import Context, Effects
from exjax_kernels.registry import kernel
from exjax_kernels.xla.control_flow import Body, Values


@kernel(SCAN)
def scan_blocks(
    graph: Body,
    operands: Values,
    numbers: Sequence[Sequence[float]],
    carried: int,
    stacked: int,
    length: int,
    ctx: Context,
) -> Values:
    """The first operands are `carried` from turn to turn, the next are `stacked`, and all turns share the rest.

    The graph takes them in that order, and then its turn's item of each list of `numbers`. It gives what is carried
    next, and then the values to stack. The loop carries each array in the layout that the graph takes.
    """
    assert ctx.node
    inputs, outputs = ctx.node.args["graph"].inputs, ctx.node.args["graph"].outputs
    shared_from = carried + stacked
    shared = list(map(_laid_out, operands[shared_from:], inputs[shared_from:]))

    def turn(carry: Values, slices: Values, own_numbers: Values) -> tuple[Values, Values]:
        results = graph(*carry, *map(_laid_out, slices, inputs[carried:]), *shared, *own_numbers)
        results = [convert(result, value.tensor.layout, ()) for result, value in zip(results, outputs)]
        return list(map(_laid_out, results[:carried], inputs)), results[carried:]

    def step(loop: tuple[Effects, Values], items: tuple[Values, Values]) -> tuple[Any, Values]:
        effects, (carry, results) = ctx.threaded(turn)(*loop, *items)
        return (effects, carry), results

    first = list(map(_laid_out, operands[:carried], inputs))
    items = list(operands[carried:shared_from]), list(map(jnp.array, numbers))
    (ctx.effects, last), stacks = lax.scan(step, (ctx.effects, first), items, length)
    return [*(convert(array, value.tensor.layout, ()) for array, value in zip(last, inputs)), *stacks]


def _laid_out(operand: Any, value: Value) -> Any:
    return convert(operand, (), value.tensor.layout) if hasattr(value.type, "layout") else operand
