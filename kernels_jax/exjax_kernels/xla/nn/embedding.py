"""Embedding tables, bags of their rows, and reductions over segments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar, cast, index_dtype, is_inexact, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.blocks import fits_a_block, map_in_blocks
from exjax_kernels.xla.indexing.gather import checked, take_rows
from exjax_kernels.xla.indexing.scatter import combine, identity

_SUM, _MEAN, _MAX = range(3)
_MOST_READS = 2  # for each row of a table, on average, up to which all that is read is held at once


@jax.custom_jvp
def _scale_gradient(x: Array, scale: Array) -> Array:
    return x


@_scale_gradient.defjvp
def _scale_gradient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, scale = primals
    return _scale_gradient(x, scale), jnp.where(scale == 0, 0, tangents[0] * cast(scale, x.dtype))


def table_rows(indices: Array, size: int, ctx: Context) -> Array:
    return checked(indices, size, ctx, what="an embedding table of size")


def _gradient_scale(rows: Array, size: int, padding_idx: int, scale_grad_by_freq: bool) -> Array:
    scale = cast(rows != padding_idx, np.float32)
    if scale_grad_by_freq:
        scale = scale / cast(take_rows(combine(jnp.zeros(size, np.int32), (rows,), 1, "sum"), rows), np.float32)
    return scale[..., None]


@kernel("aten.embedding.default")
def embedding(
    weight: Array,
    indices: Array,
    ctx: Context,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    return _looked_up(weight, table_rows(indices, weight.shape[0], ctx), padding_idx, scale_grad_by_freq)


def _looked_up(weight: Array, rows: Array, padding_idx: int, scale_grad_by_freq: bool) -> Array:
    result = take_rows(weight, rows)
    if is_inexact(weight.dtype) and (padding_idx >= 0 or scale_grad_by_freq):
        return _scale_gradient(result, _gradient_scale(rows, weight.shape[0], padding_idx, scale_grad_by_freq))
    return result


@kernel("aten.embedding_dense_backward.default")
def embedding_dense_backward(
    grad_output: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool, ctx: Context
) -> Array:
    rows, grad = table_rows(indices, num_weights, ctx), widen(grad_output)
    scale = _gradient_scale(rows, num_weights, padding_idx, scale_grad_by_freq)
    table = jnp.zeros((num_weights, grad.shape[-1]), grad.dtype)
    return cast(combine(table, (rows,), jnp.where(scale == 0, 0, grad * scale), "sum"), grad_output.dtype)


@kernel("aten.embedding_renorm.default")
def embedding_renorm(self: Array, indices: Array, max_norm: float, norm_type: float, ctx: Context) -> Array:
    rows = checked(indices.ravel(), self.shape[0], ctx, wrap=True, what="an embedding table of size")
    old = widen(take_rows(self, rows))
    norms = jnp.linalg.norm(old, norm_type, axis=1, keepdims=True)
    return combine(self, (rows,), jnp.where(norms > max_norm, old * (max_norm / (norms + 1e-7)), old))


def _segments(starts: Array, length: int) -> Array:
    """The segment of each of `length` elements; -1 before the first start."""
    return jnp.cumsum(combine(jnp.zeros(length, starts.dtype), (starts,), 1, "sum"), dtype=starts.dtype) - 1


@kernel("aten.embedding_bag.default", "aten.embedding_bag.padding_idx")
@kernel("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    ctx: Context,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Array, ...]:
    """The bags; then, for PyTorch's backward pass, the bag of each index, the bags' sizes and the rows of maxima."""
    if padding_idx is None:
        padding_idx = -1
    elif padding_idx < 0 and ctx.node and ctx.node.op == "aten.embedding_bag.padding_idx":
        padding_idx += weight.shape[0]
    dtype = jnp.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = cast(indices.ravel(), dtype), cast(offsets, dtype)
    count, length = offsets.shape[0] - include_last_offset, indices.shape[0]
    in_order = (offsets >= 0) & (offsets <= jnp.append(offsets[1:], length))
    ctx.check(in_order, f"the offsets must rise and stay within the {length} indices, but one is {{}}", offsets)
    ctx.check(offsets[:1] == 0, "the first offset must be 0, not {}", offsets[:1])
    # PyTorch's fast path for sums drops the indices past the last offset. Its other paths disagree with each other.
    if include_last_offset and (mode != _SUM or weight.dtype.itemsize > 4):
        ctx.check(
            offsets[-1:] == length, f"the last offset must be {length}, the count of indices, not {{}}", offsets[-1:]
        )

    bags = _segments(offsets, length)
    at = (jnp.where(indices == padding_idx, count, bags),)
    positions = table_rows(indices, weight.shape[0], ctx)
    sizes = combine(jnp.zeros(count, dtype), at, 1, "sum")

    def pool(table: Array) -> tuple[Array, Array | None]:
        rows = widen(_looked_up(table, positions, -1, scale_grad_by_freq))
        zeros = jnp.zeros((count, table.shape[1]), rows.dtype)
        if mode != _MAX:
            terms = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
            return combine(zeros, at, terms, "sum"), None
        first = _first_maximum(lax.stop_gradient(rows), at[0], count)
        maxima = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0) if length != 0 else zeros
        return maxima, jnp.where(first < length, take_rows(indices, first), 0)

    result, winners = _by_columns(pool, weight, length)
    if mode == _MEAN:
        result = result / cast(jnp.maximum(sizes, 1), result.dtype)[:, None]
    extras = [bags, sizes, sizes if winners is None else winners]
    if ctx.node and len(ctx.node.outputs) == 4:
        # Which of these PyTorch fills in depends on its device and code path; the export says which it took.
        extras = [_fitted(extra, value.tensor.shape) for extra, value in zip(extras, ctx.node.outputs[1:])]
    return cast(result, weight.dtype), *extras


def _by_columns(pool: Callable[[Array], Any], table: Array, length: int) -> Any:
    """`pool(table)`, which reads `length` rows. If they far outweigh the table, it gets a few columns at a time."""
    size = length * table.shape[1]
    if not isinstance(size, int) or fits_a_block(size) or length <= _MOST_READS * table.shape[0]:
        return pool(table)
    columns = map_in_blocks(pool, table.T[..., None], length)
    return jax.tree.map(lambda results: results[..., 0].T, columns)


def _fitted(x: Array, shape: tuple[Any, ...]) -> Array:
    return jnp.resize(x, shape) if all(isinstance(size, int) for size in shape) else x


def _first_maximum(rows: Array, bags: Array, count: int) -> Array:
    """For each bag and column, the position of the first maximum. A NaN wins only if it leads its bag."""
    length, shape = rows.shape[0], (count, rows.shape[1])
    positions = lax.broadcasted_iota(index_dtype(), rows.shape, 0)

    def first(where: Array | bool) -> Array:
        return combine(jnp.full(shape, length, index_dtype()), (bags,), jnp.where(where, positions, length), "amin")

    leads = positions == take_rows(first(True), bags)
    scores = jnp.where(jnp.isnan(rows), jnp.where(leads, np.inf, -np.inf).astype(rows.dtype), rows)
    best = combine(jnp.full(shape, -np.inf, rows.dtype), (bags,), scores, "amax")
    return first(scores == take_rows(best, bags))


@kernel("aten.segment_reduce.default")
def segment_reduce(
    data: Array,
    reduce: str,
    ctx: Context,
    lengths: Array | None = None,
    offsets: Array | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
) -> Array:
    if offsets is None:
        assert lengths is not None
        offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        if not unsafe:
            ends = offsets[..., -1]
            ctx.check(lengths >= 0, "a length must not be negative, but one is {}", lengths)
            ctx.check(ends == data.shape[axis], f"the lengths add up to {{}}, not to {data.shape[axis]}", ends)
    ctx.check((offsets >= 0) & (offsets <= data.shape[axis]), "a segment ends at {}, outside the data", offsets)
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)

    def one_row(data: Array, offsets: Array) -> Array:
        sizes, segments = jnp.diff(offsets), _segments(offsets, data.shape[0])
        start = jnp.full(
            (sizes.size, *data.shape[1:]), identity(reduce, data.dtype) if initial is None else initial, data.dtype
        )
        result = combine(
            start, (jnp.where(segments < 0, sizes.size, segments),), data, "sum" if reduce == "mean" else reduce
        )
        if reduce != "mean":
            return result
        sizes = cast(sizes, data.dtype).reshape(-1, *[1] * (data.ndim - 1))
        return jnp.where(sizes > 0, result / jnp.maximum(sizes, 1), np.nan if initial is None else result)

    batched: Callable[..., Array] = one_row
    for _ in range(axis % data.ndim):
        batched = jax.vmap(batched)
    return batched(data, offsets)
