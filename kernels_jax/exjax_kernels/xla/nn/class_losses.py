"""Losses whose targets are class indices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, index_dtype, is_inexact, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import map_in_blocks
from exjax_kernels.xla.channels_last import along
from exjax_kernels.xla.linalg.matmul import linear
from exjax_kernels.xla.nn.losses import MEAN, NONE, SUM, reduced
from exjax_kernels.xla.nn.softmax import log_softmax
from exjax_kernels.xla.spellings import one_result

_BAD_TARGET = "target {} is not one of the classes"


def _class_axis(scores: Array) -> int:
    return min(scores.ndim - 1, 1)


def _pick(scores: Array, target: Array, axis: int) -> Array:
    index = jnp.expand_dims(target, axis)
    return jnp.take_along_axis(scores, index, axis, mode="fill", wrap_negative_indices=False).squeeze(axis)


@kernel("aten.nll_loss_forward.default", "aten.nll_loss2d_forward.default")
def nll_loss_forward(
    self: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int, ctx: Context
) -> tuple[Array, Array]:
    axis = _class_axis(self)
    target = cast(target if axis else target.reshape(()), index_dtype())
    counted = target != ignore_index
    target = jnp.where(counted, target, 0)
    ctx.check((target >= 0) & (target < self.shape[axis]), _BAD_TARGET, target)
    weights = widen(jnp.where(counted, jnp.ones((), self.dtype) if weight is None else weight[target], 0))
    # Selecting, not multiplying, keeps an ignored row out of the gradient even when the mean is 0 / 0.
    loss = jnp.where(counted, -widen(_pick(self, target, axis)) * weights, 0)
    total_weight = lax.stop_gradient(weights.sum()) * (reduction != NONE or not axis)
    loss = loss.sum() / total_weight if reduction == MEAN else reduced(loss, reduction)
    return cast(loss, self.dtype), cast(total_weight, self.dtype)


kernel("aten.nll_loss.default", "aten.nll_loss2d.default", "aten.nll_loss_nd.default")(one_result(nll_loss_forward))


@kernel("aten.cross_entropy_loss.default")
def cross_entropy(
    self: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    ctx: Context,
) -> Array:
    axis = _class_axis(self)
    log_p, share = log_softmax(self, axis), label_smoothing / self.shape[axis]
    surprise = -widen(log_p) if weight is None else -widen(log_p) * along(weight, axis, self.ndim)
    if is_inexact(target.dtype):
        loss = (surprise * (widen(target) * (1 - label_smoothing) + share)).sum(axis)
        return cast(reduced(loss, reduction), jnp.promote_types(self.dtype, target.dtype))
    loss, total_weight = nll_loss_forward(widen(log_p), target, weight, reduction, ignore_index, ctx)
    if label_smoothing:
        uniform = surprise.sum(axis)
        uniform = jnp.where(cast(target, index_dtype()).reshape(uniform.shape) == ignore_index, 0, uniform)
        uniform = uniform.sum() / total_weight if reduction == MEAN else reduced(uniform, reduction)
        loss = (1 - label_smoothing) * loss + share * uniform
    return cast(loss, self.dtype)


@kernel("torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default")
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None,
    weight: Array | None,
    ignore_index: int,
    ctx: Context,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    **chunking: Any,
) -> Array:
    """The `chunking` options trade precision for memory, and this takes the precise way."""
    logits = linear(widen(input), widen(linear_weight), None if linear_bias is None else widen(linear_bias), ctx)
    code = {"none": NONE, "mean": MEAN, "sum": SUM}[reduction]
    return cast(cross_entropy(logits, target, weight, code, ignore_index, label_smoothing, ctx), input.dtype)


@kernel("torch_nn._linear_cross_entropy_batch_chunked.default")
def linear_cross_entropy_with_gradients(ctx: Context, **args: Any) -> list[Array]:
    """The loss, and then those of its gradients that were asked for."""

    def gradient(name: str, rank: int) -> Array:
        if not args[f"compute_{name}_grad"]:
            return jnp.zeros((0,) * rank, args["input"].dtype)
        unchecked = Context(ctx.platform, ctx.precision)
        return jax.grad(lambda x: linear_cross_entropy(ctx=unchecked, **args | {name: x}))(args[name])

    loss = linear_cross_entropy(ctx=ctx, **args)
    return [loss, gradient("input", 2), gradient("linear_weight", 2), gradient("linear_bias", 1)]


@kernel("aten.multi_margin_loss.default")
def multi_margin_loss(
    self: Array, target: Array, p: float, margin: float, weight: Array | None, reduction: int, ctx: Context
) -> Array:
    scores, labels = jnp.atleast_2d(widen(self)), target.ravel()
    ctx.check((labels >= 0) & (labels < scores.shape[1]), _BAD_TARGET, labels)
    shortfall = jax.nn.relu(margin - _pick(scores, labels, 1)[:, None] + scores) ** int(p)
    loss = jnp.where(jnp.arange(scores.shape[1]) == labels[:, None], 0, shortfall).mean(1)
    loss = loss if weight is None else loss * weight[labels]
    return cast(reduced(loss.reshape(target.shape), reduction), self.dtype)


@kernel("aten.multilabel_margin_loss_forward.default")
def multilabel_margin_loss_forward(self: Array, target: Array, reduction: int, ctx: Context) -> tuple[Array, Array]:
    scores, labels = jnp.atleast_2d(widen(self), target)
    ctx.check((labels >= -1) & (labels < scores.shape[1]), _BAD_TARGET, labels)
    listed = jnp.cumsum(labels < 0, axis=1) == 0  # a sample's labels end at the first -1
    samples = jnp.arange(scores.shape[0])[:, None]
    is_target = jnp.zeros(scores.shape, bool).at[samples, labels].max(listed, mode="drop")

    def label_loss(label: tuple[Array, Array]) -> Array:
        """That of the label at one place in every sample's list."""
        score, is_listed = label
        shortfall = jax.nn.relu(1 - score[:, None] + scores)
        return jnp.where(is_listed[:, None] & ~is_target, shortfall, 0).mean(1)

    by_label = map_in_blocks(label_loss, (jnp.take_along_axis(scores, labels, 1).T, listed.T), scores.size)
    loss = by_label.sum(0).reshape(self.shape[:-1])
    return cast(reduced(loss, reduction), self.dtype), cast(is_target, self.dtype).reshape(target.shape)


kernel("aten.multilabel_margin_loss.default")(one_result(multilabel_margin_loss_forward))
