"""Running sums, products and extremes."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import cast, index_dtype, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.casts import to_accumulator
from exjax_kernels.xla.reduction.reductions import pick

Scan = Callable[[Array, int], Array]


def _scan(scan: Scan, x: Array, dim: int) -> Array:
    return cast(scan(widen(x), dim % x.ndim), x.dtype) if x.ndim else x


@kernel("aten.cumsum.default")
def cumsum(self: Array, dim: int, dtype: np.dtype | None = None) -> Array:
    return _scan(lax.cumsum, to_accumulator(self, dtype), dim)


@kernel("aten.cumprod.default")
def cumprod(self: Array, dim: int, dtype: np.dtype | None = None) -> Array:
    return _scan(lax.cumprod, to_accumulator(self, dtype), dim)


@kernel("aten.logcumsumexp.default", "aten._logcumsumexp.default")
def logcumsumexp(self: Array, dim: int) -> Array:
    return _scan(lax.cumlogsumexp, self, dim)


def _running_extreme(scan: Scan, self: Array, dim: int) -> tuple[Array, Array]:
    """The latest of equal elements wins, and a NaN beats every number."""
    keys = jnp.atleast_1d(cast(self, np.int8) if self.dtype == np.bool_ else lax.stop_gradient(self))
    axis = dim % keys.ndim
    is_record = (keys == scan(keys, axis)) | jnp.isnan(keys)
    positions = lax.broadcasted_iota(index_dtype(), keys.shape, axis)
    return pick(self, lax.cummax(jnp.where(is_record, positions, 0), axis), dim, keepdim=True)


kernel("aten.cummax.default")(partial(_running_extreme, lax.cummax))
kernel("aten.cummin.default")(partial(_running_extreme, lax.cummin))
