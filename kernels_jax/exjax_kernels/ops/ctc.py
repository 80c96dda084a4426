"""Connectionist temporal classification."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, index_dtype
from exjax_kernels.ops.losses import MEAN, reduced
from exjax_kernels.registry import kernel

Lengths = Array | tuple[int, ...]

# Stands for log(0), whose gradient would be NaN.
_IMPOSSIBLE = -1e30


def _log_likelihood(log_probs: Array, labels: Array, frames: Array, length: Array, blank: int) -> Array:
    """The forward algorithm for one sample. Its states are the labels, with a blank around each."""
    labels = jnp.where(jnp.arange(labels.size) < length, labels, blank)
    states = jnp.full(2 * labels.size + 1, blank, labels.dtype).at[1::2].set(labels)
    may_skip = states != jnp.roll(states, 2)
    is_heard = jnp.arange(log_probs.shape[0]) < frames

    def step(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        earlier = jnp.pad(alpha, (2, 0), constant_values=_IMPOSSIBLE)
        arrivals = jnp.logaddexp(jnp.logaddexp(alpha, earlier[1:-1]), jnp.where(may_skip, earlier[:-2], _IMPOSSIBLE))
        return jnp.where(frame[1], jnp.maximum(arrivals + frame[0], _IMPOSSIBLE), alpha), None

    start = jnp.full(states.size, _IMPOSSIBLE, log_probs.dtype).at[0].set(0)
    alpha, _ = lax.scan(step, start, (log_probs[:, states], is_heard))
    likelihood = jnp.logaddexp(alpha[2 * length], jnp.where(length > 0, alpha[2 * length - 1], _IMPOSSIBLE))
    # PyTorch's gradient is the one for the logits before a log-softmax, which has the probabilities added.
    mass = jnp.where(is_heard[:, None], jnp.exp(log_probs), 0).sum()
    return jnp.where(likelihood < _IMPOSSIBLE / 2, -math.inf, likelihood - (mass - lax.stop_gradient(mass)))


@kernel("aten.ctc_loss.IntList", "aten.ctc_loss.Tensor")
def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    reduction: int,
    zero_infinity: bool,
    ctx: Context,
) -> Array:
    batched = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    frames, lengths = (jnp.asarray(x, index_dtype()).ravel() for x in (input_lengths, target_lengths))
    ctx.check((frames >= 0) & (frames <= batched.shape[0]), "input length {} does not fit the input", frames)
    ends = jnp.cumsum(lengths) if targets.ndim == 1 else lengths
    ctx.check((lengths >= 0) & (ends <= targets.shape[-1]), "target length {} does not fit the targets", lengths)
    if targets.ndim == 1:  # concatenated; a target with more labels than there are frames is impossible anyway
        longest = min(targets.size, batched.shape[0] + 1)
        targets = jnp.take(targets, (ends - lengths)[:, None] + jnp.arange(longest), mode="clip")
    each = jax.vmap(_log_likelihood, (1, 0, 0, 0, None))
    loss = -each(batched, targets, frames, jnp.minimum(lengths, targets.shape[1]), blank)
    loss = jnp.where(loss == math.inf, 0, loss) if zero_infinity else loss
    loss = loss / cast(lengths.clip(min=1), loss.dtype) if reduction == MEAN else loss
    return reduced(loss.reshape(log_probs.shape[1:-1]), reduction)
