"""Softmax and its relatives."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import cast, promoting, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.casts import to
from exjax_kernels.xla.reduction.reductions import Dims, reduced_axes, total


def _maximum(x: Array, dim: Dims) -> Array:
    """The shift that keeps `exp` in range. It may miss a NaN, which the sum of the exponentials then carries."""
    return jnp.max(lax.stop_gradient(x), reduced_axes(x, dim), keepdims=True, initial=-math.inf)


@kernel("aten.softmax.int", "aten._softmax.default", "aten.special_softmax.default")
def softmax(self: Array, dim: int, dtype: np.dtype | None = None, half_to_float: bool = False) -> Array:
    self = widen(self) if half_to_float else to(self, dtype)
    x = widen(self)
    weights = jnp.exp(x - _maximum(x, dim))
    return cast(weights / total(weights, dim, keepdim=True), self.dtype)


@kernel("aten.log_softmax.int", "aten._log_softmax.default", "aten.special_log_softmax.default")
def log_softmax(self: Array, dim: int, dtype: np.dtype | None = None, half_to_float: bool = False) -> Array:
    self = widen(self) if half_to_float else to(self, dtype)
    x = widen(self)
    shifted = x - _maximum(x, dim)
    # Along the last dim, PyTorch rounds the sum and its logarithm to a half type.
    stored = self.dtype if dim in (-1, x.ndim - 1) else x.dtype
    log_sum = jnp.log(cast(total(jnp.exp(shifted), dim, keepdim=True), stored))
    return cast(shifted - widen(log_sum), self.dtype)


@kernel("aten._safe_softmax.default")
def safe_softmax(self: Array, dim: int, dtype: np.dtype | None = None) -> Array:
    """A row that is wholly masked with -inf gives zeros."""
    masked = jnp.isneginf(self).all(reduced_axes(self, dim), keepdims=True)
    return jnp.where(masked, 0, softmax(jnp.where(masked, 0, self), dim, dtype))


@kernel("aten.logsumexp.default", "aten.special_logsumexp.default")
@promoting(floating=True)
def logsumexp(self: Array, dim: Dims, keepdim: bool = False) -> Array:
    shift = _maximum(self.real, dim)
    shift = jnp.where(jnp.isinf(shift), 0, shift)
    result = jnp.log(total(jnp.exp(self - shift), dim, keepdim))
    return result + shift.reshape(result.shape)


@kernel("aten._softmax_backward_data.default")
@promoting("grad_output", "output")
def softmax_backward(grad_output: Array, output: Array, dim: int, input_dtype: np.dtype) -> Array:
    return cast(output * (grad_output - total(grad_output * output, dim, keepdim=True)), input_dtype)


@kernel("aten._log_softmax_backward_data.default")
@promoting("grad_output", "output")
def log_softmax_backward(grad_output: Array, output: Array, dim: int, input_dtype: np.dtype) -> Array:
    return cast(grad_output - jnp.exp(output) * total(grad_output, dim, keepdim=True), input_dtype)
