"""Backward ops that are given what the forward pass saved, such as its result or its indices, in place of its input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, promoting, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.backward.derived import pull_back
from exjax_kernels.xla.nn.embedding import embedding_dense_backward
from exjax_kernels.xla.nn.pooling import flat_planes
from exjax_kernels.xla.nn.softmax import softmax_backward
from exjax_kernels.xla.pointwise.activations import glu
from exjax_kernels.xla.tables import aten

_MEAN, _MAX = 1, 2


@kernel("aten.elu_backward.default")
@promoting("grad_output", "self_or_result")
def elu_backward(
    grad_output: Array, alpha: float, scale: float, input_scale: float, is_result: bool, self_or_result: Array
) -> Array:
    x = self_or_result
    below = x + alpha * scale if is_result else alpha * scale * jnp.exp(jnp.where(x <= 0, x, 0) * input_scale)
    return grad_output * jnp.where(x <= 0, input_scale * below, scale)


@kernel("aten.rrelu_with_noise_backward.default")
@promoting("grad_output", "self", "noise")
def rrelu_backward(
    grad_output: Array, self: Array, noise: Array, lower: float, upper: float, training: bool, self_is_result: bool
) -> Array:
    return grad_output * (noise if training else jnp.where(self > 0, 1, (lower + upper) / 2))


@kernel(*aten("fake_quantize_per_tensor_affine_cachemask_backward fake_quantize_per_channel_affine_cachemask_backward"))
def fake_quantize_backward(grad: Array, mask: Array) -> Array:
    return grad * cast(mask, grad.dtype)


@kernel("aten._masked_softmax_backward.default")
def masked_softmax_backward(grad_output: Array, output: Array, mask: Array, dim: int | None) -> Array:
    return softmax_backward(grad_output, jnp.where(mask, 0, output), -1 if dim is None else dim, output.dtype)


@kernel("aten.glu_jvp.default")
def glu_jvp(x: Array, dx: Array, dim: int, **_: Any) -> Array:
    return jax.jvp(lambda x: glu(x, dim), (x,), (dx,))[1]


@kernel("aten.glu_backward_jvp.default")
def glu_backward_jvp(grad_glu: Array, x: Array, dgrad_glu: Array, dx: Array, dim: int, ctx: Context, **_: Any) -> Array:
    def backward(grad: Array, x: Array) -> Array:
        return pull_back("aten.glu.default", {"self": x, "dim": dim}, ["self"], grad, ctx)[0]

    return jax.jvp(backward, (grad_glu, x), (dgrad_glu, dx))[1]


def _register_max_pools(rank: int) -> None:
    @kernel(*aten(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward"))
    @kernel(f"aten.fractional_max_pool{rank}d_backward.default")
    def max_pool_backward(grad_output: Array, self: Array, indices: Array, **_: Any) -> Array:
        planes, at, values = flat_planes(grad_output, indices, self.shape[-rank:])
        return planes.at[at].add(values, mode="drop").reshape(self.shape)


_register_max_pools(2)
_register_max_pools(3)


@kernel("aten.value_selecting_reduction_backward.default")
def selection_backward(
    grad: Array, dim: int, indices: Array, sizes: tuple[int, ...], keepdim: bool, ctx: Context
) -> Array:
    if sizes and not keepdim:
        grad, indices = jnp.expand_dims(grad, dim), jnp.expand_dims(indices, dim)
    args = {"self": jnp.zeros(sizes, grad.dtype), "dim": dim, "index": indices}
    return pull_back("aten.gather.default", args, ["self"], grad, ctx)[0]


@kernel("aten.cummaxmin_backward.default")
def running_extreme_backward(grad: Array, input: Array, indices: Array, dim: int, ctx: Context) -> Array:
    return selection_backward(grad, dim, indices, input.shape, True, ctx)


@kernel("aten.masked_select_backward.default")
def masked_select_backward(grad: Array, input: Array, mask: Array) -> Array:
    mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(input.shape, mask.shape))
    places = jnp.cumsum(mask.ravel()).reshape(mask.shape) - 1
    return jnp.where(mask, jnp.pad(grad, (0, 1))[places], 0)


@kernel("aten.embedding_backward.default")
def embedding_backward(grad: Array, sparse: bool, ctx: Context, **args: Any) -> Array:
    return embedding_dense_backward(grad, **args, ctx=ctx)


def _bags(indices: Array, offsets: Array) -> Array:
    """The bag of each index. PyTorch's own record of that is empty on its fast paths."""
    return jnp.searchsorted(offsets, jnp.arange(indices.size, dtype=offsets.dtype), side="right") - 1


@kernel("aten._embedding_bag_backward.default", "aten._embedding_bag_dense_backward.default")
def embedding_bag_backward(
    grad: Array,
    indices: Array,
    offset2bag: Array,
    maximum_indices: Array,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int,
    ctx: Context,
    offsets: Array | None = None,
    **_: Any,
) -> Array:
    bags, wide = offset2bag if offsets is None else _bags(indices, offsets), widen(grad)
    sizes = jnp.zeros(grad.shape[0], wide.dtype).at[bags].add(cast(indices != padding_idx, wide.dtype), mode="drop")
    if mode == _MAX:
        at = maximum_indices, jnp.arange(grad.shape[1])
        table = jnp.zeros((num_weights, grad.shape[1]), wide.dtype)
        return cast(table.at[at].add(jnp.where(sizes[:, None] > 0, wide, 0), mode="drop"), grad.dtype)
    rows = (wide / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else wide).at[bags].get(mode="fill", fill_value=0)
    rows = rows if per_sample_weights is None else rows * widen(per_sample_weights)[:, None]
    return cast(embedding_dense_backward(rows, indices, num_weights, padding_idx, scale_grad_by_freq, ctx), grad.dtype)


@kernel("aten._embedding_bag_per_sample_weights_backward.default")
def sample_weights_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, padding_idx: int, **_: Any
) -> Array:
    rows = widen(grad).at[_bags(indices, offsets)].get(mode="fill", fill_value=0)
    return cast(jnp.where(indices == padding_idx, 0, (rows * widen(weight[indices])).sum(-1)), grad.dtype)
