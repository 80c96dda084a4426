"""The native layers of a function that may be differentiated. Small ones stay with XLA, which needs no compiling."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.cpu.kernels.registries import FOR_TRAINING, in_nhwc, is_nhwc
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.native.gradients.attention import Attention, Extras
from exjax_kernels.native.gradients.convolution import Convolution
from exjax_kernels.native.gradients.embedding import Embedding
from exjax_kernels.native.gradients.gelu import Gelu
from exjax_kernels.native.gradients.linear import Linear
from exjax_kernels.native.gradients.norms import BatchNorm, LayerNorm, Moments
from exjax_kernels.native.gradients.pooling import MaxPool
from exjax_kernels.native.layers.attention import as_int32
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.registry import Function, kernel
from exjax_kernels.xla.linalg import matmul
from exjax_kernels.xla.nn import attention, convolution, dropout, embedding, normalization
from exjax_kernels.xla.pointwise import activations
from exjax_kernels.xla.windows import Sizes, per_axis

# From here on a kernel saves more in some hundred steps than it takes to compile.
FEWEST_ELEMENTS, FEWEST_PRODUCTS = 2**16, 2**22
_FEWEST_ROWS = 4


def training(
    *ops: str, when: Callable[[Node], Any] = lambda node: True, **options: Any
) -> Callable[[Function], Function]:
    def condition(node: Node) -> bool:
        floats = {value.tensor.dtype for value in node.tensors if value.tensor.is_floating}
        is_float32 = floats == {np.dtype(np.float32)} and node.tensors[0].tensor.is_floating
        return is_float32 and bool(when(node))

    return kernel(*ops, registry=FOR_TRAINING, variant="training", condition=condition, **options)


def _reaches(least: int, *sizes: Any) -> bool:
    """Under `jax.export`, a size may be symbolic."""
    return all(isinstance(size, int) for size in sizes) and math.prod(sizes) >= least


def _is_large_product(x: Array, columns: int) -> bool:
    """A few rows do not pay for packing the weight."""
    return _reaches(FEWEST_PRODUCTS, *x.shape, columns) and _reaches(_FEWEST_ROWS, *x.shape[:-1])


def _rank(node: Node, name: str) -> int | None:
    return node.args[name].tensor.rank if node.args[name] else None


@training("aten.linear.default", when=lambda node: _rank(node, "weight") == 2 and _rank(node, "bias") in (1, None))
def linear(input: Array, weight: Array, bias: Array | None, ctx: Context) -> Array:
    if not _is_large_product(input, len(weight)) or (bias is not None and len(bias) != len(weight)):
        return matmul.linear(input, weight, bias, ctx)
    return Linear(ctx.machine)(input.reshape(-1, input.shape[-1]), weight, bias).reshape(*input.shape[:-1], -1)


@training("aten.addmm.default", when=lambda node: node.args["alpha"] == node.args["beta"] == 1)
def addmm(self: Array, mat1: Array, mat2: Array, ctx: Context) -> Array:
    if not _is_large_product(mat1, mat2.shape[1]) or self.shape != mat2.shape[1:]:
        return matmul.addmm(self, mat1, mat2, ctx)
    return Linear(ctx.machine, by_input=True)(mat1, mat2, self)


def _is_plain_attention(node: Node) -> bool:
    has_heads = {_rank(node, name) for name in ("query", "key", "value")} == {4}
    is_plain = node.args["softcap"] is None and node.args["sinks"] is None and node.args["dropout_p"] != 1
    return has_heads and is_plain and len(node.inputs) == len(node.tensors)


@training("exjax.attention", when=_is_plain_attention)
def attend(query: Array, key: Array, value: Array, attn_mask: Array | None, ctx: Context, **args: Any) -> Array:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    is_large = _reaches(FEWEST_PRODUCTS, *query.shape, keys) and _reaches(1, *key.shape, *value.shape)
    if not is_large or any(len(x) != batch or heads % x.shape[1] for x in (key, value)):
        return attention.attend(query, key, value, attn_mask, ctx=ctx, **args)
    extras, is_bool = Extras(), attn_mask is not None and attn_mask.dtype == bool
    if attn_mask is not None:
        mask = jnp.where(attn_mask, 0, np.float32(-np.inf)) if is_bool else attn_mask
        extras = extras._replace(mask=jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, (1, 1, 1, keys))))
    if args["query_segments"] is not None and args["key_segments"] is not None:
        for_queries, for_keys = as_int32(batch, args["query_segments"], args["key_segments"])
        extras = extras._replace(query_segments=for_queries, key_segments=for_keys)
    if args["dropout_p"]:
        seeds = dropout.row_seeds((batch, heads, queries), ctx)
        extras = extras._replace(seeds=lax.bitcast_convert_type(seeds, np.int32))
    by_position = (
        jnp.repeat(x.swapaxes(1, 2), heads // x.shape[1], 2) if x.shape[1] < heads else x.swapaxes(1, 2)
        for x in (query, key, value)
    )
    options = {name: args[name] for name in ("scale", "safe", "left", "right", "dropout_p")}
    return Attention(ctx.machine, fills=args["fills"] and is_bool, **options)(*by_position, *extras).swapaxes(1, 2)


@training("aten.layer_norm.default", when=lambda node: _rank(node, "weight") == 1)
def layer_norm(
    input: Array, normalized_shape: Sizes, weight: Array, bias: Array | None, eps: float, ctx: Context, **_: Any
) -> Array:
    if not _reaches(FEWEST_ELEMENTS, *input.shape):
        return normalization.layer_norm(input, normalized_shape, weight, bias, eps)
    return LayerNorm(ctx.machine, float(eps))(input.reshape(-1, len(weight)), weight, bias).reshape(input.shape)


@training("aten.gelu.default")
def gelu(self: Array, approximate: str, ctx: Context) -> Array:
    if not _reaches(FEWEST_ELEMENTS, *self.shape):
        return activations.gelu(self, approximate)
    return Gelu(ctx.machine, approximate)(self)


@training("aten.embedding.default", when=lambda node: not node.args["scale_grad_by_freq"])
def look_up(weight: Array, indices: Array, padding_idx: int, sparse: bool, ctx: Context) -> Array:
    if not _reaches(16 * FEWEST_ELEMENTS, *weight.shape) or not _reaches(1, *indices.shape):
        return embedding.embedding(weight, indices, ctx, padding_idx)
    return Embedding(ctx.machine, padding_idx)(weight, indices)


def _is_dense(node: Node) -> bool:
    return _rank(node, "weight") == 4 and node.args["groups"] == 1 and not node.args["transposed"]


@training(convolution.CONVOLUTION, when=_is_dense, layout=in_nhwc("input"))
def convolve(input: Array, weight: Array, bias: Array | None, ctx: Context, **sizes: Any) -> Array:
    stride, padding, dilation = (per_axis(sizes[name], 2) for name in ("stride", "padding", "dilation"))
    layer = Convolution(ctx.machine, Geometry(stride, tuple(zip(padding, padding)), dilation))
    is_large = _reaches(FEWEST_PRODUCTS * math.prod(stride), *input.shape[:3], *weight.shape)
    return (layer if is_large else layer.plain)(input, weight, bias)


def _normalizes_batch(node: Node) -> bool:
    return is_nhwc(node) and all(node.args[name] for name in ("training", "weight", "bias"))


@training("aten.batch_norm.default", when=_normalizes_batch, layout=in_nhwc("input"))
def batch_norm(input: Array, weight: Array, bias: Array, eps: float, ctx: Context, **_: Any) -> Array:
    layer = BatchNorm(ctx.machine, float(eps))
    return (layer if _reaches(FEWEST_ELEMENTS, *input.shape) else layer.plain)(input, weight, bias)


@training(
    "exjax.running_statistics",
    when=lambda node: is_nhwc(node) and not node.args["per_instance"],
    layout=in_nhwc("input"),
)
def running_statistics(
    input: Array, running_mean: Array, running_var: Array, momentum: float, ctx: Context
) -> tuple[Array, ...]:
    if not _reaches(FEWEST_ELEMENTS, *input.shape):
        return normalization.running_statistics(jnp.moveaxis(input, -1, 1), running_mean, running_var, momentum)
    (mean, variance), count = Moments(ctx.machine)(lax.stop_gradient(input)), math.prod(input.shape[:-1])
    pairs = (running_mean, mean), (running_var, variance * count / (count - 1))
    return tuple((1 - momentum) * old + momentum * new for old, new in pairs)


def _is_undilated(node: Node) -> bool:
    return is_nhwc(node) and set(node.args["dilation"]) == {1} and len(node.inputs) == 1


@training("aten.max_pool2d.default", when=_is_undilated, layout=in_nhwc("self"))
def max_pool(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, ctx: Context, **_: Any
) -> Array:
    layer = MaxPool(ctx.machine, kernel_size, stride, padding, ceil_mode)
    return (layer if _reaches(FEWEST_ELEMENTS, *self.shape) else layer.plain)(self)
