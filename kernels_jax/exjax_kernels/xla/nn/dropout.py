"""Dropout. Outside training no key is drawn."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, float_type, result_type, widen
from exjax_kernels.registry import kernel

# The value that SELU tends to, negated.
_SELU_LIMIT = 1.7580993408473766


def keep_mask(shape: tuple[int, ...], p: float, ctx: Context) -> Array:
    """Drawn in float32, so that it is the same with x64 on and off."""
    return jax.random.bernoulli(ctx.next_key(), cast(1 - p, np.float32), shape)


def row_seeds(rows: tuple[int, ...], ctx: Context) -> Array:
    """One for each row of attention's scores."""
    return jax.random.bits(ctx.next_key(), (*rows, 1), np.uint32)


def kept_in_rows(seeds: Array, columns: Array, p: float) -> Array:
    """A hash of the row's seed and the key's number, so any kernel can draw any block again.

    It is MurmurHash3's finalizer, less the last step, which leaves the high bits as they are.
    """
    x = seeds + columns.astype(np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x >> 8) >= np.uint32(round(p * 2**24))


def _rescaled(x: Array, keep: Array, p: float) -> Array:
    return masked_scale(x, keep, 1 / (1 - p) if isinstance(p, Array) or p < 1 else 0)


def _self_normalized(x: Array, keep: Array, p: float) -> Array:
    """Dropped elements take SELU's limit; then an affine map restores mean 0 and variance 1."""
    scale = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5 if p < 1 else 0
    wide = widen(x)
    kept = cast(keep, wide.dtype)
    return cast(scale * (wide * kept + _SELU_LIMIT * (kept - 1 + p)), x.dtype)


def _register(name: str, apply: Callable[[Array, Array, float], Array], whole_channels: bool) -> None:
    @kernel(f"aten.{name}.default", f"aten.{name}_.default")
    def dropout(input: Array, p: float, train: bool, ctx: Context) -> Array:
        if not train or (not isinstance(p, Array) and p == 0):  # a scan traces a `p` that differs by layer
            return input
        shape = input.shape[:2] + (1,) * (input.ndim - 2) if whole_channels else input.shape
        return apply(input, keep_mask(shape, p, ctx), p)


_register("dropout", _rescaled, whole_channels=False)
_register("feature_dropout", _rescaled, whole_channels=True)
_register("alpha_dropout", _self_normalized, whole_channels=False)
_register("feature_alpha_dropout", _self_normalized, whole_channels=True)


@kernel("aten.native_dropout.default")
def native_dropout(input: Array, p: float, train: bool | None, ctx: Context) -> tuple[Array, Array]:
    if train is False or p == 0:
        return input, jnp.ones(input.shape, np.bool_)
    keep = keep_mask(input.shape, p, ctx)
    return _rescaled(input, keep, p), keep


@kernel("aten._fused_dropout.default")
def fused_dropout(self: Array, p: float, ctx: Context) -> tuple[Array, Array]:
    """Here `p` is the share that is kept."""
    result, keep = native_dropout(self, 1 - p, True, ctx)
    return result, cast(keep, np.uint8)


@kernel("aten.native_dropout_backward.default")
def masked_scale(grad_output: Array, mask: Array, scale: float) -> Array:
    """A product, not a selection: a dropped NaN stays NaN, as in PyTorch."""
    dtype = float_type(result_type(grad_output, mask))
    wide = widen(cast(grad_output, dtype))
    return cast(wide * cast(mask, wide.dtype) * scale, dtype)
