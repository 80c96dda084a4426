"""Finding the narrow form of a weight.

A linear layer, a convolution and a stack of experts get the same one: a matrix with a row for each output channel, and
tables with an entry for each group of a row.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax.passes.layers import CAST, DEQUANTIZED, SWAP, LayerOperands
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_ir.quantization import Quantization
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

_INT8, _BFLOAT16, _FLOAT32 = np.dtype(np.int8), np.dtype(jnp.bfloat16), np.dtype(np.float32)
_HALVES = _BFLOAT16, np.dtype(np.float16)
_TABLE_DTYPES = "int8", "float16", "bfloat16", "float32"
_FILTER = op(Trait.RESHAPE, self=DEQUANTIZED).if_any()
_PERHAPS_HALVED = op(Trait.CAST, self=DEQUANTIZED).where(lambda node: node.output.tensor.dtype in _HALVES).if_any()
_FROM_INT8 = CAST.where(lambda node: node.args["self"].tensor.dtype == _INT8)
WIDENED = CAST.where(lambda node: node.args["self"].tensor.dtype in _HALVES and node.output.tensor.dtype == _FLOAT32)


class Matrix(NamedTuple):
    """With `table_quantization`, the scales and the offsets are integers too, and the super ones are their scales."""

    weight: Value
    quantization: Quantization
    scales: Value | None = None
    zero_points: Value | None = None
    offsets: Value | None = None
    table_quantization: Quantization | None = None
    super_scales: Value | None = None
    super_offsets: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.quantization.unpacked_shape(self.weight.tensor.shape)


def narrow_matrix(b: Rewriter, weight: Value, axis: int = 0) -> Matrix | None:
    """Of a matrix whose output channels lie along `axis`; or of a stack (E, N, K), whose arrays go by `as_rows`."""
    leading = weight.tensor.rank - 1
    if found := _PERHAPS_HALVED.match(weight, b):
        return _integer_matrix(b, axis, leading, **found["source"].args)
    if found := _FROM_INT8.match(weight, b):  # torchao casts the integers, and scales the layer's result
        return _integer_matrix(b, axis, leading, found["input"], Quantization(_INT8))
    if found := WIDENED.match(weight, b):
        weight = found["input"]
    weight = b.transpose(weight) if axis else weight
    if weight.tensor.dtype == _FLOAT32 and b.target.precision == "bfloat16":
        weight = b.cast_once(weight, _BFLOAT16)
    return _half_matrix(b, weight, leading)


def _half_matrix(b: Rewriter, weight: Value, leading: int) -> Matrix | None:
    dtype = weight.tensor.dtype
    return Matrix(as_rows(b, weight, leading), Quantization(dtype)) if dtype in _HALVES else None


def as_rows(b: Rewriter, value: Value, leading: int) -> Value:
    """A row for each index of its `leading` dims. A stack that a mesh splits keeps its dims, or XLA would gather it."""
    shape: Any = value.tensor.shape
    if leading > 1 and not b.is_constant(value):
        return value
    return b.reshape(value, (math.prod(shape[:leading]), math.prod(shape[leading:])))


def filter_matrix(b: Rewriter, layer: LayerOperands) -> Matrix | None:
    filter, axis = layer.weight, layer.axis
    if axis and (swap := SWAP.match(filter, b)):
        filter, axis = swap["filter"], 0
    if not (found := _FILTER.match(filter, b)):
        return _half_matrix(b, b.transpose(filter) if axis else filter, 1)
    args, shape = dict(found["source"].args), found["source"].output.tensor.shape
    if filter.tensor.dtype.itemsize > 4 or shape[: axis + 1] != filter.tensor.shape[: axis + 1]:
        return None
    if axis:
        quantization = args["quantization"]
        if quantization.is_packed or quantization.counts(shape)[0] != 1:
            return None
        block = quantization.block[1::-1] + quantization.block[2:]
        args |= {"input": b.transpose(args["input"]), "quantization": replace(quantization, block=block)}
    matrix = _integer_matrix(b, 0, 1, **args) if _suits_filters(args["quantization"]) else None
    return None if matrix and matrix.table_quantization else matrix


def _suits_filters(quantization: Quantization) -> bool:
    return quantization.dtype == _INT8 and quantization.bits in (4, 8) and quantization.offset_dtype is None


def _integer_matrix(
    b: Rewriter,
    axis: int,
    leading: int,
    input: Value,
    quantization: Quantization,
    scales: Value | None = None,
    zero_points: Value | None = None,
    offsets: Value | None = None,
    **_: Any,
) -> Matrix | None:
    """From the arguments of a dequantize node. The output channels are its `leading` dims, or a matrix's `axis` 1."""
    shape = quantization.unpacked_shape(input.tensor.shape)
    counts = quantization.counts(shape)
    sizes, blocks = (shape[::-1], counts[::-1]) if axis else (shape, counts)
    channels, depth = math.prod(sizes[:leading]), math.prod(sizes[leading:])
    rows, (groups, *others) = math.prod(blocks[:leading]), blocks[leading:]
    is_by_row = (rows == channels or rows == groups == 1) and math.prod(others) == 1
    is_packed_by_column = quantization.is_packed and axis
    if not is_by_row or is_packed_by_column or not _has_groups_of_whole_bytes(quantization, depth // groups):
        return None

    def table(given: Value | None, number: float) -> Value:
        type = TensorType(_FLOAT32, (channels, groups))
        if given is None:
            return b.add_once("aten.full.default", type, size=type.shape, fill_value=number, dtype=type.dtype)
        if given.tensor.dtype.name not in _TABLE_DTYPES:
            given = b.cast_once(given, _FLOAT32)
        if leading > 1 and rows == channels and not b.is_constant(given):
            return b.reshape(given, counts)
        given = b.transpose(b.reshape(given, counts)) if axis else b.reshape(given, (rows, groups))
        type = given.tensor.with_shape(type.shape)
        return given if rows == channels else b.add_once("aten.expand.default", type, self=given, size=type.shape)

    inner = {} if axis or rows != channels else _quantized_tables(b, leading, counts, scales=scales, offsets=offsets)
    scales, offsets = table(scales, quantization.scale), offsets and table(offsets, 0)
    zero_points = table(zero_points, quantization.zero_point) if zero_points or quantization.zero_point else None
    weight = b.transpose(input) if axis else as_rows(b, input, leading)
    integers = Quantization(quantization.dtype, quantization.bits)
    matrix = Matrix(weight, integers, scales, zero_points, offsets)._replace(**inner)
    types = (given and given.tensor for given in (matrix.scales, matrix.zero_points, matrix.offsets))
    return matrix._replace(quantization=integers.with_tables((1, None if groups == 1 else depth // groups), *types))


def _quantized_tables(b: Rewriter, leading: int, counts: tuple[int, ...], **tables: Value | None) -> dict[str, Any]:
    """The fields of a `Matrix` for tables that are dequantized themselves, if all are, alike and by a scale alone."""
    fields: dict[str, Any] = {}
    for name, table in tables.items():
        if table is None:
            continue
        found = DEQUANTIZED.match(table, b)
        if not found or table.type != TensorType(_FLOAT32, counts):
            return {}
        inner = _integer_matrix(b, 0, leading, **found["source"].args)
        if not inner or inner.zero_points or inner.offsets or inner.table_quantization:
            return {}
        if fields.setdefault("table_quantization", inner.quantization) != inner.quantization:
            return {}
        fields |= {name: inner.weight, f"super_{name}": inner.scales}
    return fields


def _has_groups_of_whole_bytes(quantization: Quantization, group_size: int) -> bool:
    return quantization.dtype in (np.int8, np.uint8) and group_size * quantization.bits % 8 == 0


def is_narrow_filter(filter: Value, matrix: Node) -> bool:
    """Whether the dequantize node that is reshaped to `filter` has the form that this module gives one.

    A filter that was passed over may also be a reshaped matrix.
    """
    quantization, shape = matrix.args["quantization"], matrix.output.tensor.shape
    channels = filter.tensor.shape[0]
    if len(shape) != 2 or shape[0] != channels:
        return False
    if len(quantization.block) != 2:
        return quantization in map(Quantization, _HALVES)
    counts, tables = quantization.counts(shape), [table.tensor for table in matrix.tensors[1:]]
    has_tables = all(table.shape == (channels, counts[1]) and table.dtype.name in _TABLE_DTYPES for table in tables)
    has_whole_bytes = _has_groups_of_whole_bytes(quantization, shape[1] // counts[1])
    return has_tables and has_whole_bytes and _suits_filters(quantization)
