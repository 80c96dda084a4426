"""A block whose inner values a gradient computes again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.experimental.xla_metadata import set_xla_metadata

from exjax_ir.graph import CHECKPOINT
from exjax_kernels.context import Context
from exjax_kernels.registry import kernel
from exjax_kernels.xla.control_flow import Body, Values


@kernel(CHECKPOINT)
def checkpoint(graph: Body, operands: Values, ctx: Context) -> Values:
    """Only tracers pass through JAX, so that sizes stay Python numbers and concrete arrays concrete."""
    results: list[Any] = []

    def traced() -> dict[int, Any]:
        results[:] = graph(*operands)
        return {index: result for index, result in enumerate(results) if isinstance(result, Tracer)}

    block = jax.checkpoint(ctx.threaded(traced))
    is_compiled = isinstance(jnp.zeros(()) + 0, Tracer)
    ctx.effects, arrays = (
        _as_one_call(block, ctx.effects) if is_compiled and ctx.platform == "cpu" else block(ctx.effects)
    )
    return [arrays.get(index, result) for index, result in enumerate(results)]


def _as_one_call(fn: Callable[[Any], Any], operand: Any) -> Any:
    """JAX 0.10's CPU scheduler would compute all blocks again at the start, and hold them. It cannot split a call."""

    def block(operand: Any) -> Any:
        with set_xla_metadata(inlineable="true"):
            return fn(operand)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(block)(operand)
