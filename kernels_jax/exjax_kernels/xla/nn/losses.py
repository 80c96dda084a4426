"""Losses that compare tensors element by element, or row by row."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, float_type, promote, result_type, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.distances import pairwise_distance
from exjax_kernels.xla.pointwise import arithmetic
from exjax_kernels.xla.pointwise.elementary import absolute
from exjax_kernels.xla.reduction.reductions import mean, total
from exjax_kernels.xla.tables import only_tangent

NONE, MEAN, SUM = range(3)


def reduced(loss: Array, reduction: int) -> Array:
    return loss if reduction == NONE else mean(loss) if reduction == MEAN else total(loss)


def _hinge(x: Array) -> Array:
    """Unlike ReLU, this passes the gradient at 0."""
    return jnp.where(x < 0, 0, x)


def _difference(self: Array, target: Array) -> Array:
    return jnp.subtract(*promote(self, target))


@kernel("aten.l1_loss.default")
def l1_loss(self: Array, target: Array, reduction: int) -> Array:
    return reduced(absolute(_difference(self, target)), reduction)


@kernel("aten.mse_loss.default")
def mse_loss(self: Array, target: Array, reduction: int) -> Array:
    return reduced(jnp.square(_difference(self, target)), reduction)


@kernel("aten.smooth_l1_loss.default")
def smooth_l1_loss(self: Array, target: Array, reduction: int, beta: float) -> Array:
    gap = absolute(jnp.subtract(*map(widen, promote(self, target))))
    loss = jnp.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta) if beta else gap
    return reduced(cast(loss, result_type(self, target)), reduction)


@kernel("aten.huber_loss.default")
def huber_loss(self: Array, target: Array, reduction: int, delta: float) -> Array:
    gap = absolute(jnp.subtract(*map(widen, promote(self, target))))
    loss = jnp.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))
    return reduced(cast(loss, result_type(self, target)), reduction)


@kernel("aten.soft_margin_loss.default")
def soft_margin_loss(self: Array, target: Array, reduction: int) -> Array:
    return reduced(jnp.log1p(jnp.exp(cast(-self * target, self.dtype))), reduction)


def _bounded_cross_entropy(probability: Array, target: Array) -> Array:
    """PyTorch bounds the logarithms, and separately the gradient, so that both stay finite at 0 and 1."""
    p = jax.lax.stop_gradient(probability)
    gradient = (p - target) / jnp.maximum((1 - p) * p, 1e-12)
    loss = (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)
    return loss + only_tangent(probability) * gradient


@kernel("aten.binary_cross_entropy.default")
def binary_cross_entropy(self: Array, target: Array, weight: Array | None, reduction: int, ctx: Context) -> Array:
    for name, x in ("input", self), ("target", target):
        ctx.check((x >= 0) & (x <= 1), f"every element of the {name} must be between 0 and 1")
    loss = cast(_bounded_cross_entropy(widen(self), widen(target).reshape(self.shape)), self.dtype)
    return reduced(loss if weight is None else cast(loss * weight, self.dtype), reduction)


@kernel("aten.binary_cross_entropy_with_logits.default")
def binary_cross_entropy_with_logits(
    self: Array, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int
) -> Array:
    log_p = cast(jax.nn.log_sigmoid(widen(self)), self.dtype)
    loss = (1 - target) * self - (log_p if pos_weight is None else log_p * ((pos_weight - 1) * target + 1))
    return reduced(cast(loss if weight is None else loss * weight, target.dtype), reduction)


@kernel("aten.kl_div.default")
def kl_div(self: Array, target: Array, reduction: int, log_target: bool) -> Array:
    self, target = promote(self, target)
    if log_target:
        return reduced(jnp.exp(target) * (target - self), reduction)
    entropy = widen(target) * jnp.log(jnp.where(target == 0, 1, widen(target)))
    return reduced(cast(entropy, target.dtype) - target * self, reduction)


@kernel("aten.poisson_nll_loss.default")
def poisson_nll_loss(input: Array, target: Array, log_input: bool, full: bool, eps: float, reduction: int) -> Array:
    x, count = (cast(tensor, float_type(result_type(input, target))) for tensor in (input, target))
    loss = jnp.exp(x) - count * x if log_input else x - count * jnp.log(x + eps)
    if full:
        many = jnp.where(count <= 1, 1, count)
        stirling = many * jnp.log(many) - many + 0.5 * jnp.log(arithmetic.mul(many, 2 * math.pi))
        loss += jnp.where(count <= 1, 0, stirling)
    return reduced(loss, reduction)


@kernel("aten.margin_ranking_loss.default")
def margin_ranking_loss(input1: Array, input2: Array, target: Array, margin: float, reduction: int) -> Array:
    return reduced(
        _hinge(arithmetic.add(arithmetic.mul(-target, _difference(input1, input2)), float(margin))), reduction
    )


@kernel("aten.hinge_embedding_loss.default")
def hinge_embedding_loss(self: Array, target: Array, margin: float, reduction: int) -> Array:
    x = cast(self, float_type(self.dtype))
    return reduced(jnp.where(target != 1, _hinge(margin - x), 0) + jnp.where(target != -1, x, 0), reduction)


@kernel("aten.cosine_embedding_loss.default")
def cosine_embedding_loss(input1: Array, input2: Array, target: Array, margin: float, reduction: int) -> Array:
    square1, square2 = (arithmetic.add(total(x * x, -1), 1e-12) for x in (input1, input2))
    cosine = arithmetic.div(total(arithmetic.mul(input1, input2), -1), jnp.sqrt(square1 * square2))
    return reduced(
        jnp.where(target == 1, 1 - cosine, 0) + jnp.where(target == -1, _hinge(cosine - margin), 0), reduction
    )


@kernel("aten.triplet_margin_loss.default")
def triplet_margin_loss(
    anchor: Array, positive: Array, negative: Array, margin: float, p: float, eps: float, swap: bool, reduction: int
) -> Array:
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    far = jnp.minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced(_hinge(margin + near - far), reduction)
