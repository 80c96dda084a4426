"""Choosing the next token of every row, on the device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK = 256
_INFINITY = np.float32(np.inf).view(np.uint32)


def best(logits: Array) -> Array:
    """Each row's first largest: its block, and then its place there. XLA's `max` is vectorized, and `argmax` is not."""
    blocks = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % _BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, _BLOCK)
    block = _argmax(blocks.max(2))
    return block * _BLOCK + _argmax(jnp.take_along_axis(blocks, block[:, None, None], 1)[:, 0])


def _argmax(values: Array) -> Array:
    return lax.argmax(values, values.ndim - 1, np.int32)


def sample(logits: Array, seeds: Array, options: Array) -> list[Array]:
    """Gives tokens as [rows, 1]. Each depends on nothing but its row's logits and four words of `seeds`.

    The `options` are the temperature, `top_k` and `top_p`. The code has no loop and no branch.
    """
    return [jax.vmap(partial(_sample_row, options=options, loops=False))(logits, seeds)[:, None]]


def sample_with_loops(logits: Array, seeds: Array, options: Array) -> list[Array]:
    """The same tokens for less arithmetic, and one row at a time, which a CPU's cache holds through all its passes."""
    return [lax.map(lambda row: _sample_row(row[0], row[1], options, loops=True), (logits, seeds))[:, None]]


def _sample_row(logits: Array, seed: Array, options: Array, loops: bool) -> Array:
    temperature, top_k, top_p = options
    key = jax.random.wrap_key_data(seed[:2], impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, seed[2]), seed[3])
    gaps = jnp.minimum(logits.max(), np.finfo(np.float32).max) - logits  # an infinite logit must not give a NaN
    weights = jnp.exp(-jnp.where(gaps > 0, gaps / temperature, 0))

    def cut(is_wanted: Array, weights: Array, shares: Array | np.float32, enough: Array) -> Array:
        """Keeps the likeliest tokens whose `shares` add up to `enough`."""

        def kept() -> Array:
            limit = _least(lambda gap: jnp.where(gaps <= gap, shares, 0).sum() >= enough, loops)
            return jnp.where(gaps <= limit, weights, 0)

        return lax.cond(is_wanted, kept, lambda: weights) if loops else jnp.where(is_wanted, kept(), weights)

    weights = cut(top_k > 0, weights, np.float32(1), top_k)
    return _draw(key, cut(top_p < 1, weights, weights, top_p * weights.sum()))


def _least(holds: Callable[[Array], Array], loops: bool) -> Array:
    """The least float32 from 0 up for which a monotonic condition holds. XLA's sort takes far longer.

    Such floats have the order of their 31 bits, which a loop finds one by one. Without a loop, each round is a few
    kernels more, so it tries every value of four bits at once.
    """
    bits = 1 if loops else 4
    shifts, digits = np.arange(0, 31, bits, dtype=np.uint32)[::-1], np.arange(1, 2**bits, dtype=np.uint32)

    def narrow(least: Array, shift: Any) -> tuple[Array, None]:
        trials = least + (digits << shift)
        fails = ~jax.vmap(holds)(lax.bitcast_convert_type(trials - 1, np.float32)) & (trials <= _INFINITY)
        return least + (fails.sum(dtype=np.uint32) << shift), None

    least, _ = lax.scan(narrow, jnp.uint32(0), shifts, unroll=not loops)
    return lax.bitcast_convert_type(least, np.float32)


def _draw(key: Array, weights: Array) -> Array:
    """A block, and then a token in it, which takes far fewer random numbers than one for each token."""
    side = math.isqrt(len(weights) - 1) + 1
    blocks = jnp.pad(weights, (0, side * side - len(weights))).reshape(side, side)
    noise = jax.random.gumbel(key, (2, side), np.float32)
    block = _argmax(jnp.log(blocks.sum(1)) + noise[0])
    return block * side + _argmax(jnp.log(blocks[block]) + noise[1])
