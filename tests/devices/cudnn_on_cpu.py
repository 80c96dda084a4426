"""Stands in for cuDNN's two attention calls on a CPU. All that JAX does around them, with its checks, is real.

It follows what cuDNN documents, refuses what it refuses, and gives NaN wherever a result is undefined.
"""

import contextlib
from unittest import mock

import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from exjax_kernels import jax_private
from tests.devices.absent import with_cudnn

TILE = 128


class Scores:
    """Of operands that are [batch, positions, heads, width]. It holds them by head, in float32."""

    def __init__(self, query, key, value, bias, query_lengths, key_lengths, **options):
        (batch, queries, heads, _), keys, mask = query.shape, key.shape[1], options["mask_type"].name
        window, self.is_causal = options["sliding_window_length"], "CAUSAL" in mask
        self.has_bias, self.group = options["variadic_args"][0], heads // key.shape[2]
        assert not window or (self.is_causal and queries <= keys and not self.has_bias)
        assert not self.has_bias or (keys % 8 == 0 and bias.dtype == query.dtype)
        if "PADDING" not in mask:
            assert keys % TILE == 0, "the backward would leave the last tile unmasked"
            query_lengths, key_lengths = np.full(batch, queries), np.full(batch, keys)
        self.query, key, value = map(by_head, (query, key, value))
        query_lengths, key_lengths = query_lengths[:, None, None, None], key_lengths[:, None, None, None]
        i, j = np.arange(queries)[:, None], np.arange(keys)
        self.is_query, self.is_key = i < query_lengths, j[:, None] < key_lengths
        is_loaded = j[:, None] // TILE * TILE < key_lengths
        self.key, self.value = (jnp.where(is_loaded, x, 0).repeat(self.group, 1) for x in (key, value))
        shown = (j < key_lengths) & self.is_query & ((j <= i) | (not self.is_causal)) & (j > i - (window or 2**30))
        scores = self.query @ self.key.mT * options["scale"] + (bias.astype("float32") if self.has_bias else 0)
        self.scores = jnp.where(shown, scores, -jnp.inf)
        fit = (query_lengths > 0) & (query_lengths <= queries) & (key_lengths <= keys)
        self.is_defined = fit & (self.scores.max(3, keepdims=True) > -(2**14))
        self.is_defined &= not self.has_bias or (bias.astype("float32") >= -(2.0**41)).all(3, keepdims=True)


def by_head(array):
    return array.swapaxes(1, 2).astype("float32")


def by_position(array, is_defined, like):
    return jnp.where(is_defined, array, jnp.nan).swapaxes(1, 2).astype(like.dtype)


def forward(*operands, is_training, **options):
    s = Scores(*operands[:6], **options)
    maximum = jnp.where(s.is_defined, s.scores.max(3, keepdims=True), jnp.nan)
    logsumexp = maximum + jnp.log(jnp.exp(s.scores - maximum).sum(3, keepdims=True))
    result = by_position(jnp.exp(s.scores - logsumexp) @ s.value, s.is_defined, operands[0])
    return [result, logsumexp[..., 0]] if is_training else [result]


def backward(*operands, **options):
    s, (query, key, _, bias), (logsumexp, result, gradient) = (
        Scores(*operands[:6], **options),
        operands[:4],
        operands[10:],
    )
    weights = jnp.where(s.is_query & ~s.is_defined, jnp.nan, jnp.exp(s.scores - logsumexp[..., None]))
    gradient = by_head(gradient)
    of_scores = weights * (gradient @ s.value.mT - (gradient * by_head(result)).sum(3, keepdims=True))
    shared = of_scores.mT @ s.query * options["scale"], weights.mT @ gradient
    gradients = [
        by_position(of_scores @ s.key * options["scale"], s.is_query, query),
        *(by_position(x.reshape(len(x), -1, s.group, *x.shape[2:]).sum(2), s.is_key, key) for x in shared),
    ]
    if not s.has_bias:
        return gradients
    if bias.shape[:2] != (1, query.shape[2]):
        return [*gradients, jnp.full_like(bias, jnp.nan)]
    is_written = np.tri(*bias.shape[2:], dtype=bool) | (not s.is_causal)
    return [*gradients, jnp.where(is_written, of_scores.sum(0, keepdims=True), jnp.nan).astype(bias.dtype)]


@contextlib.contextmanager
def cudnn_on_cpu():
    calls = {fused._dot_product_attention_fwd_p: forward, fused._dot_product_attention_bwd_p: backward}
    for primitive, function in calls.items():
        mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True), platform="cpu")
    with with_cudnn(), mock.patch.object(jax_private, "runs_here_on_cuda", lambda lowering: True):
        yield
