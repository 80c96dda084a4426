"""The backward ops of normalisation layers, from the statistics that the forward pass saved."""

from typing import Any

from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.backward.derived import asked_for
from exjax_kernels.xla.channels_last import along
from exjax_kernels.xla.nn.normalization import Axes, Results, affine, last_axes, other_axes
from exjax_kernels.xla.tables import aten

Gradients = list[Array | None]


def _backward(
    grad: Array, x: Array, mean: Array | None, rstd: Array, weight: Array | None, normalized: Axes, shared: Axes
) -> Results:
    """The gradients of the input, the weight and the bias. The parameters are the same along the `shared` axes.

    With no `normalized` axes the statistics are fixed, and with no `mean` the input is not centred.
    """
    grad, rstd = widen(grad), widen(rstd)
    unit, scaled = (widen(x) if mean is None else widen(x) - widen(mean)) * rstd, affine(grad, weight, None)
    if normalized:
        centred = scaled if mean is None else scaled - scaled.mean(normalized, keepdims=True)
        scaled = centred - unit * (scaled * unit).mean(normalized, keepdims=True)
    return scaled * rstd, (grad * unit).sum(shared), grad.sum(shared)


def _wanted(gradients: Results, mask: Any, input: Array, weight: Array | None, ctx: Context) -> Gradients:
    dtypes = input.dtype, *[(input if weight is None else weight).dtype] * 2
    return asked_for(list(map(cast, gradients, dtypes)), mask, ctx)


@kernel("aten.native_layer_norm_backward.default", "aten._fused_rms_norm_backward.default")
def layer_norm_backward(
    grad_out: Array,
    input: Array,
    normalized_shape: Axes,
    rstd: Array,
    weight: Array | None,
    output_mask: tuple[bool, ...],
    ctx: Context,
    mean: Array | None = None,
    bias: Array | None = None,
) -> Gradients:
    axes = last_axes(input, normalized_shape)
    gradients = _backward(grad_out, input, mean, rstd, weight, axes, other_axes(input, *axes))
    return _wanted(gradients[: 2 if mean is None else 3], output_mask, input, weight, ctx)


@kernel("aten.native_group_norm_backward.default")
def group_norm_backward(
    grad_out: Array,
    input: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: tuple[bool, ...],
    ctx: Context,
) -> Gradients:
    grad, x = (tensor.reshape(N, group, C // group, HxW) for tensor in (grad_out, input))
    mean, rstd = (statistic.reshape(N, group, 1, 1) for statistic in (mean, rstd))
    scale = None if weight is None else weight.reshape(group, C // group, 1)
    for_input, for_weight, for_bias = _backward(grad, x, mean, rstd, scale, (2, 3), (0, 3))
    gradients = for_input.reshape(input.shape), for_weight.ravel(), for_bias.ravel()
    return _wanted(gradients, output_mask, input, weight, ctx)


@kernel("aten.native_batch_norm_backward.default")
def batch_norm_backward(
    grad_out: Array,
    input: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    save_mean: Array,
    save_invstd: Array,
    train: bool,
    eps: float,
    output_mask: tuple[bool, ...] | None,
    ctx: Context,
) -> Gradients:
    statistics = (save_mean, save_invstd) if train else (running_mean, lax.rsqrt(widen(running_var) + eps))
    mean, rstd = (along(statistic, 1, input.ndim) for statistic in statistics)
    scale, shared = None if weight is None else along(weight, 1, input.ndim), other_axes(input, 1)
    gradients = _backward(grad_out, input, mean, rstd, scale, shared if train else (), shared)
    return _wanted(gradients, output_mask, input, weight, ctx)


@kernel(*aten("batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward"))
def vendor_batch_norm_backward(input: Array, save_var: Array, ctx: Context, **args: Any) -> Gradients:
    """In spite of its name, `save_var` is the reciprocal of the standard deviation."""
    saved = args["weight"], args["running_mean"], args["running_var"], args["save_mean"], save_var
    options = args.get("update", True), args.get("eps", 0), args.get("output_mask")
    return batch_norm_backward(args["grad_out" if "grad_out" in args else "grad_output"], input, *saved, *options, ctx)
