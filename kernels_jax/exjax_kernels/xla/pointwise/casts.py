"""Changes of dtype."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import Operand, cast, compute_type, is_inexact
from exjax_kernels.registry import kernel


@kernel("aten._to_copy.default", "aten.to.device", "aten.to.dtype", "aten.to.dtype_layout")
@kernel("dim_order_ops._to_dim_order_copy.default")
def to(self: Operand, dtype: np.dtype | None = None, copy: bool = False, dim_order: object = None) -> Array:
    """`copy` and `dim_order` only say how PyTorch stores the result."""
    source = getattr(self, "dtype", None)
    if dtype is None or (source is not None and source == dtype):
        return jnp.asarray(self)
    if compute_type(dtype) == dtype or np.dtype(dtype).itemsize != 2:
        return cast(self, dtype)
    return cast(_rounded(cast(self, np.float32), np.dtype(dtype)), dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(wide: Array, dtype: np.dtype) -> Array:
    """XLA may drop a conversion to a half type that a widening follows, but never a `reduce_precision`.

    That op flushes subnormals, so they are left to the conversion, and so are gradients, which are often that small.
    """
    info = jnp.finfo(dtype)
    return jnp.where(jnp.abs(wide) < float(info.tiny), wide, lax.reduce_precision(wide, info.nexp, info.nmant))


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(*primals, dtype), tangents[0]))


@kernel("aten.to.other", "aten.type_as.default")
def type_as(self: Array, other: Array, copy: bool = False) -> Array:
    return to(self, other.dtype)


@kernel("aten.copy.default")
def copy(self: Array, src: Operand) -> Array:
    return jnp.broadcast_to(to(src, self.dtype), self.shape)


def to_accumulator(x: Array, dtype: np.dtype | None) -> Array:
    """The input of a sum or a product: cast to `dtype`, or without one, integers to int64."""
    return cast(x, np.int64) if dtype is None and not is_inexact(x.dtype) else to(x, dtype)
