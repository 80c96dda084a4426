"""The product of bytes with int32 sums, in the form that is fastest on the platform."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from exjax_kernels.registry import Ability, Function, kernel

# bfloat16 holds a byte exactly, and float32 the sum of this many products of two.
_EXACT_DEPTH = 512

# XLA uses a CPU's VNNI instructions, which are 2.5 times faster, only for uint8 × int8. `lax.dot_general` widens
# operands of different dtypes first, so that product needs a primitive of its own.
_mixed_dot = Primitive("uint8_int8_dot")
_mixed_dot.def_impl(jax.jit(_mixed_dot.bind, static_argnames="axis"))


@_mixed_dot.def_abstract_eval
def _result(rows: Any, weight: Any, axis: int) -> Any:
    return jax.core.ShapedArray((rows.shape[0], weight.shape[1 - axis]), np.int32)


def _lower(ctx: Any, rows: Any, weight: Any, axis: int) -> list[Any]:
    result = ir.RankedTensorType.get(ctx.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, rows, weight, stablehlo.DotDimensionNumbers.get([], [], [1], [axis]))]


mlir.register_lowering(_mixed_dot, _lower)


def _batch(operands: Sequence[Array], batched: Sequence[int | None], axis: int) -> tuple[Array, int]:
    rows, weight = operands
    if batched[1] is not None:
        return jax.vmap(partial(widened_product, axis=axis), tuple(batched))(rows, weight), 0
    rows = jnp.moveaxis(rows, batched[0] or 0, 0)
    total = _mixed_dot.bind(rows.reshape(rows.shape[0] * rows.shape[1], rows.shape[2]), weight, axis=axis)
    return total.reshape(*rows.shape[:2], total.shape[1]), 0


batching.primitive_batchers[_mixed_dot] = _batch


def byte_kernel(op: str, variant: str = "", **options: Any) -> Callable[[Function], Function]:
    """Decorate a kernel whose parameter `byte` is the dtype that it multiplies int8 by: uint8 with VNNI, or int8."""

    def decorate(fn: Function) -> Function:
        kernel(op, variant=variant, **options)(partial(fn, byte=np.int8))
        with_vnni = dict(options)
        with_vnni.update(platforms=["cpu"], features=["vnni"], abilities=Ability.BATCH | Ability.SHARD)
        kernel(op, variant=f"{variant} vnni".strip(), **with_vnni)(partial(fn, byte=np.uint8))
        return fn

    return decorate


def operand(x: Array, zero_point: Any, dtype: Any) -> tuple[Array, Any]:
    """The same values and their zero point, as the other kind of byte if need be."""
    if x.dtype == dtype:
        return x, zero_point
    flipped = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8) ^ 128, dtype)
    return flipped, zero_point + (128 if dtype == np.uint8 else -128)


def byte_product(rows: Array, weight: Array, axis: int) -> Array:
    """Rows from `operand` times an int8 matrix, summed over its `axis`."""
    if rows.shape[0] == 1:
        # XLA turns a single row into a loop of its own, many times slower than its library is with two.
        return byte_product(jnp.tile(rows, (2, 1)), weight, axis)[:1]
    if rows.dtype == np.uint8:
        return _mixed_dot.bind(rows, weight, axis=axis)
    return widened_product(rows, weight, axis)


def widened_product(rows: Array, weight: Array, axis: int) -> Array:
    return lax.platform_dependent(rows, weight, cuda=partial(_in_floats, axis=axis), default=partial(_dot, axis=axis))


def _dot(rows: Array, weight: Array, axis: int, dtype: Any = np.int32) -> Array:
    return lax.dot_general(rows, weight, (((1,), (axis,)), ((), ())), preferred_element_type=dtype)


def _in_floats(rows: Array, weight: Array, axis: int) -> Array:
    """XLA's product of int8 has given twice the right sums on an H200. This is as exact, and uses tensor cores too."""
    depth = rows.shape[1]
    if not isinstance(depth, int):
        return _dot(rows.astype(np.int32), weight.astype(np.int32), axis)
    piece = math.gcd(depth, _EXACT_DEPTH)
    # XLA converts slices in memory, but one batched product reads the bytes. Its sums must take less room than those.
    if depth and isinstance(rows.shape[0], int) and 4 * len(rows) < piece:
        a, b = (
            x.astype(jnp.bfloat16).reshape(len(x), depth // piece, piece)
            for x in (rows, weight.T if axis == 0 else weight)
        )
        return lax.dot_general(a, b, (((2,), (2,)), ((1,), (1,))), None, np.float32).astype(np.int32).sum(0, np.int32)
    total = jnp.zeros((rows.shape[0], weight.shape[1 - axis]), np.int32)
    for start in range(0, depth, _EXACT_DEPTH):
        span = start, min(start + _EXACT_DEPTH, depth)
        a, b = (lax.slice_in_dim(x, *span, axis=dim).astype(jnp.bfloat16) for x, dim in [(rows, 1), (weight, axis)])
        total += _dot(a, b, axis, np.float32).astype(np.int32)
    return total
