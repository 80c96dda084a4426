"""Attention and its gradient by cuDNN. The JAX kernel serves whatever cuDNN does not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.gpu import cudnn, packing
from exjax.backends.gpu.cache import cudnn_cached_attention, suits_cache
from exjax.backends.gpu.partitioning import by_rows_and_heads, split_alike
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.primitive import Gradients, Wanted
from exjax_kernels.registry import Registry, kernel
from exjax_kernels.xla.nn.attention import attend, attention, default_scale

_Branch = Callable[[], list[Array]]

registry = Registry()
_BY_CUDNN: dict[str, Any] = {"registry": registry, "variant": "cudnn", "features": ["ampere"]}

kernel("exjax.cached_attention", condition=suits_cache, **_BY_CUDNN)(cudnn_cached_attention)


def _suits(node: Node) -> bool:
    return cudnn.may_serve(node) and node.args.get("sinks") is None


@kernel("aten.scaled_dot_product_attention.default", condition=_suits, **_BY_CUDNN)
def cudnn_scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    ctx: Context,
) -> Array:
    is_static = all(isinstance(size, int) and size for size in query.shape)
    if not (is_static and query.ndim == key.ndim == value.ndim <= 4):
        return attention(query, key, value, ctx, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = default_scale(query) if scale is None else scale
    operands = _of_rank_4(query), _of_rank_4(key), _of_rank_4(value)
    result = cudnn_attention(*operands, attn_mask, scale, True, ctx, fills=False, right=0 if is_causal else None)
    return result.reshape(result.shape[-query.ndim :])


@kernel("exjax.attention", condition=_suits, **_BY_CUDNN)
def cudnn_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    scale: float,
    safe: bool,
    ctx: Context,
    fills: bool = True,
    left: int | None = None,
    right: int | None = None,
    query_segments: Array | None = None,
    key_segments: Array | None = None,
) -> Array:
    mask = None if attn_mask is None else _of_rank_4(attn_mask)
    takes = cudnn.takes_shapes(query, key, value) and packing.takes_mask(mask, query, key)
    bounds = takes and _bounds(left, right, query.shape[2], key.shape[2])
    if not bounds:
        options = {"left": left, "right": right, "query_segments": query_segments, "key_segments": key_segments}
        return attend(query, key, value, attn_mask, scale, safe, ctx, fills, **options)
    layer = Attention(ctx.platform, ctx.precision, scale, safe, fills, *bounds)
    return layer(query, key, value, mask, query_segments, key_segments)


def _of_rank_4(array: Array) -> Array:
    return jnp.expand_dims(array, range(4 - array.ndim))


def _bounds(left: Any, right: Any, queries: int, keys: int) -> tuple[int | None, int | None] | None:
    """As `packing` takes them. None if they are negative, or if most of cuDNN's queries would be empty ones."""
    if not all(bound is None or (isinstance(bound, int) and bound >= 0) for bound in (left, right)):
        return None
    left = None if left is None or left >= queries - 1 else left
    right = keys - 1 if right is None else min(right, keys - 1)
    if left is None and right == keys - 1:
        return None, None
    return (left, right) if right <= queries else None


@dataclass(frozen=True)
class Attention(cudnn.CudnnLayer):
    """Its inputs are queries, keys, values, a mask of rank 4, and the segments of the queries and of the keys.

    It saves the result and the logsumexp of each query's scores. Only cuDNN's backward reads that, and would make NaN
    of the -inf that stands for it beside a plain result.
    """

    scale: float
    safe: bool
    fills: bool
    left: int | None
    right: int | None

    saves = 2

    def plain(self, query: Array, key: Array, value: Array, mask: Array | None, *segments: Array | None) -> Array:
        options = {"left": self.left, "right": self.right, "query_segments": segments[0], "key_segments": segments[1]}
        return attend(query, key, value, mask, self.scale, self.safe, self.ctx, self.fills, **options)

    def saving_plainly(self, *inputs: Any) -> list[Array]:
        result = self.plain(*inputs)
        return [result, jnp.full_like(result[..., 0], -jnp.inf, np.float32)]

    def forward(self, *inputs: Any) -> Array:
        served = partial(by_rows_and_heads, lambda *local: [_Call(self, *local).result()], *inputs[:4])
        return self._either(inputs, served, lambda: [self.plain(*inputs)])[0]

    def saving(self, *inputs: Any) -> list[Array]:
        served = partial(by_rows_and_heads, lambda *local: _Call(self, *local).saved(), *inputs[:4])
        return self._either(inputs, served, lambda: self.saving_plainly(*inputs))

    def backward(self, wanted: Wanted, gradient: Array, *arrays: Any) -> Gradients:
        """Every version of cuDNN has the gradient of a bias only if each head has its own, which all rows share."""
        *inputs, result, logsumexp = arrays
        query, key, _, mask = inputs[:4]
        if wanted[3] and mask.shape != (1, *query.shape[1:3], key.shape[2]):
            return [None] * len(wanted)
        count = 4 if wanted[3] else 3

        def on_each(*local: Any) -> list[Array]:
            return _Call(self, *local[:4]).gradients(*local[4:], of_mask=wanted[3])

        def plainly() -> list[Array]:
            return list(jax.vjp(lambda *x: self.plain(*x, *inputs[count:]), *inputs[:count])[1](gradient))

        served = partial(by_rows_and_heads, on_each, *inputs[:4], result, logsumexp, gradient, sums=True)
        return [*self._either(inputs, served, plainly), *[None] * (len(wanted) - count)]

    def _either(self, inputs: Sequence[Any], served: _Branch, plainly: _Branch) -> list[Array]:
        """A conditional, where only the values of the mask or the segments can tell whether cuDNN serves."""
        query, key, _, mask, *segments = inputs
        conditions = packing.pack(query, key, mask, self.left, self.right).conditions
        if all(ids is not None for ids in segments):  # which hide nothing if each row is one sequence
            conditions += [(ids == segments[0][:, :1]).all() for ids in segments]
        if not conditions:
            return served()
        if query.shape[2] == 1:  # a step of decoding must not wait for the host, and its scores are few
            return plainly()
        # XLA does not carry a split out of a conditional's branches, and would gather their results.
        return split_alike(query, key, lax.cond(jnp.stack(conditions).all(), served, plainly))


class _Call:
    """One call of cuDNN, on one device. Queries, keys and values are padded to one width."""

    def __init__(self, layer: Attention, query: Array, key: Array, value: Array, mask: Any) -> None:
        self._layer, self._inputs, self._mask = layer, (query, key, value), mask
        self._queries, self._keys, self._bias, options, _ = packing.pack(query, key, mask, layer.left, layer.right)
        self._function = cudnn.attention(scale=layer.scale, **options)
        self._width = cudnn.aligned(max(query.shape[3], value.shape[3]))

    def result(self) -> Array:
        return self._finished(self._function(*self._operands()))

    def saved(self) -> list[Array]:
        result, logsumexp = cudnn.with_logsumexp(self._function, *self._operands())
        return [self._finished(result), self._queries.unpack(logsumexp.mT[..., None])[..., 0]]

    def gradients(self, result: Array, logsumexp: Array, gradient: Array, *, of_mask: bool) -> list[Array]:
        result, gradient = (self._packed(self._queries, array) for array in (result, gradient))
        logsumexp = self._queries.pack(logsumexp[..., None])[..., 0].mT
        found = cudnn.gradients(self._function, self._operands(), result, logsumexp, gradient)
        gradients = [
            places.unpack(x)[..., : like.shape[3]] for places, x, like in zip(self._places, found, self._inputs)
        ]
        if of_mask:
            queries, keys = self._mask.shape[2:]
            is_written = jnp.tri(queries, keys, dtype=bool) if self._layer.right == 0 else True
            gradients.append(jnp.where(is_written, found[3][..., :queries, :keys], 0).astype(self._mask.dtype))
        return gradients

    @property
    def _places(self) -> Sequence[packing.Places]:
        return self._queries, self._keys, self._keys

    def _operands(self) -> list[Array]:
        packed = [self._packed(places, array) for places, array in zip(self._places, self._inputs)]
        return packed if self._bias is None else [*packed, self._bias]

    def _packed(self, places: packing.Places, array: Array) -> Array:
        return cudnn.padded(places.pack(array), 3, self._width)

    def _finished(self, result: Array) -> Array:
        result, sees = self._queries.unpack(result)[..., : self._inputs[2].shape[3]], self._queries.used
        return result if self._layer.safe or sees is None else jnp.where(sees[..., None], result, jnp.nan)
