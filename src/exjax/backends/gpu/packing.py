"""Brings attention's masks to what cuDNN has: a causal diagonal with a window, lengths, and a square bias.

A padding mask becomes lengths, once the keys that it shows are moved to the front. A diagonal that lies further right
becomes the causal one, once as many empty queries go first. Queries that see no key are kept from cuDNN.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax.backends.gpu import cudnn

_TILE = 128  # of keys. Unless it is given lengths, cuDNN's backward may leave the rest of the last one unmasked
_LOWEST_PEAK = -1024  # of a query's bias. Far below, float32 loses the scores beside it, and each kernel in its own way


class Places(NamedTuple):
    """Where the queries or the keys lie for cuDNN. Arrays are [batch or 1, positions], and None if nothing moves.

    `sources` has the position that each of cuDNN's places holds, and `targets` the place of each position. Those that
    are not `used`, which is [batch or 1, heads or 1, positions], are zeros both ways.
    """

    sources: Array | None
    targets: Array | None
    used: Array | None

    def pack(self, array: Array) -> Array:
        """From [batch, heads, positions, width] to cuDNN's order."""
        return _taken(self._cleared(array).swapaxes(1, 2), self.sources)

    def unpack(self, array: Array) -> Array:
        return self._cleared(_taken(array, self.targets).swapaxes(1, 2))

    def _cleared(self, array: Array) -> Array:
        return array if self.used is None else jnp.where(self.used[..., None], array, 0)


def _taken(array: Array, positions: Array | None) -> Array:
    """Zeros for a position that it does not have."""
    if positions is None:
        return array
    wanted = positions[:, :, None, None]
    found = jnp.clip(wanted, 0, array.shape[1] - 1)
    return jnp.where(found == wanted, jnp.take_along_axis(array, found, 1, mode="promise_in_bounds"), 0)


class Packing(NamedTuple):
    """`options` are those of `cudnn.attention`. It is right only if all `conditions` hold, which depend on the data."""

    queries: Places
    keys: Places
    bias: Array | None
    options: dict[str, Any]
    conditions: list[Array]


def takes_mask(mask: Array | None, query: Array, key: Array) -> bool:
    """One that is square already, or padding. Any other would have to be expanded."""
    if mask is None:
        return True
    is_padding = mask.shape[1:3] == (1, 1)
    return mask.shape[3] == key.shape[2] and (is_padding or is_square(mask, query))


def is_square(mask: Array, query: Array) -> bool:
    return mask.shape[2] == query.shape[2]


def pack(query: Array, key: Array, mask: Array | None, left: int | None, right: int | None) -> Packing:
    """A `left` bound needs a `right` one, and neither is negative."""
    if mask is not None and is_square(mask, query):
        return _with_bias(query, key, mask, left, right)
    return _with_lengths(query, key, mask, left, right)


def _with_lengths(query: Array, key: Array, mask: Array | None, left: int | None, right: int | None) -> Packing:
    batch, queries, keys, shift = query.shape[0], query.shape[2], key.shape[2], right or 0
    query_room = cudnn.aligned(queries + shift)
    key_room = max(cudnn.aligned(keys), 0 if left is None else query_room)  # a window needs as many keys as queries
    options: dict[str, Any] = {"is_causal": right is not None}
    if left is not None:
        options["local_window_size"] = left + shift, 0
    if mask is None and (query_room, key_room) == (queries, keys) and keys % _TILE == 0:
        return Packing(Places(None, None, None), Places(None, None, None), None, options, [])

    shown = None if mask is None else mask[:, 0, 0] if mask.dtype == bool else mask[:, 0, 0] == 0
    count = jnp.full((1, 1), keys, np.int32) if shown is None else shown.sum(1, np.int32, keepdims=True)
    first: Any = 0
    conditions = []
    if shown is None:
        key_places = _moved(keys, key_room, 0, None)
    elif right is None:
        key_places = _gathered(shown, key_room)
    else:
        # The queries move with the keys, to keep the diagonal. That takes padding on either side, but no holes.
        first = shown.argmax(1, keepdims=True).astype(np.int32)
        conditions.append((shown == ((_range(keys) >= first) & (_range(keys) < first + count))).all())
        key_places = _moved(keys, key_room, -first, shown[:, None])

    offset = shift - first
    last = queries + offset if left is None else jnp.minimum(queries + offset, count + left + shift)
    sees = (_range(queries) + offset >= 0) & (_range(queries) + offset < last) & (count > 0)
    if mask is not None and mask.dtype != bool:
        # A query whose keys all have the lowest finite number still gets their mean.
        conditions += [((mask == 0) | (mask <= jnp.finfo(query.dtype).min)).all(), sees.all()]
    options |= _lengths(batch, last, count)
    return Packing(_moved(queries, query_room, offset, sees[:, None]), key_places, None, options, conditions)


def _with_bias(query: Array, key: Array, mask: Array, left: int | None, right: int | None) -> Packing:
    batch, queries, keys, hidden = query.shape[0], query.shape[2], key.shape[2], cudnn.hidden_bias(query.dtype)
    shown = mask if mask.dtype == bool else mask != -jnp.inf
    ahead = _range(keys) - _range(queries).T
    shown = shown & (left is None or ahead >= -left) & (right is None or ahead <= right)
    sees = shown.any(3)
    exact = jnp.where(shown, 0 if mask.dtype == bool else jnp.maximum(mask, hidden), hidden)
    exact = jnp.where(sees[..., None], exact, 0)
    bias = exact.astype(query.dtype)
    conditions = [] if mask.dtype == bool else [(exact.max(3) > _LOWEST_PEAK).all(), (bias == exact).all()]
    query_room, key_room = cudnn.aligned(queries), cudnn.aligned(keys)
    options: dict[str, Any] = {"is_causal": right == 0}
    if query_room != queries or keys % _TILE:
        options |= _lengths(batch, queries, keys)
    bias = cudnn.padded(cudnn.padded(bias, 2, query_room), 3, key_room)
    return Packing(_moved(queries, query_room, 0, sees), _moved(keys, key_room, 0, None), bias, options, conditions)


def _moved(count: int, room: int, offset: Any, used: Array | None) -> Places:
    """So many positions, `offset` places further on."""
    if isinstance(offset, int) and offset == 0 and room == count:
        return Places(None, None, used)
    return Places(_range(room) - offset, _range(count) + offset, used)


def _gathered(shown: Array, room: int) -> Places:
    """The keys that are shown go first."""
    order = jnp.argsort(~shown, 1, stable=True).astype(np.int32)
    return Places(cudnn.padded(order, 1, room), shown.cumsum(1, np.int32) - 1, shown[:, None])


def _lengths(batch: int, queries: Any, keys: Any) -> dict[str, Array]:
    """cuDNN may give NaN for a length of 0."""
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return {name: jnp.broadcast_to(jnp.maximum(n, 1), (batch, 1))[:, 0].astype(np.int32) for name, n in lengths.items()}


def _range(count: int) -> Array:
    return jnp.arange(count, dtype=np.int32)[None]
