"""Choosing the next token, on the device."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK = 256


def best(logits: Array) -> Array:
    """Each row's first largest: its block, and then its place there. XLA's `max` is vectorized, and `argmax` is not."""
    blocks = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % _BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, _BLOCK)
    block = _argmax(blocks.max(2))
    return block * _BLOCK + _argmax(jnp.take_along_axis(blocks, block[:, None, None], 1)[:, 0])


def _argmax(values: Array) -> Array:
    return lax.argmax(values, values.ndim - 1, np.int32)


@jax.jit
def sample(logits: Array, seeds: Array, temperature: Array, top_k: Array, top_p: Array) -> Array:
    """A token for each row, which depends on nothing but that row's logits and its four words of `seeds`."""

    def row(logits: Array, seed: Array) -> Array:
        key = jax.random.fold_in(
            jax.random.fold_in(jax.random.wrap_key_data(seed[:2], impl="threefry2x32"), seed[2]), seed[3]
        )
        gaps = logits.max() - logits
        weights = jnp.exp(-jnp.where(gaps > 0, gaps / temperature, 0))

        def cut(weights: Array, shares: Array, enough: Array) -> Array:
            limit = _least(lambda gap: jnp.where(gaps <= gap, shares, 0).sum() >= enough)
            return jnp.where(gaps <= limit, weights, 0)

        weights = lax.cond(top_k > 0, lambda: cut(weights, jnp.ones_like(weights), top_k), lambda: weights)
        weights = lax.cond(top_p < 1, lambda: cut(weights, weights, top_p * weights.sum()), lambda: weights)
        return _draw(key, weights)

    return lax.map(lambda pair: row(*pair), (logits, seeds))


def _least(holds: Callable[[Array], Array]) -> Array:
    """The least float32 from 0 up for which a monotonic condition holds, bit by bit. XLA's sort takes far longer."""

    def step(bit: Array, below: Array) -> Array:
        trial = below | (np.int32(2**30) >> bit)
        return jnp.where(holds(lax.bitcast_convert_type(trial - 1, np.float32)), below, jnp.minimum(trial, infinity))

    infinity = np.float32(np.inf).view(np.int32)
    return lax.bitcast_convert_type(lax.fori_loop(np.int32(0), np.int32(31), step, np.int32(0)), np.float32)


def _draw(key: Array, weights: Array) -> Array:
    """A block, and then a token in it, which takes far fewer random numbers than one for each token."""
    side = math.isqrt(len(weights) - 1) + 1
    blocks = jnp.pad(weights, (0, side * side - len(weights))).reshape(side, side)
    noise = jax.random.gumbel(key, (2, side), np.float32)
    block = _argmax(jnp.log(blocks.sum(1)) + noise[0])
    return block * side + _argmax(jnp.log(blocks[block]) + noise[1])
