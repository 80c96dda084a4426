"""Linear layers whose weights are integers or halves."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.gpu.matrices import Matrix, multiply
from exjax.backends.gpu.reductions import reduce_products, rows_in_a_set
from exjax_ir.graph import Node
from exjax_ir.quantization import Quantization
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import Ability, Registry, kernel
from exjax_kernels.xla.quantized.narrow import LINEAR, rounded_input

registry = Registry()

# At about this many rows, a reduction's arithmetic takes as long as writing the weight's floats and reading them back.
_FEW_ROWS = 16


def narrow_linear(
    input: Array,
    bias: Array | None,
    input_bits: int | None,
    input_group: int,
    steps: Array | None,
    ctx: Context,
    may_reduce: bool,
    **arrays: Any,
) -> Array:
    matrix, (*batch, depth) = Matrix(**arrays), input.shape
    count = math.prod(batch)
    rows = rounded_input(input, input_bits, input_group, steps).reshape(count, depth)
    if may_reduce and isinstance(count, int) and 0 < count <= (1 if matrix.is_only_converted else _FEW_ROWS):
        sets = rows.reshape(rows_in_a_set(matrix, count), -1, depth)
        total = reduce_products(sets, matrix, partial(_for_each, count=sets.shape[1])).reshape(count, -1)
    else:
        total = multiply(rows, matrix, ctx, input.dtype if bias is None else None)
    total = total if bias is None else total + cast(bias, total.dtype)
    return cast(total, input.dtype).reshape(*batch, len(matrix.weight))


def _for_each(array: Array, count: int) -> Array:
    """For so many sets of rows. If XLA could tell that they are the same, it might unpack them once, into memory."""
    if count == 1 or not np.issubdtype(array.dtype, np.integer):
        return jnp.broadcast_to(array[:, None], (len(array), count, array.shape[1]))
    return array[:, None] | lax.optimization_barrier(jnp.zeros((count, 1), array.dtype))


def _may_have_few_rows(node: Node) -> bool:
    return math.prod(size for size in node.args["input"].tensor.shape[:-1] if isinstance(size, int)) <= _FEW_ROWS


# Under `vmap`, one row may stand for thousands.
_UNBATCHED = Ability.SHARD | Ability.EXPORT
kernel(LINEAR, registry=registry, variant="reduction", condition=_may_have_few_rows, abilities=_UNBATCHED)(
    partial(narrow_linear, may_reduce=True)
)
kernel(LINEAR, registry=registry, variant="tensor cores")(partial(narrow_linear, may_reduce=False))


@kernel("aten._weight_int8pack_mm.default", registry=registry, variant="tensor cores")
def weight_int8pack_mm(self: Array, mat2: Array, scales: Array, ctx: Context) -> Array:
    by_row = Quantization(mat2.dtype).with_tables((1, None), scales, None)
    return multiply(self, Matrix(mat2, by_row, scales[:, None]), ctx, self.dtype)
