"""Where an export has lost something: these ops refuse what depends on the loss, and let all else run."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from exjax_ir.errors import InputError, UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.registry import kernel


@kernel("exjax.require_equal")
def require_equal(self: Array, other: Array, cause: str, ctx: Context) -> None:
    """Unlike other checks, this one refuses a traced function, which could not raise if it failed."""
    if self is other:
        return
    is_equal = jnp.array_equal(self, other, equal_nan=True)
    if not isinstance(is_equal, jax.core.Tracer):
        if not is_equal:
            raise InputError(f"the two differ, and {cause}")
    elif ctx.effects.failure is not None and ctx.can_raise:
        ctx.check(is_equal, f"the two differ, and {cause}")
    else:
        raise UnsupportedError(f"two traced arrays cannot be shown to be equal, and {cause}")


@kernel("exjax.lost_backward")
def lost_backward(self: Array, inputs: Sequence[Array], cause: str) -> Array:
    """`self`, whose derivative with respect to `inputs` is not known."""

    @jax.custom_jvp
    def attach(value: Array, inputs: Sequence[Array]) -> Array:
        return value

    @attach.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value = attach(*primals)
        total = sum(jnp.sum(tangent).real for tangent in jax.tree.leaves(tangents))
        unknown = _unknown_tangent.bind(total, cause=cause)
        return value, jnp.broadcast_to(unknown.astype(value.dtype), value.shape)

    return attach(self, list(inputs))


def _refuse(*operands: Any, cause: str) -> NoReturn:
    raise UnsupportedError(
        f"the gradient is not known, since {cause}. To take the derivative of the forward's ops in its place, "
        "pass forward_derivative=True to to_jax or to_flax"
    )


# JAX takes the derivative of all that a function computes, and then drops what the result does not need. So the
# refusal waits until this tangent is computed, or a cotangent reaches it.
_unknown_tangent = Primitive("unknown_tangent")
_unknown_tangent.def_abstract_eval(lambda tangent, cause: tangent)
_unknown_tangent.def_impl(_refuse)
mlir.register_lowering(_unknown_tangent, _refuse)
ad.deflinear2(_unknown_tangent, _refuse)
batching.primitive_batchers[_unknown_tangent] = lambda operands, dims, cause: (
    _unknown_tangent.bind(*operands, cause=cause),
    dims[0],
)
