"""Backward ops that are given their forward op's arguments. Each is `jax.vjp` of that op's kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax_ir.op_def import find_schema
from exjax_ir.types import TensorType
from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel
from exjax_kernels.xla.scratch import with_scratch
from exjax_kernels.xla.tables import aten

Args = dict[str, Any]


def pull_back(op: str, args: Args, inputs: Sequence[str], grad: Array, ctx: Context) -> list[Array]:
    """The gradients of the op's `inputs`, from that of its first result. Arguments that it lacks are ignored."""
    schema = find_schema(op)
    assert schema
    fixed = {name: value for name, value in args.items() if name in schema.parameters}
    unchecked = Context(ctx.platform, ctx.precision)  # the forward pass has made the checks

    def forward(*values: Array) -> Array:
        return jax.tree.leaves(call_op(op, fixed | dict(zip(inputs, values)), unchecked))[0]

    result, backward = jax.vjp(forward, *(args[name] for name in inputs))
    # PyTorch's gradient of a complex number is the conjugate of JAX's.
    return [gradient.conj() for gradient in backward(jnp.broadcast_to(cast(grad, result.dtype), result.shape).conj())]


def asked_for(gradients: Sequence[Array | None], mask: Sequence[bool] | None, ctx: Context) -> list[Array | None]:
    """The gradients in the mask. For another, a `.pt2` file has no result, and a `.pte` file one that nothing reads."""
    wanted = [gradient if mask is None or mask[index] else None for index, gradient in enumerate(gradients)]
    if ctx.node is None or not ctx.node.types:
        return wanted
    return with_scratch(ctx, *(g if isinstance(t, TensorType) else None for g, t in zip(wanted, ctx.node.types)))


def derive(
    forward: str,
    backward: str = "",
    inputs: str = "self",
    grad: str = "",
    missing: Callable[[Array, Args], Args] = lambda grad, args: {},
) -> None:
    """The backward op is named after the forward one, and takes the gradient first, unless that is said.

    `missing` gives the forward op's arguments that the backward op lacks, or names differently.
    """
    (op,) = aten(forward)

    @kernel(*aten(backward or f"{forward.partition('.')[0]}_backward"))
    def derived(ctx: Context, **args: Any) -> list[Array | None]:
        incoming = args.pop(grad or next(iter(args)))
        gradients = pull_back(op, args | missing(incoming, args), inputs.split(), incoming, ctx)
        return asked_for(gradients, args.get("output_mask"), ctx)


def _zeros(sizes: str, name: str = "self", **renamed: str) -> Callable[[Array, Args], Args]:
    """A linear op has the same gradient at every input, so its backward op is told only the sizes."""
    return lambda grad, args: {name: jnp.zeros(args[sizes], grad.dtype)} | _renamed(**renamed)(grad, args)


def _renamed(**names: str) -> Callable[[Array, Args], Args]:
    return lambda grad, args: {new: args[old] for new, old in names.items()}


def _weight_for_each(grad: Array, args: Args) -> Args:
    """Its gradient is not yet summed over the dims that were broadcast."""
    return {"weight": jnp.broadcast_to(args["weight"], grad.shape)}


def _distances(grad: Array, args: Args) -> Args:
    first = args["x1"]
    return {"x1": jnp.broadcast_to(first, (*grad.shape[:-1], first.shape[-1])), "compute_mode": 2}


def _affine_matrices(grad: Array, args: Args) -> Args:
    return {"theta": jnp.zeros((grad.shape[0], grad.shape[-1], grad.shape[-1] + 1), grad.dtype)}


for _name in (
    *("hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_sigmoid", "logit", "mish", "glu"),
    *("softplus", "softshrink", "soft_margin_loss", "binary_cross_entropy", "multi_margin_loss", "nll_loss"),
    *("multilabel_margin_loss", "nll_loss2d", "avg_pool2d", "avg_pool3d"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "gather"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
):
    derive(_name)
for _name in (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")),
):
    derive(_name, missing=_zeros("input_size"))
for _name in ("select.int", "slice.Tensor", "diagonal"):
    derive(_name, missing=_zeros("input_sizes"))
derive(
    "convolution", inputs="input weight bias", missing=lambda grad, args: {"bias": jnp.zeros(grad.shape[1], grad.dtype)}
)
derive("unfold", missing=_zeros("input_sizes", dimension="dim"))
derive("index_select", missing=_zeros("self_sizes"))
derive("trace", missing=_zeros("sizes"))
derive("matrix_exp", grad="grad")
derive("gelu", "infinitely_differentiable_gelu_backward")
derive("_adaptive_avg_pool2d", missing=lambda grad, args: {"output_size": grad.shape[-2:]})
derive("_adaptive_avg_pool3d", missing=lambda grad, args: {"output_size": grad.shape[-3:]})
derive("_prelu_kernel", inputs="self weight", missing=_weight_for_each)
derive("_weight_norm_interface", inputs="v g", missing=_renamed(v="saved_v", g="saved_g"))
derive("_weight_norm", "_weight_norm_differentiable_backward", "v g", missing=_renamed(v="saved_v", g="saved_g"))
derive("_cdist_forward", "_cdist_backward", "x1", missing=_distances)
derive("_pdist_forward", "_pdist_backward")
derive("segment_reduce", "_segment_reduce_backward", "data")
derive("grid_sampler_2d", inputs="input grid")
derive("grid_sampler_3d", inputs="input grid")
derive("cudnn_grid_sampler", inputs="self grid", grad="grad_output")
derive("affine_grid_generator", inputs="theta", missing=_affine_matrices)
derive("cudnn_affine_grid_generator", inputs="theta", missing=_affine_matrices)
derive("_fake_quantize_learnable_per_tensor_affine", inputs="self scale zero_point")
derive("_fake_quantize_learnable_per_channel_affine", inputs="self scale zero_point")
derive(
    "masked_scatter",
    inputs="source",
    missing=lambda grad, args: {"self": grad, "source": jnp.zeros(args["sizes"], grad.dtype)},
)
