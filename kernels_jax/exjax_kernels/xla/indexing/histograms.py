"""Histograms. A bin holds its left edge, and the last bin its right edge too."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type, index_dtype, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.sorting import bucketize
from exjax_kernels.xla.pointwise.arithmetic import true_divide
from exjax_kernels.xla.reduction.reductions import aminmax
from exjax_kernels.xla.spellings import one_result
from exjax_kernels.xla.tables import aten


def _outer_edges(x: Array, given: Sequence[float] | None, margin: float, ctx: Context) -> tuple[Array, Array]:
    """The `given` range, or that of the data; widened by `margin` if it is empty."""
    low, high = (cast(end, x.dtype) for end in given or (aminmax(x) if x.size else (0, 1)))
    ctx.check(jnp.isfinite(low) & jnp.isfinite(high), "the range of a histogram must be finite")
    padding = jnp.where(low == high, cast(margin, x.dtype), 0)
    return low - padding, high + padding


@kernel("aten.histc.default")
def histc(self: Array, bins: int, min: float, max: float, ctx: Context) -> Array:
    x = lax.stop_gradient(self).ravel()
    low, high = _outer_edges(x, None if min == max and x.size else (min, max), 1, ctx)
    positions = jnp.minimum(cast(true_divide((x - low) * bins, high - low), index_dtype()), bins - 1)
    inside = cast((x >= low) & (x <= high), compute_type(x.dtype))
    return cast(jnp.zeros(bins, inside.dtype).at[positions].add(inside), x.dtype)


def _even_edges(low: Array, high: Array, bins: int) -> Array:
    """Each edge is measured from the nearer end, as in `torch.linspace`."""
    steps, width = jnp.arange(bins + 1, dtype=low.dtype), true_divide(high - low, bins)
    return jnp.where(steps < (bins + 1) // 2, low + width * steps, high - width * (bins - steps))


@kernel(*aten("histogramdd.default,int_bins,TensorList_bins"))
def histogramdd(
    self: Array,
    bins: int | Sequence[int | Array],
    weight: Array | None,
    density: bool,
    ctx: Context,
    range: Sequence[float] | None = None,
) -> tuple[Array, list[Array]]:
    columns = self.reshape(math.prod(self.shape[:-1]), self.shape[-1]).T
    weights = jnp.ones(columns.shape[1], self.dtype) if weight is None else weight.ravel()
    all_edges, positions = [], []
    for axis, (column, edges) in enumerate(zip(columns, [bins] * len(columns) if isinstance(bins, int) else bins)):
        if isinstance(edges, int):
            edges = _even_edges(*_outer_edges(column, range and range[2 * axis : 2 * axis + 2], 0.5, ctx), edges)
        weights = jnp.where((column >= edges[0]) & (column <= edges[-1]), weights, 0)
        positions.append(bucketize(column, edges[1:-1], right=True))
        all_edges.append(edges)
    shape = [len(edges) - 1 for edges in all_edges]
    counts = jnp.zeros(shape, compute_type(self.dtype)).at[tuple(positions)].add(widen(weights))
    if density:
        volumes = functools.reduce(
            lambda volume, edges: volume[..., None] * jnp.diff(edges), all_edges, cast(1, self.dtype)
        )
        counts = counts / counts.sum() / volumes
    return cast(counts, self.dtype), all_edges


@kernel("aten.histogram.bin_ct", "aten.histogram.bins_tensor")
def histogram(self: Array, bins: int | Array, ctx: Context, **options: Any) -> tuple[Array, Array]:
    counts, (edges,) = histogramdd(self[..., None], [bins], ctx=ctx, **options)
    return counts, edges


kernel(*aten("_histogramdd_from_bin_cts _histogramdd_from_bin_tensors"))(one_result(histogramdd, 0))
kernel("aten._histogramdd_bin_edges.default")(one_result(histogramdd, 1))
