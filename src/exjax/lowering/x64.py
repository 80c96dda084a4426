"""Computing in 64 bits inside a function whose caller has x64 off.

JAX carries a 64-bit array through `jit`, `scan` and the rest in either mode. But it differentiates, batches and lowers
an op after the `with jax.enable_x64()` around that op has ended, and many of its rules then narrow their own constants.
So the ops go into one primitive, whose rules enter the scope again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.core import Tracer
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from exjax_kernels import jax_private
from exjax_kernels.dtypes import is_inexact
from exjax_kernels.settings import standard_settings

Tree = TypeVar("Tree")


def is_traced(operands: Any) -> bool:
    """Whether what is computed from a pytree would be a tracer. Under `jit`, that holds even for constants."""
    return any(isinstance(leaf, Tracer) for leaf in (*jax.tree.leaves(operands), jax.lax.iota("int32", 1)))


def with_x64(compute: Callable[[], Tree]) -> Tree:
    """`compute()` with x64 on, under any transformation. It closes over its operands, and may give any pytree."""
    found: list[Any] = []

    def traced() -> dict[int, Any]:
        leaves, structure = jax.tree.flatten(compute())
        tracers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tracer)}
        found[:] = [None if index in tracers else leaf for index, leaf in enumerate(leaves)], structure
        return tracers

    with jax.enable_x64(True), standard_settings():
        closed, places = jax.make_jaxpr(traced, return_shape=True)()
        results = _primitive.bind(*closed.consts, jaxpr=closed.jaxpr)
    # An operand that comes back unchanged, such as the random key, must not turn batched under `vmap`.
    operands = {id(variable): operand for variable, operand in zip(closed.jaxpr.constvars, closed.consts)}
    leaves, structure = found
    for index, variable, result in zip(places, closed.jaxpr.outvars, results):
        leaves[index] = operands.get(id(variable), result)
    return jax.tree.unflatten(structure, leaves)


def _run(*operands: Any, jaxpr: Jaxpr) -> list[Any]:
    with jax.enable_x64(True), standard_settings():
        return jax.core.eval_jaxpr(jaxpr, operands)


def _restricted(
    jaxpr: Jaxpr, operands: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]
) -> Callable[..., tuple[list[Any], list[Any]]]:
    """A function of the operands at `inputs`, which gives the results at `outputs`, and then all the results."""

    def restricted(*arrays: Any) -> tuple[list[Any], list[Any]]:
        given = dict(zip(inputs, arrays))
        results = _run(*(given.get(index, operand) for index, operand in enumerate(operands)), jaxpr=jaxpr)
        return [results[index] for index in outputs], results

    return restricted


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr) -> tuple[list[Any], list[Any]]:
    """Two calls: one gives the results and the residuals, and the other is linear, so that it can be transposed."""
    inputs = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    types: list[Any] = [variable.aval for variable in jaxpr.outvars]
    outputs = [index for index, type in enumerate(types) if is_inexact(type.dtype)]
    function = _restricted(jaxpr, operands, inputs, outputs)
    _, linear, results = with_x64(lambda: jax.linearize(function, *(operands[i] for i in inputs), has_aux=True))
    found = dict(zip(outputs, with_x64(lambda: linear(*(tangents[i] for i in inputs)))))
    return results, [found.get(index, ad.Zero(type.to_tangent_aval())) for index, type in enumerate(types)]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr) -> list[Any]:
    inputs = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    outputs = [index for index, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    function = _restricted(jaxpr, operands, inputs, outputs)

    def pull_back() -> Sequence[Any]:
        transposed = jax.linear_transpose(lambda *xs: function(*xs)[0], *(operands[i].aval for i in inputs))
        return transposed([cotangents[index] for index in outputs])

    found = dict(zip(inputs, with_x64(pull_back))) if outputs else {}
    return [found.get(index) for index in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Jaxpr) -> tuple[list[Any], list[int]]:
    results = with_x64(lambda: jax.vmap(lambda *xs: _run(*xs, jaxpr=jaxpr), tuple(axes))(*operands))
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, jaxpr: Jaxpr) -> Any:
    ctx = jax_private.with_int64_sizes(ctx)
    with jax.enable_x64(True), standard_settings():
        return mlir.lower_fun(lambda *xs: _run(*xs, jaxpr=jaxpr), multiple_results=True)(ctx, *operands)


_primitive = Primitive("exjax_x64")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(lambda *_, jaxpr: ([variable.aval for variable in jaxpr.outvars], jaxpr.effects))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
