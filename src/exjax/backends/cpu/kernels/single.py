"""Kernels for single ops, and for the moves and look-ups that keep their layouts free."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.cpu.kernels.registries import in_nhwc, is_nhwc, logical, native, on_float32
from exjax_ir.graph import Node
from exjax_ir.op_def import ops_with
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.native.gemm.byte_steps import BYTES
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.registry import Declared
from exjax_kernels.xla.nn.embedding import table_rows
from exjax_kernels.xla.quantized.affine import quantize
from exjax_kernels.xla.shape.views import permutation
from exjax_kernels.xla.windows import Sizes

_FEW_ROWS, _LONG_ROW = 16, 64


@native("aten.layer_norm.default", layout=logical, condition=on_float32())
def layer_norm(
    input: Array, normalized_shape: Sizes, weight: Array | None, bias: Array | None, eps: float, ctx: Context, **_: Any
) -> Array:
    return normalization.row_norm(ctx.machine, input, weight, bias, eps, len(normalized_shape))


@native("aten.rms_norm.default", layout=logical, condition=on_float32())
def rms_norm(input: Array, normalized_shape: Sizes, weight: Array | None, eps: float | None, ctx: Context) -> Array:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return normalization.row_norm(ctx.machine, input, weight, None, eps, len(normalized_shape), centred=False)


def _along_rows(node: Node) -> bool:
    type = node.args["self"].tensor
    return not type.is_permuted and node.args["dim"] % type.rank == type.rank - 1


@native("aten.softmax.int", "aten._softmax.default", layout=logical, condition=on_float32(_along_rows))
def softmax(self: Array, ctx: Context, **_: Any) -> Array:
    return normalization.softmax(ctx.machine, self)


@native("aten._safe_softmax.default", layout=logical, condition=on_float32(_along_rows))
def safe_softmax(self: Array, ctx: Context, **_: Any) -> Array:
    return normalization.softmax(ctx.machine, self, safe=True)


@native("aten.max_pool2d.default", layout=in_nhwc("self"), condition=on_float32(is_nhwc, *BYTES))
def max_pool(
    self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, ctx: Context
) -> Array:
    return pooling.max_pool(ctx.machine, self, kernel_size, stride, padding, dilation, ceil_mode)


@native("aten.avg_pool2d.default", layout=in_nhwc("self"), condition=on_float32(is_nhwc))
def avg_pool(self: Array, kernel_size: Sizes, stride: Sizes, padding: Sizes, ctx: Context, **options: Any) -> Array:
    return pooling.avg_pool(ctx.machine, self, kernel_size, stride, padding, **options)


def _pools_all(node: Node) -> bool:
    dims = node.args.get("dim", (2, 3)) or ()
    return is_nhwc(node) and {dim % 4 for dim in dims} == {2, 3} and node.output.tensor.shape[2:] in ((), (1, 1))


@native(
    *("aten.mean.dim", "aten.adaptive_avg_pool2d.default", "aten._adaptive_avg_pool2d.default"),
    layout=in_nhwc("self"),
    condition=on_float32(_pools_all),
)
def global_average(self: Array, ctx: Context, keepdim: bool = True, **_: Any) -> Array:
    means = pooling.spatial_mean(ctx.machine, self)
    return means[:, None, None] if keepdim else means


@native("exjax.quantized_adaptive_avg_pool2d", layout=in_nhwc("self"), condition=on_float32(_pools_all, *BYTES))
def global_average_of_bytes(self: Array, scale: float, zero_point: int, output: Any, ctx: Context, **_: Any) -> Array:
    count = self.shape[1] * self.shape[2]
    means = (pooling.spatial_sum(ctx.machine, self) - float(count * zero_point)) / count
    return quantize(means * scale, output)[:, None, None]


def _adds_few_rows(node: Node) -> bool:
    type, dims = node.args["self"].tensor, node.args["dim"] or ()
    if len(dims) != 1 or type.rank < 2 or type.is_permuted or node.args["dtype"] or not type.is_floating:
        return False
    count, *row = type.shape[min(dims) :]
    is_static = all(isinstance(size, int) for size in (count, *row))
    return is_static and 1 < count <= _FEW_ROWS and math.prod(row) >= _LONG_ROW


@native("aten.sum.dim_IntList", layout=logical, condition=_adds_few_rows)
def sum_of_few_rows(self: Array, dim: Sizes, keepdim: bool, **_: Any) -> Array:
    """Such as the results of a token's experts. XLA fuses additions, but hands a reduction to other threads."""
    rows = (lax.index_in_dim(widen(self), index, dim[0], keepdim) for index in range(self.shape[dim[0]]))
    return cast(functools.reduce(operator.add, rows), self.dtype)


def _relabelled(node: Node) -> Declared:
    order, dims = node.args["self"].tensor.dim_order, permutation(node)
    return {"self": order}, tuple(dims.index(dim) for dim in order)


@native(*ops_with(Trait.PERMUTE), layout=_relabelled, condition=on_float32(lambda node: node.output.tensor.rank > 2))
def permute(self: Array, **_: Any) -> Array:
    """The same array in another dim order. XLA could not fuse a real move into the native kernel that follows."""
    return self


def _merged_axes(node: Node) -> range | None:
    """The axes of a permuted array that a reshape makes one, if they lie side by side and it does nothing else."""
    source, shape = node.args["self"].tensor, node.output.tensor.shape
    lost = source.rank - len(shape)
    for dim in range(len(shape)) if lost > 0 and source.is_permuted else ():
        axes = range(start := source.dim_order.index(dim), start + lost + 1)
        keeps_others = source.shape[:dim] + source.shape[dim + lost + 1 :] == shape[:dim] + shape[dim + 1 :]
        if keeps_others and source.dim_order[start : axes.stop] == tuple(range(dim, dim + lost + 1)):
            return axes
    return None


def _merged(node: Node) -> Declared:
    order, axes = node.args["self"].tensor.dim_order, _merged_axes(node)
    assert axes
    kept = order[: axes.start + 1] + order[axes.stop :]
    return {"self": order}, tuple(sorted(kept).index(dim) for dim in kept)


@native(*ops_with(Trait.RESHAPE), layout=_merged, condition=on_float32(lambda node: bool(_merged_axes(node))))
def merge_dims(self: Array, ctx: Context, **_: Any) -> Array:
    """So a channels-last image becomes a sequence of tokens without a move."""
    axes = ctx.node and _merged_axes(ctx.node)
    assert axes
    return lax.collapse(self, axes.start, axes.stop)


def _packed_table(node: Node) -> Declared:
    return {"weight": node.args["weight"].tensor.layout}, ()


def _is_packed(node: Node) -> bool:
    return node.args["weight"].tensor.packing is not None


@native("aten.embedding.default", layout=_packed_table, condition=_is_packed)
def packed_embedding(weight: Array, indices: Array, ctx: Context, **_: Any) -> Array:
    """A table that is tied to a linear layer is held once, in that layer's packing."""
    assert ctx.node
    type = ctx.node.args["weight"].tensor
    rows = table_rows(indices, type.shape[0], ctx)
    found = type.packing.rows(weight, rows, type.shape)
    missing = np.nan if type.is_floating else 0  # for integers, it is their scales that are NaN
    return jnp.where((rows < type.shape[0])[..., None], found, jnp.asarray(missing, weight.dtype))
