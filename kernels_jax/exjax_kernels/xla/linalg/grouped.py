"""Products of groups of rows with a matrix each, as in a mixture of experts."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type
from exjax_kernels.registry import kernel


@kernel("transformers.grouped_mm_fallback.default")
def grouped_rows(input: Array, weight: Array, offs: Array, ctx: Context) -> Array:
    """`offs` holds the end of each group. Rows after the last one give zeros."""
    sizes = cast(jnp.diff(offs, prepend=0), np.int32)
    return cast(lax.ragged_dot(input, weight, sizes, ctx.precision, compute_type(input.dtype)), input.dtype)


@kernel("aten._grouped_mm.default")
def grouped_mm(self: Array, mat2: Array, offs: Array | None, ctx: Context) -> Array:
    if offs is None:
        wide = jnp.matmul(self, mat2, precision=ctx.precision, preferred_element_type=compute_type(self.dtype))
        return cast(wide, self.dtype)
    if (self.ndim, mat2.ndim) != (2, 3):
        raise UnsupportedError("only the rows of a matrix can be grouped, with a stack of matrices as `mat2`")
    return grouped_rows(self, mat2, offs, ctx)
