"""A function that is traced and emitted once, however often it is called.

`jax.jit` does that too, but adds a scope of its own, which would cut a module's path in two.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval


def traced_once(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """For arguments like `examples`, and only under `jit`: it can be neither differentiated nor batched."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    body, structure = _Body(closed.jaxpr, closed.consts), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, _primitive.bind(*jax.tree.leaves(args), **body.params))


@dataclass(eq=False)
class _Body:
    jaxpr: Jaxpr
    constants: Sequence[Any]
    _pruned: dict[tuple[bool, ...], tuple[_Body, list[bool]]] = field(default_factory=dict)

    def __call__(self, *operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, self.constants, *operands)

    @property
    def params(self) -> dict[str, Any]:
        """JAX searches a primitive's jaxprs for ops that must be told their devices, as cuDNN's attention must."""
        return {"body": self, "jaxpr": self.jaxpr}

    def pruned(self, used: tuple[bool, ...]) -> tuple[_Body, list[bool]]:
        """What gives only the `used` results, and which operands it reads. Calls that use the same still share it."""
        if used not in self._pruned:
            jaxpr, read = partial_eval.dce_jaxpr(self.jaxpr, used)
            self._pruned[used] = _Body(jaxpr, self.constants), read
        return self._pruned[used]


def _prune(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    call: JaxprEqn = others[-1]  # JAX 0.12 passes a list of live operands before it
    body, read = call.params["body"].pruned(tuple(used))
    if not any(used) and not body.jaxpr.effects:
        return read, None
    operands, results = list(itertools.compress(call.invars, read)), list(itertools.compress(call.outvars, used))
    return read, call.replace(invars=operands, outvars=results, params=body.params, effects=body.jaxpr.effects)


_primitive = Primitive("exjax_call")
_primitive.multiple_results = True
_primitive.def_impl(lambda *operands, body, jaxpr: body(*operands))
_primitive.def_effectful_abstract_eval(lambda *_, body, jaxpr: ([v.aval for v in jaxpr.outvars], jaxpr.effects))
partial_eval.dce_rules[_primitive] = _prune
mlir.register_lowering(_primitive, lambda ctx, *arrays, body, jaxpr: mlir.lower_fun(body)(ctx, *arrays), inline=False)
