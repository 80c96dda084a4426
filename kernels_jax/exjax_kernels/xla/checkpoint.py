"""A block whose inner values a gradient computes again."""

from collections.abc import Callable, Iterable, Iterator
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

    policy = None if ctx.policy is jax.checkpoint_policies.nothing_saveable else ctx.policy
    block = jax.checkpoint(ctx.threaded(traced), policy=policy and _SeeingThrough(policy))
    is_compiled = isinstance(jnp.zeros(()) + 0, Tracer)
    ctx.effects, arrays = (
        _as_one_call(block, ctx.effects) if is_compiled and ctx.platform == "cpu" else block(ctx.effects)
    )
    return [arrays.get(index, result) for index, result in enumerate(results)]


@dataclass(frozen=True)
class _SeeingThrough:
    """A policy that judges a primitive of ours, such as a native linear layer, by the ops that it stands for.

    Only the primitive's results can be saved, so attention's scores never are.
    """

    policy: Callable[..., Any]

    def __call__(self, primitive: Primitive, *operands: Any, **params: Any) -> Any:
        own = self.policy(primitive, *operands, **params)
        if not primitive.name.startswith("exjax_"):
            return own
        meanings = (jax.make_jaxpr(p.plain)(*operands) if hasattr(p, "plain") else p for p in params.values())
        verdicts = (self(e.primitive, *(x.aval for x in e.invars), **e.params) for e in _equations(meanings))
        return next((verdict for verdict in verdicts if verdict != own), own)


def _equations(params: Iterable[Any]) -> Iterator[Any]:
    """Those of each parameter that is a jaxpr or holds one, at any depth."""
    for param in params:
        for equation in getattr(getattr(param, "jaxpr", param), "eqns", ()):
            yield equation
            yield from _equations(equation.params.values())


def _as_one_call(fn: Callable[[Any], Any], operand: Any) -> Any:
    """JAX 0.10's CPU scheduler would compute all blocks again at the start, and hold them. It cannot split a call."""

    def block(operand: Any) -> Any:
        with set_xla_metadata(inlineable="true"):
            return fn(operand)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(block)(operand)
