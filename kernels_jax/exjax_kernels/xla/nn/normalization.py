"""Normalisation layers. None of them writes running statistics: `exjax.running_statistics` returns the new ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.channels_last import along, register_channels_last
from exjax_kernels.xla.spellings import one_result

Axes = tuple[int, ...]
Results = tuple[Array, ...]


def last_axes(x: Array, shape: Axes) -> Axes:
    return tuple(range(x.ndim - len(shape), x.ndim))


def other_axes(x: Array, *kept: int) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in kept and axis - x.ndim not in kept)


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    # Two passes, since E[x²] − E[x]² cancels when the mean is large.
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _normalize_channels(
    input: Array, mean: Array, rstd: Array, weight: Array | None, bias: Array | None, channel_axis: int
) -> Array:
    weight, bias = (None if vector is None else along(vector, channel_axis, input.ndim) for vector in (weight, bias))
    return cast(affine(widen(input) - mean, affine(rstd, weight, None), bias), input.dtype)


def _saved(statistics: Results, *tensors: Array | None) -> Results:
    """Statistics kept for the backward pass have the dtype of the first of `tensors` that is present."""
    dtype = next(tensor.dtype for tensor in tensors if tensor is not None)
    return tuple(cast(statistic, dtype) for statistic in statistics)


@kernel("aten.native_layer_norm.default")
def native_layer_norm(
    input: Array, normalized_shape: Axes, weight: Array | None, bias: Array | None, eps: float
) -> Results:
    x = widen(input)
    mean, variance = _moments(x, last_axes(x, normalized_shape))
    rstd = lax.rsqrt(variance + eps)
    output = cast(affine((x - mean) * rstd, weight, bias), input.dtype)
    return output, *_saved(lax.stop_gradient((mean, rstd)), weight, bias, input)


layer_norm = kernel("aten.layer_norm.default")(one_result(native_layer_norm))


@kernel("aten._fused_rms_norm.default")
def fused_rms_norm(input: Array, normalized_shape: Axes, weight: Array | None, eps: float | None) -> Results:
    x = widen(input)
    mean_square = jnp.square(x).mean(last_axes(x, normalized_shape), keepdims=True)
    rstd = lax.rsqrt(mean_square + (float(jnp.finfo(x.dtype).eps) if eps is None else eps))
    return cast(affine(x * rstd, weight, None), input.dtype), lax.stop_gradient(rstd)


kernel("aten.rms_norm.default")(one_result(fused_rms_norm))


@kernel("aten.native_group_norm.default")
def native_group_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
    channel_axis: int = 1,
) -> Results:
    spatial = other_axes(input, 0, channel_axis)

    def group_mean(x: Array) -> Array:
        return x.sum(spatial).reshape(N, group, C // group).sum(2) / (HxW * C // group)

    def spread(statistic: Array) -> Array:
        return jnp.expand_dims(jnp.repeat(statistic, C // group, axis=1), spatial)

    mean = group_mean(widen(input))
    rstd = lax.rsqrt(group_mean(jnp.square(widen(input) - spread(mean))) + eps)
    output = _normalize_channels(input, spread(mean), spread(rstd), weight, bias, channel_axis)
    return output, *_saved((mean, rstd), weight, bias, input)


@kernel("aten.group_norm.default")
def group_norm(
    input: Array, num_groups: int, weight: Array | None, bias: Array | None, eps: float, channel_axis: int = 1
) -> Array:
    area = math.prod(input.shape[axis] for axis in other_axes(input, 0, channel_axis))
    sizes = input.shape[0], input.shape[channel_axis], area
    return native_group_norm(input, weight, bias, *sizes, num_groups, eps, channel_axis)[0]


@kernel("aten.native_batch_norm.default", "aten._native_batch_norm_legit.default")
@kernel("aten._native_batch_norm_legit.no_stats", "aten._native_batch_norm_legit_no_training.default")
def native_batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> Results:
    x = widen(input)
    if training or running_mean is None or running_var is None:
        mean, variance = _moments(x, other_axes(x, channel_axis))
    else:
        mean, variance = (along(cast(vector, x.dtype), channel_axis, x.ndim) for vector in (running_mean, running_var))
    rstd = lax.rsqrt(variance + eps)
    if training:  # PyTorch normalises with the statistics that it saves, which may be rounded to half precision
        mean, rstd = (cast(saved, x.dtype) for saved in _saved((mean, rstd), weight, bias, running_mean, input))
    saved = (mean.ravel(), rstd.ravel()) if training else (jnp.zeros(0, x.dtype),) * 2
    output = _normalize_channels(input, mean, rstd, weight, bias, channel_axis)
    return output, *_saved(lax.stop_gradient(saved), weight, bias, running_mean, input)


batch_norm = kernel("aten.batch_norm.default")(one_result(native_batch_norm))
register_channels_last(batch_norm, "aten.batch_norm.default", vectors=4)
register_channels_last(group_norm, "aten.group_norm.default", vectors=2)
register_channels_last(native_group_norm, "aten.native_group_norm.default", vectors=2)


@kernel("aten.instance_norm.default")
def instance_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Array:
    if use_input_stats:
        channels = input.reshape(1, input.shape[0] * input.shape[1], *input.shape[2:])
        weight, bias = (None if v is None else jnp.tile(v, input.shape[0]) for v in (weight, bias))
        return batch_norm(channels, weight, bias, None, None, True, momentum, eps).reshape(input.shape)
    return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)


@kernel("exjax.running_statistics", "exjax.running_statistics.default")
def running_statistics(
    input: Array, running_mean: Array, running_var: Array, momentum: float, per_instance: bool = False
) -> Results:
    """The running mean and (unbiased) variance after a training step of batch norm, or of instance norm."""
    if input.size == 0:
        return running_mean, running_var
    axes = other_axes(input, 0, 1) if per_instance else other_axes(input, 1)
    count = math.prod(input.shape[axis] for axis in axes)
    mean, variance = _moments(widen(lax.stop_gradient(input)), axes)
    return tuple(
        cast((1 - momentum) * widen(old) + momentum * new.mean(0).ravel(), old.dtype)
        for old, new in [(running_mean, mean), (running_var, variance * count / (count - 1))]
    )


@kernel("aten._native_batch_norm_legit_functional.default")
def batch_norm_functional(**args: Any) -> Results:
    """The results of `native_batch_norm`, and then the new running statistics."""
    results, running = native_batch_norm(**args), (args["running_mean"], args["running_var"])
    return *results, *(running_statistics(args["input"], *running, args["momentum"]) if args["training"] else running)


def _with_reserve(norm: Callable[..., Results], **args: Any) -> Results:
    """These also return cuDNN's workspace, which is empty anywhere else."""
    output, mean, rstd, *running = norm(**args)
    return output, mean, rstd, jnp.zeros(0, jnp.uint8), *running


kernel("aten._batch_norm_no_update.default")(partial(_with_reserve, native_batch_norm, training=False))
kernel("aten._batch_norm_with_update.default")(partial(_with_reserve, native_batch_norm, training=True))
kernel("aten._batch_norm_with_update_functional.default")(partial(_with_reserve, batch_norm_functional, training=True))


@kernel("aten._weight_norm_interface.default")
def weight_norm_interface(v: Array, g: Array, dim: int = 0) -> Results:
    # To weight norm, -1 means no axis at all.
    axes = None if dim == -1 else other_axes(v, dim)
    norm = jnp.sqrt(jnp.square(widen(v)).sum(axes, keepdims=True))
    return cast(widen(v) * (widen(g) / norm), v.dtype), lax.stop_gradient(norm.reshape(g.shape))


kernel("aten._weight_norm.default")(one_result(weight_norm_interface))
