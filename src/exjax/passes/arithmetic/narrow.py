"""Layers on floats whose weights are narrower, for a backend whose kernels read such weights as they are.

A linear layer and a convolution get the same form of weight: a matrix with a row for each output channel, and tables
with an entry for each group of a row.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax.passes.layers import CAST, DEQUANTIZED, SWAP, LayerOperands
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.quantization import DEQUANTIZE, Quantization
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.narrow import LINEAR, ROUND

_INT8, _BFLOAT16, _FLOAT32 = np.dtype(np.int8), np.dtype(jnp.bfloat16), np.dtype(np.float32)
_TABLE_DTYPES = "int8", "float16", "bfloat16", "float32"
_ROUNDED_ROWS = op(ROUND, self=Var("input"), bits=Var("input_bits"), group_size=Var("input_group"), dim=-1)
_ROUNDED_PIXELS = op(ROUND, self=Var("input"), bits=16, group_size=Var("group"), dim=1)
_ROUNDED = op(Trait.CAST, self=op(ROUND, self=Var("input"), bits=16)).if_any()
_RESHAPE = op(Trait.RESHAPE, self=Var("input"))
_FILTER = op(Trait.RESHAPE, self=DEQUANTIZED).if_any()
_FROM_INT8 = CAST.where(lambda node: node.args["self"].tensor.dtype == _INT8)


class _Matrix(NamedTuple):
    weight: Value
    quantization: Quantization
    scales: Value | None = None
    zero_points: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.quantization.unpacked_shape(self.weight.tensor.shape)


def narrow_layer(b: Rewriter, node: Node, layer: LayerOperands) -> Value | None:
    """None unless the backend serves the layer so."""
    is_empty = 0 in (*node.output.tensor.shape, *layer.weight.tensor.shape)
    if is_empty or not b.is_constant(layer.weight) or b.target.may_be_overridden(node):
        return None
    is_linear = node.has(Trait.PRODUCT)
    matrix = _linear_matrix(b, layer) if is_linear else _filter_matrix(b, layer)
    if matrix is None or not b.target.backend.reads_narrow(b.target.needs, node, matrix.quantization, matrix.shape[1]):
        return None
    return _linear(b, node, layer, matrix) if is_linear else _convolution(b, node, layer, matrix)


def _linear_matrix(b: Rewriter, layer: LayerOperands) -> _Matrix | None:
    if found := DEQUANTIZED.match(layer.weight, b):
        return _integer_matrix(b, layer.axis, **found["source"].args)
    if found := _FROM_INT8.match(layer.weight, b):  # torchao casts the integers, and scales the layer's result
        return _integer_matrix(b, layer.axis, found["input"], Quantization(_INT8))
    dtype = layer.weight.tensor.dtype
    if dtype == _BFLOAT16 or (dtype == _FLOAT32 and b.target.precision == "bfloat16"):
        weight = b.transpose(layer.weight) if layer.axis else layer.weight
        return _Matrix(b.cast_once(weight, _BFLOAT16), Quantization(_BFLOAT16))
    return None


def _filter_matrix(b: Rewriter, layer: LayerOperands) -> _Matrix | None:
    filter, axis = layer.weight, layer.axis
    if axis and (swap := SWAP.match(filter, b)):
        filter, axis = swap["filter"], 0
    if not (found := _FILTER.match(filter, b)):
        if filter.tensor.dtype != _BFLOAT16:
            return None
        filter = b.transpose(filter) if axis else filter
        channels, *rest = filter.tensor.shape
        return _Matrix(b.reshape(filter, (channels, math.prod(rest))), Quantization(_BFLOAT16))  # type: ignore[arg-type]
    args, shape = dict(found["source"].args), found["source"].output.tensor.shape
    if filter.tensor.dtype.itemsize > 4 or shape[: axis + 1] != filter.tensor.shape[: axis + 1]:
        return None
    if axis:
        quantization = args["quantization"]
        if quantization.is_packed or quantization.counts(shape)[0] != 1:
            return None
        block = quantization.block[1::-1] + quantization.block[2:]
        args |= {"input": b.transpose(args["input"]), "quantization": replace(quantization, block=block)}
    return _integer_matrix(b, 0, **args)


def _integer_matrix(
    b: Rewriter,
    axis: int,
    input: Value,
    quantization: Quantization,
    scales: Value | None = None,
    zero_points: Value | None = None,
    **_: Any,
) -> _Matrix | None:
    """From the arguments of a dequantize node. `axis` is that of the output channels, and is 1 only in a matrix."""
    shape = quantization.unpacked_shape(input.tensor.shape)
    counts, channels, depth = quantization.counts(shape), shape[axis], math.prod(shape) // shape[axis]
    rows, groups, *others = counts[::-1] if axis else (*counts, 1)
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
        given = b.transpose(b.reshape(given, counts)) if axis else b.reshape(given, (rows, groups))
        type = given.tensor.with_shape(type.shape)
        return given if rows == channels else b.add_once("aten.expand.default", type, self=given, size=type.shape)

    weight = b.transpose(input) if axis else b.reshape(input, (channels, depth * quantization.bits // 8))
    scales = table(scales, quantization.scale)
    zero_points = table(zero_points, quantization.zero_point) if zero_points or quantization.zero_point else None
    block = 1, None if groups == 1 else depth // groups
    by_row = Quantization(_INT8, quantization.bits).with_tables(
        block, scales.tensor, zero_points and zero_points.tensor
    )
    return _Matrix(weight, by_row, scales, zero_points)


def _has_groups_of_whole_bytes(quantization: Quantization, group_size: int) -> bool:
    return quantization.dtype == _INT8 and quantization.bits in (4, 8) and group_size * quantization.bits % 8 == 0


def is_narrow_filter(filter: Value, matrix: Node) -> bool:
    """Whether the dequantize node that is reshaped to `filter` has the form that this module gives one.

    A filter that was passed over may also be a reshaped matrix.
    """
    quantization, shape = matrix.args["quantization"], matrix.output.tensor.shape
    channels = filter.tensor.shape[0]
    if len(shape) != 2 or shape[0] != channels:
        return False
    if len(quantization.block) != 2:
        return quantization == Quantization(_BFLOAT16)
    counts, tables = quantization.counts(shape), [table.tensor for table in matrix.tensors[1:]]
    has_tables = all(table.shape == (channels, counts[1]) and table.dtype.name in _TABLE_DTYPES for table in tables)
    return has_tables and _has_groups_of_whole_bytes(quantization, shape[1] // counts[1])


def _linear(b: Rewriter, node: Node, layer: LayerOperands, matrix: _Matrix) -> Value:
    """The layer multiplies in integers if its input has been rounded, or has a half type's few bits anyway."""
    input, type = layer.input, node.output.tensor
    args: dict[str, Any] = {"input": input, "input_bits": None, "input_group": 0, "steps": None}
    if group_sizes := b.target.backend.input_groups(matrix.quantization, matrix.shape[1]):
        if (found := _ROUNDED_ROWS.match(input, b)) and found["input_group"] in group_sizes:
            args |= found
        elif (steps := _steps(b, input)) or input.tensor.dtype.itemsize < 4:
            args |= {"input_bits": 16, "input_group": group_sizes[0], "steps": steps}
    args["input"] = b.cast_once(unrounded(b, args["input"]), _FLOAT32)
    bias = layer.bias and b.cast(layer.bias, _FLOAT32 if matrix.scales else _BFLOAT16)
    return b.cast(b.add(LINEAR, type.with_dtype(_FLOAT32), **args, **matrix._asdict(), bias=bias), type.dtype)


def _steps(b: Rewriter, input: Value) -> Value | None:
    """The scales of an input that was dequantized from bytes, with a scale and a zero point for each row."""
    depth = input.tensor.shape[-1]
    while found := _RESHAPE.match(input, b):
        input = found["input"]
    if not (found := DEQUANTIZED.match(input, b)) or input.tensor.dtype != _FLOAT32:
        return None
    quantization, scales, zeros = (found["source"].args[name] for name in ("quantization", "scales", "zero_points"))
    shape = input.tensor.shape
    while found := CAST.match(zeros):
        zeros = found["input"]
    is_chosen = zeros is None or op(Trait.CHOOSES_SCALE).matches(zeros)  # and so whole, and within a byte
    is_by_row = scales and shape[-1:] == (depth,) and quantization.counts(shape) == (*shape[:-1], 1)
    return b.cast_once(scales, _FLOAT32) if is_by_row and is_chosen and quantization.bits == 8 else None


def _convolution(b: Rewriter, node: Node, layer: LayerOperands, matrix: _Matrix) -> Value:
    """The nodes that dequantize its filter and round its input are its alone, so that the backend can fuse them."""
    input, type = b.cast_once(unrounded(b, layer.input), _FLOAT32), node.output.tensor
    shape = matrix.shape[0], layer.weight.tensor.shape[1 - layer.axis], *layer.weight.tensor.shape[2:]
    found = _ROUNDED_PIXELS.match(layer.input, b)
    has_one_tap = math.prod(shape[2:]) == 1  # type: ignore[arg-type]
    if found and has_one_tap and found["group"] in b.target.backend.input_groups(matrix.quantization, matrix.shape[1]):
        input = b.add(ROUND, input.type, self=input, bits=16, group_size=found["group"], dim=1)
    args: dict[str, Argument] = matrix._asdict()
    rows = b.add(DEQUANTIZE, TensorType(_FLOAT32, matrix.shape), input=args.pop("weight"), **args, dtype=_FLOAT32)
    filter = b.add("aten.reshape.default", TensorType(_FLOAT32, shape), self=rows, shape=shape)
    bias = layer.bias and b.cast(layer.bias, _FLOAT32)
    args = {**node.args, "input": input, "weight": b.transpose(filter) if layer.axis else filter, "bias": bias}
    return b.cast(b.add(node.op, type.with_dtype(_FLOAT32), **args), type.dtype)


def unrounded(b: Rewriter, input: Value) -> Value:
    """Sixteen bits are next to a float's own, and only a kernel that multiplies them as integers gains by them."""
    found = _ROUNDED.match(input, b)
    return b.cast_once(found["input"], input.tensor.dtype) if found else input
