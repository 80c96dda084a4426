"""Layers on floats whose weights are narrower, for a backend whose kernels read such weights as they are."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.passes.arithmetic.matrices import Matrix, filter_matrix, narrow_matrix
from exjax.passes.layers import CAST, DEQUANTIZED, LayerOperands
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.narrow import LINEAR, ROUND

_BFLOAT16, _FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_ROUNDED_ROWS = op(ROUND, self=Var("input"), bits=Var("input_bits"), group_size=Var("input_group"), dim=-1)
_ROUNDED_PIXELS = op(ROUND, self=Var("input"), bits=16, group_size=Var("group"), dim=1)
_ROUNDED = op(Trait.CAST, self=op(ROUND, self=Var("input"), bits=16)).if_any()
_RESHAPE = op(Trait.RESHAPE, self=Var("input"))


def narrow_layer(b: Rewriter, node: Node, layer: LayerOperands) -> Value | None:
    """None unless the backend serves the layer so."""
    is_empty = 0 in (*node.output.tensor.shape, *layer.weight.tensor.shape)
    is_linear = node.has(Trait.PRODUCT)
    # Nothing is folded over a weight that a mesh splits, so it must lie as the kernel reads it.
    is_ready = b.is_frozen(layer.weight) if is_linear and not layer.axis else b.is_constant(layer.weight)
    if is_empty or not is_ready or b.target.may_be_overridden(node):
        return None
    matrix = narrow_matrix(b, layer.weight, layer.axis) if is_linear else filter_matrix(b, layer)
    if matrix is None or not b.target.backend.reads_narrow(b.target.needs, node, matrix.quantization, matrix.shape[1]):
        return None
    return _linear(b, node, layer, matrix) if is_linear else _convolution(b, node, layer, matrix)


def _linear(b: Rewriter, node: Node, layer: LayerOperands, matrix: Matrix) -> Value:
    args, type = narrow_arguments(b, layer.input, matrix), node.output.tensor
    is_bfloat16 = args["input_bits"] and matrix.quantization.is_fixed
    bias = layer.bias and b.cast(layer.bias, _BFLOAT16 if is_bfloat16 else _FLOAT32)
    return b.cast(b.add(LINEAR, type.with_dtype(args["input"].tensor.dtype), **args, bias=bias), type.dtype)


def narrow_arguments(b: Rewriter, input: Value, matrix: Matrix) -> dict[str, Any]:
    """Those of a narrow linear layer, but for the bias.

    It multiplies in integers if its input has been rounded, or has a half type's few bits anyway. Any size of group
    will do for 16 bits. An input of float32 meets half weights as it is, unless the precision allows less.
    """
    args: dict[str, Any] = {"input": input, "input_bits": None, "input_group": 0, "steps": None}
    found = _ROUNDED_ROWS.match(input, b)
    if group_sizes := b.target.backend.input_groups(matrix.quantization, matrix.shape[1]):
        if found and found["input_group"] in group_sizes:
            args |= found
        elif (steps := _steps(b, input)) or input.tensor.dtype.itemsize < 4 or (found and found["input_bits"] == 16):
            args |= {"input_bits": 16, "input_group": group_sizes[0], "steps": steps}
    elif matrix.quantization.dtype == _BFLOAT16 and (
        input.tensor.dtype == _BFLOAT16 or b.target.precision == "bfloat16"
    ):
        args["input_bits"] = 16
    return args | {"input": narrow_input(b, unrounded(b, args["input"]))} | matrix._asdict()


def narrow_input(b: Rewriter, input: Value) -> Value:
    """In the type that the backend's kernel multiplies."""
    if not b.target.backend.multiplies_halves:
        return b.cast_once(input, _FLOAT32)
    return (
        b.cast_once(input, _BFLOAT16) if b.target.precision == "bfloat16" and input.tensor.dtype == _FLOAT32 else input
    )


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
    is_plain = quantization.bits == 8 and quantization.offset_dtype is None
    is_by_row = scales and shape[-1:] == (depth,) and quantization.counts(shape) == (*shape[:-1], 1)
    return b.cast_once(scales, _FLOAT32) if is_by_row and is_chosen and is_plain else None


def _convolution(b: Rewriter, node: Node, layer: LayerOperands, matrix: Matrix) -> Value:
    """The nodes that dequantize its filter and round its input are its alone, so that the backend can fuse them."""
    input, type = b.cast_once(unrounded(b, layer.input), _FLOAT32), node.output.tensor
    shape = matrix.shape[0], layer.weight.tensor.shape[1 - layer.axis], *layer.weight.tensor.shape[2:]
    found = _ROUNDED_PIXELS.match(layer.input, b)
    has_one_tap = math.prod(shape[2:]) == 1  # type: ignore[arg-type]
    if found and has_one_tap and found["group"] in b.target.backend.input_groups(matrix.quantization, matrix.shape[1]):
        input = b.add(ROUND, input.type, self=input, bits=16, group_size=found["group"], dim=1)
    args: dict[str, Argument] = {name: getattr(matrix, name) for name in ("quantization", "scales", "zero_points")}
    rows = b.add(DEQUANTIZE, TensorType(_FLOAT32, matrix.shape), input=matrix.weight, **args, dtype=_FLOAT32)
    filter = b.add("aten.reshape.default", TensorType(_FLOAT32, shape), self=rows, shape=shape)
    bias = layer.bias and b.cast(layer.bias, _FLOAT32)
    args = {**node.args, "input": input, "weight": b.transpose(filter) if layer.axis else filter, "bias": bias}
    return b.cast(b.add(node.op, type.with_dtype(_FLOAT32), **args), type.dtype)


def unrounded(b: Rewriter, input: Value) -> Value:
    """Sixteen bits are next to a float's own, and only a kernel that multiplies them as integers gains by them."""
    found = _ROUNDED.match(input, b)
    return b.cast_once(found["input"], input.tensor.dtype) if found else input
