"""A block whose inner values a gradient computes again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive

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

    saves = ctx.policy is not None and ctx.policy is not jax.checkpoint_policies.nothing_saveable
    block = jax.checkpoint(ctx.threaded(traced), policy=_SeeingThrough(ctx.policy) if ctx.policy and saves else None)
    is_compiled = isinstance(jnp.zeros(()) + 0, Tracer)
    ctx.effects, arrays = (
        _as_one_call(block, ctx.effects) if is_compiled and ctx.platform == "cpu" else block(ctx.effects)
    )
    return [arrays.get(index, result) for index, result in enumerate(results)]


@dataclass(frozen=True)
class _SeeingThrough:
    """A policy that judges a primitive of ours, such as a native linear layer, by the ops that it stands for."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Primitive, *operands: Any, **params: Any) -> Any:
        own = self.policy(primitive, *operands, **params)
        if not primitive.name.startswith("exjax_"):
            return own
        plain = getattr(params.get("function"), "plain", None)
        meaning = jax.make_jaxpr(plain)(*operands) if plain else params.get("jaxpr")
        verdicts = (self(e.primitive, *(x.aval for x in e.invars), **e.params) for e in _equations(meaning))
        return next((verdict for verdict in verdicts if verdict != own), own)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in getattr(jaxpr, "eqns", ()):
        yield equation
        for param in equation.params.values():
            yield from _equations(param)


def _as_one_call(fn: Callable[[Any], Any], operand: Any) -> Any:
    """JAX 0.10's CPU scheduler would compute all blocks again at the start, and hold them. It cannot split a call."""

    def block(operand: Any) -> Any:
        with set_xla_metadata(inlineable="true"):
            return fn(operand)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(block)(operand)
