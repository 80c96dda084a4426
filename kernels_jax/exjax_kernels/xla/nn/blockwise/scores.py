"""What attention computes for some queries and some keys: a block of them, or all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import HALVES, cast, widen
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.matmul import accumulate
from exjax_kernels.xla.nn.blockwise.grid import Axes, Grid
from exjax_kernels.xla.nn.dropout import kept_in_rows

_FEW_QUERIES = 16


class Operands(NamedTuple):
    """`rows` and `columns` number the queries and the keys from 1, so 0 marks a position that a block repeats.

    The mask, the numbers and the segments all broadcast to the scores. A `scale` is here only if it is traced, as one
    that is computed from symbolic sizes is.
    """

    query: Any
    key: Any
    value: Any
    rows: Any
    columns: Any
    mask: Any = None
    query_segments: Any = None
    key_segments: Any = None
    seeds: Any = None
    scale: Any = None


BY_QUERY, _BY_KEY, _BY_SCORE = Axes(queries=-2), Axes(keys=-2), Axes(-2, -1)
AXES = Operands(BY_QUERY, _BY_KEY, _BY_KEY, _BY_SCORE, _BY_SCORE, _BY_SCORE, _BY_SCORE, _BY_SCORE, BY_QUERY, Axes())


@dataclass(frozen=True)
class Attention:
    """All about a call but its arrays. Layers that agree in it share their traces."""

    grid: Grid
    scale: float | None
    safe: bool
    fills: bool
    dropout_p: float
    softcap: float | None
    platform: str
    precision: lax.Precision

    def scores(self, x: Operands) -> Array:
        """They are float32 at least, and -inf where they are hidden."""
        ctx = Context(self.platform, self.precision)
        scores = scaled_scores(x.query, x.key, self.scale if x.scale is None else x.scale, ctx)
        if self.softcap:
            scores = jnp.tanh(scores / self.softcap) * self.softcap
        for seen in self._conditions(x):
            scores = jnp.where(seen, scores, -jnp.inf)
        if x.mask is None:
            return scores
        if x.mask.dtype != bool:
            return scores + widen(x.mask)
        if self.fills:
            return jnp.where(x.mask, scores, -jnp.inf)
        return scores + jnp.where(x.mask, np.float32(0), np.float32(-np.inf))

    def _conditions(self, x: Operands) -> list[Array]:
        conditions = [(x.rows > 0) & (x.columns > 0)] if self.grid.overlaps else []
        if self.grid.left is not None:
            conditions.append(x.columns >= x.rows - self.grid.left)
        if self.grid.right is not None:
            conditions.append(x.columns <= x.rows + self.grid.right)
        if x.query_segments is not None:
            conditions.append(x.query_segments == x.key_segments)
        return conditions

    def weighted_sums(self, weights: Array, x: Operands) -> Array:
        if self.dropout_p:
            kept = kept_in_rows(x.seeds, x.columns, self.dropout_p)
            weights = jnp.where(kept, weights / (1 - self.dropout_p or 1), 0)
        return weighted_sums(weights, x.value, Context(self.platform, self.precision))


def scaled_scores(query: Array, key: Array, scale: Any, ctx: Context) -> Array:
    """Scaling the query saves a pass over the scores, but in a half type only bfloat16 by a power of two is exact."""
    if query.dtype not in HALVES:
        return _per_group(_times_transposed, widen(query) * scale, widen(key), ctx)
    if isinstance(scale, Array):
        return _per_group(_times_transposed, query, key, ctx) * scale
    if query.dtype == jnp.bfloat16 and math.frexp(scale)[0] == 0.5 and scale <= 1:
        query, scale = query * scale, 1
    return _per_group(partial(_times_transposed, scale=scale), query, key, ctx)


def weighted_sums(weights: Array, value: Array, ctx: Context) -> Array:
    if value.dtype in HALVES:
        return _per_group(accumulate, cast(weights, value.dtype), value, ctx)
    return _per_group(accumulate, weights, widen(value), ctx)


def _times_transposed(query: Array, key: Array, ctx: Context, scale: float = 1) -> Array:
    multiply: Callable[..., Array] = accumulate if scale == 1 else partial(product, jnp.matmul, scale=scale)
    # XLA copies the operand that is transposed. In a step of decoding, the keys are a whole cache and the queries few.
    if isinstance(query.shape[-2], int) and query.shape[-2] <= _FEW_QUERIES:
        return multiply(key, query.mT, ctx).mT
    return multiply(query, key.mT, ctx)


def group_size(a: Array, b: Array) -> Any:
    """How many heads of `a` share a head of `b`. It is 1 where the heads broadcast."""
    if min(a.ndim, b.ndim) < 3 or a.shape[-3] == b.shape[-3] or 1 in (a.shape[-3], b.shape[-3]):
        return 1
    return a.shape[-3] // b.shape[-3]


def _per_group(multiply: Callable[[Array, Array, Context], Array], a: Array, b: Array, ctx: Context) -> Array:
    """Heads of `a` that share a head of `b` become more rows of one product, so `b` is never repeated."""
    if (size := group_size(a, b)) == 1:
        return multiply(a, b, ctx)
    *batch, heads, rows, width = a.shape
    result = multiply(a.reshape(*batch, b.shape[-3], size * rows, width), b, ctx)
    return result.reshape(*result.shape[:-3], heads, rows, result.shape[-1])
