"""Rearranging the operands of quantized layers.

Each function gives one value to all who ask, so that a tied weight stays one, and so does an input that layers share.
"""

from typing import Any

from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Value


def cast(b: Rewriter, value: Value, dtype: Any) -> Value:
    type = value.tensor.with_dtype(dtype)
    return value if type == value.type else b.add_once("aten._to_copy.default", type, self=value, dtype=type.dtype)


def reshaped(b: Rewriter, value: Value, shape: tuple[Any, ...]) -> Value:
    type = value.tensor.with_shape(shape)
    return value if shape == value.tensor.shape else b.add_once("aten.reshape.default", type, self=value, shape=shape)


def transposed(b: Rewriter, matrix: Value) -> Value:
    return b.add_once("aten.t.default", matrix.tensor.with_shape(matrix.tensor.shape[::-1]), self=matrix)
