"""cuDNN's and MIOpen's spellings of batch norm, convolution and sampling."""

from typing import Any

from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar
from exjax_kernels.registry import kernel
from exjax_kernels.xla.nn.convolution import convolution
from exjax_kernels.xla.nn.grid_sampling import affine_grid, grid_sampler
from exjax_kernels.xla.nn.normalization import native_batch_norm
from exjax_kernels.xla.pointwise.activations import add_relu, relu
from exjax_kernels.xla.scratch import with_scratch
from exjax_kernels.xla.tables import aten


@kernel(*aten("cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index"))
def batch_norm(training: bool, ctx: Context, **args: Any) -> list[Any]:
    tensors = {name: args[name] for name in ("input", "weight", "bias", "running_mean", "running_var")}
    results = native_batch_norm(**tensors, training=training, eps=args["eps" if "eps" in args else "epsilon"])
    return with_scratch(ctx, *results[: 3 if training else 1])


@kernel(*aten("cudnn_convolution miopen_convolution miopen_depthwise_convolution"))
@kernel(*aten("cudnn_convolution_transpose miopen_convolution_transpose"))
def convolve(self: Array, ctx: Context, bias: Array | None = None, **args: Any) -> Array:
    shared = {name: args[name] for name in ("weight", "stride", "padding", "dilation", "groups")}
    transposed, output_padding = "output_padding" in args, args.get("output_padding") or (0,)
    return convolution(self, bias=bias, transposed=transposed, output_padding=output_padding, ctx=ctx, **shared)


@kernel(*aten("cudnn_convolution_relu miopen_convolution_relu cudnn_convolution_add_relu miopen_convolution_add_relu"))
def convolve_and_relu(ctx: Context, z: Array | None = None, alpha: Scalar | None = None, **args: Any) -> Array:
    result = convolve(ctx=ctx, **args)
    return relu(result) if z is None else add_relu(result, z, 1 if alpha is None else alpha)


@kernel("aten.cudnn_grid_sampler.default")
def sample(self: Array, grid: Array) -> Array:
    return grid_sampler(self, grid, interpolation_mode=0, padding_mode=0, align_corners=True)


@kernel("aten.cudnn_affine_grid_generator.default")
def grid(theta: Array, N: int, C: int, H: int, W: int, ctx: Context) -> Array:
    return affine_grid(theta, (N, C, H, W), align_corners=True, ctx=ctx)
