"""Ops whose result's size depends on the data. They run on the host, between delegates, on NumPy arrays.

In a pure function, an argument that a kernel only `moves` may be a tracer.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.errors import ExecutionError, UnsupportedError
from exjax_ir.graph import Node, values_in
from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar, index_dtype
from exjax_kernels.registry import kernel
from exjax_kernels.xla.indexing.gather import is_mask, take_rows
from exjax_kernels.xla.spellings import renamed

Host = np.ndarray


def _has_mask(node: Node) -> bool:
    return any(is_mask(value.tensor) for value in values_in(node.args["indices"]))


@kernel("aten.index.Tensor", variant="mask", condition=_has_mask, host=True, moves=("self",))
def index_with_mask(self: Host, indices: Sequence[Host | None]) -> Host:
    try:
        return self[tuple(slice(None) if i is None else i != 0 if is_mask(i) else i for i in indices)]
    except IndexError as error:
        raise ExecutionError(str(error)) from None


@kernel("aten.masked_select.default", moves=("self",))
def masked_select(self: Host, mask: Host) -> Host:
    shape = np.broadcast_shapes(self.shape, mask.shape)
    return self.__array_namespace__().broadcast_to(self, shape)[np.broadcast_to(mask != 0, shape)]


@kernel("aten.nonzero.default", "aten.argwhere.default")
def nonzero(self: Host) -> Host:
    return np.argwhere(self != 0).astype(index_dtype())


@kernel("aten.nonzero_numpy.default")
def nonzero_by_dim(self: Host) -> list[Host]:
    return list(nonzero(np.atleast_1d(self)).T)


kernel("aten.where.default")(renamed(nonzero_by_dim, condition="self"))


def _runs(x: Host) -> tuple[Host, Host, Host]:
    """The first of each run of equal slices of `x`, the run of each slice, and the runs' lengths. NaNs all differ."""
    starts = np.ones(len(x), bool)
    starts[1:] = np.any(x[1:] != x[:-1], axis=tuple(range(1, x.ndim)))
    return x[starts], np.cumsum(starts) - 1, np.diff(np.flatnonzero(starts), append=len(x))


def _unique(self: Host, dim: int | None, sort: bool, return_inverse: bool, return_counts: bool) -> tuple[Host, ...]:
    x = self.ravel() if dim is None else np.moveaxis(self, dim, 0)
    order = np.arange(len(x))
    if sort and x.size:
        columns = x.reshape(len(x), -1).T[::-1]
        order = np.lexsort(columns if x.dtype.kind in "biu" else columns.astype(np.float64))
    values, runs, counts = _runs(x[order])
    inverse = np.empty_like(runs)
    inverse[order] = runs
    if dim is not None:  # along a dim, PyTorch always fills in all three
        return np.moveaxis(values, 0, dim), inverse.astype(index_dtype()), counts.astype(index_dtype())
    inverse = inverse.reshape(self.shape) if return_inverse else inverse[:0]
    return values, inverse.astype(index_dtype()), (counts if return_counts else counts[:0]).astype(index_dtype())


@kernel("aten._unique2.default", "aten.unique_dim.default")
def unique(
    self: Host, dim: int | None = None, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Host, ...]:
    return _unique(self, dim, True, return_inverse, return_counts)


@kernel("aten._unique.default")
def unique_without_counts(self: Host, sorted: bool = True, return_inverse: bool = False) -> tuple[Host, ...]:
    return unique(self, return_inverse=return_inverse)[:2]


@kernel("aten.unique_consecutive.default", "aten.unique_dim_consecutive.default")
def unique_consecutive(
    self: Host, ctx: Context, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Host, ...]:
    if dim == -1 and ctx.node and ctx.node.outputs[0].tensor.rank != self.ndim:
        raise UnsupportedError("torch.export records a wrong shape for dim=-1; count the dim from the front")
    return _unique(self, dim, False, return_inverse, return_counts)


def _check_not_negative(x: Any, what: str, ctx: Context) -> None:
    ctx.check(bool(np.all(x >= 0)), f"{what} must not be negative, but one is {{}}", x.min(initial=0))


@kernel("aten.bincount.default")
def bincount(self: Host, ctx: Context, weights: Host | None = None, minlength: int = 0) -> Host:
    _check_not_negative(self, "the numbers to count", ctx)
    if weights is None or self.size == 0:
        return np.bincount(self, minlength=minlength).astype(index_dtype())
    totals = np.bincount(self, weights.astype(np.float64), minlength)
    return totals.astype(np.float32 if weights.dtype == np.float32 else np.float64)


def _size_is_unknown(node: Node) -> bool:
    return node.args["output_size"] is None


@kernel(
    "aten.repeat_interleave.self_Tensor", variant="any size", condition=_size_is_unknown, host=True, moves=("self",)
)
def repeat_interleave(self: Host, repeats: Host, ctx: Context, dim: int | None = None) -> Host:
    _check_not_negative(repeats, "repeats", ctx)
    x, dim = (self.ravel(), 0) if dim is None else (self, dim)
    return x.__array_namespace__().take(x, np.repeat(np.arange(x.shape[dim]), repeats), dim)


@kernel("aten.repeat_interleave.Tensor", variant="any size", condition=_size_is_unknown, host=True)
def repeated_positions(repeats: Host, ctx: Context) -> Host:
    return repeat_interleave(np.arange(repeats.size, dtype=repeats.dtype), repeats, ctx)


@kernel("aten.repeat_interleave.Tensor")
def repeated_positions_of_known_size(repeats: Array, output_size: int, ctx: Context) -> Array:
    ctx.check(repeats >= 0, "repeats must not be negative, but one is {}", repeats)
    ctx.check(repeats.sum() == output_size, f"repeats add up to {{}}, but output_size is {output_size}", repeats.sum())
    return jnp.repeat(jnp.arange(repeats.size, dtype=repeats.dtype), repeats, total_repeat_length=output_size)


@kernel("aten.repeat_interleave.self_Tensor")
def repeat_interleave_to_known_size(
    self: Array, repeats: Array, output_size: int, ctx: Context, dim: int | None = None
) -> Array:
    x, dim = (self.ravel(), 0) if dim is None else (self, dim)
    return take_rows(
        x, repeated_positions_of_known_size(jnp.broadcast_to(repeats, x.shape[dim]), output_size, ctx), dim
    )


@kernel("aten.one_hot.default", variant="any size", condition=lambda node: node.args["num_classes"] == -1, host=True)
def one_hot(self: Host, ctx: Context) -> Host:
    _check_not_negative(self, "classes", ctx)
    return (self[..., None] == np.arange(self.max(initial=0) + 1)).astype(index_dtype())


@kernel("aten.tensor_split.tensor_indices_or_sections")
def tensor_split(self: Host, tensor_indices_or_sections: Host, dim: int = 0) -> list[Host]:
    return np.array_split(self, tensor_indices_or_sections.tolist(), dim)


@kernel("aten.combinations.default")
def combinations(self: Array, r: int = 2, with_replacement: bool = False) -> Array:
    """The export leaves the size open, but it follows from the input's, so this can stay in the jit."""
    if r == 0:
        return self[:0]
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    positions = np.array(list(choose(range(self.size), r)), np.int32).reshape(-1, r)
    return take_rows(self, jnp.asarray(positions))


@kernel("aten._pack_padded_sequence.default")
def pack_padded_sequence(input: Host, lengths: Host, batch_first: bool, ctx: Context) -> tuple[Host, Host]:
    x = input.swapaxes(0, 1) if batch_first else input
    ok = np.all((lengths > 0) & (lengths <= len(x))) and np.all(lengths[:-1] >= lengths[1:])
    ctx.check(bool(ok), f"the lengths must lie between 1 and {len(x)}, with the longest first")
    present = np.arange(lengths[0])[:, None] < lengths
    return x[: lengths[0]][present], present.sum(1, dtype=index_dtype())


@kernel("aten._pad_packed_sequence.default")
def pad_packed_sequence(
    data: Host, batch_sizes: Host, batch_first: bool, padding_value: Scalar, total_length: int
) -> tuple[Host, Host]:
    present = np.arange(batch_sizes[0]) < batch_sizes[:, None]
    padded = np.full((max(total_length, len(present)), batch_sizes[0], *data.shape[1:]), padding_value, data.dtype)
    padded[: len(present)][present] = data
    return padded.swapaxes(0, 1) if batch_first else padded, present.sum(0, dtype=index_dtype())
