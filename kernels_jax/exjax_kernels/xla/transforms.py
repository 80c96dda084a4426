"""Nested graphs under JAX's transformations. A graph arrives as a function from its inputs to a list of outputs."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context, Effects
from exjax_kernels.registry import kernel
from exjax_kernels.xla.control_flow import Body, Values
from exjax_kernels.xla.reverse_only import reverse_only


@kernel("exjax.vmap")
def vmap(
    graph: Body,
    batched: Values,
    operands: Values,
    in_dims: Sequence[int],
    out_dims: Sequence[int],
    size: int,
    same_draws: bool,
    ctx: Context,
) -> Values:
    key, failure = (None if ctx.effects.key is None else ctx.next_key()), ctx.effects.failure
    keys = key if key is None or same_draws else jax.random.split(key, size)

    def on_item(key: Array | None, *items: Array) -> tuple[Any, Values]:
        effects, results = ctx.threaded(graph)(Effects(key, failure), *items, *operands)
        return effects.failure, results

    in_axes = None if same_draws else 0, *in_dims
    failures, results = jax.vmap(on_item, in_axes, (0, list(out_dims)), axis_size=size)(keys, *batched)
    if failure is not None and size != 0:
        ctx.effects = ctx.effects._replace(failure=failures[jnp.argmax(failures[:, 0] != 0)])
    return results


@kernel("exjax.jvp")
def jvp(graph: Body, primals: Values, tangents: Values, operands: Values, ctx: Context) -> Array:
    """The program computes the primal as well, and makes its checks there."""
    tangents = [tangent.astype(primal.dtype) for primal, tangent in zip(primals, tangents)]
    (result,), (tangent,) = jax.jvp(
        lambda *xs: ctx.threaded(graph)(Effects(), *xs, *operands)[1], list(primals), tangents
    )
    return tangent if tangent.dtype == result.dtype else jnp.zeros_like(result)


@kernel("exjax.custom_backward")
def custom_backward(
    backward: Body, outputs: Values, inputs: Values, operands: Values, name: str, ctx: Context
) -> Values:
    """`outputs`, whose gradient goes to `inputs` by way of `backward(*outputs, *cotangents, *operands)`."""
    arrays = [operand if isinstance(operand, Array) else None for operand in operands]
    key = (
        None
        if ctx.effects.key is None
        else jax.random.fold_in(ctx.effects.key, zlib.crc32(repr(ctx.node).encode()) >> 1)
    )
    dtypes = [x.dtype for x in inputs]

    @jax.custom_vjp
    def attach(outputs: Values, inputs: Values, saved: Any) -> Values:
        return outputs

    def guarded(*arguments: Any) -> Values:
        return attach(*reverse_only(arguments, name))

    def forward(outputs: Values, inputs: Values, saved: Any) -> tuple[Values, Any]:
        results = guarded(outputs, inputs, saved)  # so that a second derivative of a saved result is custom too
        return results, (results, saved)

    def reverse(residuals: Any, cotangents: Values) -> tuple[None, Values, None]:
        results, (key, arrays) = residuals
        others = [operand if array is None else array for operand, array in zip(operands, arrays)]
        # For complex numbers, JAX's cotangents are the conjugates of PyTorch's gradients.
        given = [jnp.conj(g) if g.dtype == y.dtype else jnp.zeros_like(y) for g, y in zip(cotangents, results)]
        _, gradients = ctx.threaded(backward)(Effects(key), *results, *given, *others)
        return None, [jnp.conj(gradient).astype(dtype) for gradient, dtype in zip(gradients, dtypes)], None

    attach.defvjp(forward, reverse)
    return guarded(list(outputs), list(inputs), (key, arrays))
