"""A traced function cannot raise on a value, so it shows a failed check in its results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.lowering.x64 import with_x64
from exjax_ir.graph import Value
from exjax_ir.program import OutputKind, Program
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, is_inexact
from exjax_kernels.settings import standard_settings


def visible_outputs(program: Program) -> dict[int, np.dtype]:
    """The place and dtype of each tensor that the model returns; or, if there is none, of each that it writes."""
    outputs = zip(program.graph_signature.output_specs, program.graph.outputs)
    tensors = [
        (spec.kind, index, value.type.dtype)
        for index, (spec, value) in enumerate(outputs)
        if isinstance(value, Value) and isinstance(value.type, TensorType)
    ]
    returned = {index: dtype for kind, index, dtype in tensors if kind is OutputKind.USER_OUTPUT}
    return returned or {index: dtype for _, index, dtype in tensors}


@standard_settings()
def show_failure(program: Program, outputs: Sequence[Any], ctx: Context) -> list[Any]:
    """The outputs, of which the visible ones are marked if one of the checks in `ctx` has failed."""
    if not ctx.checks or ctx.effects.failure is None:
        return list(outputs)
    failed = ctx.effects.failure[0] != 0
    if not isinstance(failed, jax.core.Tracer) and not failed:
        return list(outputs)
    shown = list(outputs)
    for index in visible_outputs(program):
        output = outputs[index]
        mark = partial(_marked_float if is_inexact(output.dtype) else _marked, ctx.platform, output, failed)
        shown[index] = mark() if canonical(output.dtype) == output.dtype else with_x64(mark)
    return shown


def _marked(platform: str, result: Array, failed: Array) -> Array:
    if platform == "gpu":  # where XLA would wait for the device to learn a loop's count
        return jnp.where(failed, _filled(result), result)
    # A loop of one step or none works in place. A `where` or a `cond` would copy the result at every call.
    return lax.while_loop(lambda loop: loop[0], lambda loop: (loop[0] & False, _filled(loop[1])), (failed, result))[1]


def _filled(result: Array) -> Array:
    if is_inexact(result.dtype):  # NaN that is there already shows which rows read a bad index
        return jnp.where(jnp.isnan(result).any(), result, np.array(np.nan, result.dtype))
    if result.dtype == np.bool_:
        return jnp.ones_like(result)
    limits = jnp.iinfo(result.dtype)
    return jnp.full_like(result, limits.min if limits.min < 0 else limits.max)


_marked_float = jax.custom_jvp(_marked, nondiff_argnums=(0,))


@_marked_float.defjvp
@standard_settings()
def _marked_float_jvp(platform: str, primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    result, failed = primals
    factor = jnp.where(failed, np.array(np.nan, result.dtype), np.array(1, result.dtype))
    return _marked_float(platform, result, failed), tangents[0] * factor
