"""Distances and similarities between vectors."""

import math

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, promote, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import map_in_blocks
from exjax_kernels.xla.linalg.vector_norms import vector_norm
from exjax_kernels.xla.pointwise.arithmetic import add
from exjax_kernels.xla.pointwise.elementary import absolute
from exjax_kernels.xla.reduction.reductions import safe_root, total
from exjax_kernels.xla.tables import only_tangent

_PRODUCT_IF_LARGE, _PRODUCT = 0, 1


@kernel("aten.dist.default")
def dist(self: Array, other: Array, p: float) -> Array:
    return vector_norm(jnp.subtract(*promote(self, other)), p)


@kernel("aten.pairwise_distance.default")
def pairwise_distance(x1: Array, x2: Array, p: float, eps: float, keepdim: bool = False) -> Array:
    return vector_norm(add(jnp.subtract(*promote(x1, x2)), float(eps)), p, -1, keepdim)


@kernel("aten.cosine_similarity.default")
def cosine_similarity(x1: Array, x2: Array, dim: int, eps: float) -> Array:
    def direction(x: Array) -> Array:
        norm = vector_norm(x, 2, dim, keepdim=True)
        return cast(widen(x) / widen(jnp.where(norm < eps, eps + only_tangent(norm), norm)), x.dtype)

    return total(jnp.multiply(*map(direction, jnp.broadcast_arrays(*promote(x1, x2)))), dim)


def _lengths(differences: Array, p: float) -> Array:
    if p == 0:  # a count, which unlike the norm's keeps a NaN
        return total(jnp.minimum(jnp.ceil(abs(lax.stop_gradient(differences))), 1), -1)
    if p != math.inf or differences.shape[-1] == 0:
        return vector_norm(differences, 2 if p == math.inf else p, -1)
    # Each tied coordinate gets the whole gradient, where a norm would share it out.
    longest, gaps = vector_norm(lax.stop_gradient(differences), p, -1), absolute(differences)
    return longest + jnp.where(gaps == longest[..., None], only_tangent(gaps), 0).sum(-1)


@kernel("aten._euclidean_dist.default")
def euclidean_dist(x1: Array, x2: Array, ctx: Context) -> Array:
    a, b = widen(x1), widen(x2)
    products = jnp.matmul(a, b.mT, precision=ctx.precision)
    squares = (a * a).sum(-1)[..., None] - 2 * products + (b * b).sum(-1)[..., None, :]
    return cast(safe_root(jnp.maximum(squares, 0)), x1.dtype)


@kernel("aten.cdist.default", "aten._cdist_forward.default")
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None, ctx: Context) -> Array:
    mode, rows = compute_mode or _PRODUCT_IF_LARGE, (x1.shape[-2], x2.shape[-2])
    is_large = any(not isinstance(count, int) or count > 25 for count in rows)
    if p == 2 and (mode == _PRODUCT or (mode == _PRODUCT_IF_LARGE and is_large)):
        return euclidean_dist(x1, x2, ctx)

    def distances(row: Array) -> Array:
        differences = row[..., None, :] - x2
        if p == math.inf:  # this maximum passes over a NaN, though that of `pdist` does not
            differences = jnp.where(jnp.isnan(differences), 0, differences)
        return _lengths(differences, p)

    row_size = math.prod(jnp.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])) * math.prod(x2.shape[-2:])
    return jnp.moveaxis(map_in_blocks(distances, jnp.moveaxis(x1, -2, 0), row_size), 0, -2)


@kernel("aten.pdist.default", "aten._pdist_forward.default")
def pdist(self: Array, p: float) -> Array:
    if self.shape[0] == 0:  # which has no row to read
        return jnp.zeros(0, self.dtype)
    count = self.shape[0]
    pairs = jnp.nonzero(~jnp.tri(count, dtype=bool), size=count * (count - 1) // 2)  # `triu_indices` uses float64
    return map_in_blocks(lambda pair: _lengths(self[pair[0]] - self[pair[1]], p), pairs, self.shape[1])
