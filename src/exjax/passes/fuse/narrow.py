"""Look up the rows of an int8 or int4 table before they are dequantized."""

import math

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.integers import (
    DEQUANTIZERS,
    Blocks,
    Stored,
    as_blocks,
    as_stored,
)
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.affine import quantized
from exjax_kernels.xla.quantized.narrow import EMBEDDING, ROUND

_FLOAT32 = np.dtype(np.float32)
_DEQUANTIZE = op(*DEQUANTIZERS).named("source")
rules, roundings = Rules(), Rules()


def gather_narrow_tables(program: Program, target: Target) -> Program:
    return rewrite(rewrite(program, target, rules) if has_narrow_matrix(program) else program, target, roundings)


def has_narrow_matrix(program: Program) -> bool:
    matrices = (v.type for v in program.graph.inputs if isinstance(v.type, TensorType) and v.type.rank > 1)
    return any(type.dtype.itemsize < 4 for type in matrices)


@roundings.on(op(ROUND, self=Var("input"), bits=16))
def _without_rounding(b: Rewriter, node: Node, input: Value) -> Value:
    """Sixteen bits are next to a float's own, and only the native kernels gain by them."""
    return input


@rules.on(op("aten.embedding.default", weight=_DEQUANTIZE))
def _dequantized_table(b: Rewriter, node: Node, source: Node) -> Value | None:
    """Only the rows that are asked for are dequantized."""
    blocks = as_blocks(source) if b.is_constant(source.output) else None
    return _embedding(b, node, blocks and as_stored(b, blocks))


@rules.on(op(*quantized("embedding_byte.default,dtype embedding_4bit.default,dtype")))
def _quantized_table(b: Rewriter, node: Node) -> Value | None:
    """In the same form as a linear layer has it, so that a tied table can be held once."""
    weight, scales, zeros = tables = tuple(
        node.args[name] for name in ("weight", "weight_scales", "weight_zero_points")
    )
    (rows, width), dtype = weight.tensor.shape, node.output.tensor.dtype
    if not b.is_constant(*tables) or not weight.tensor.is_static or scales.tensor.dtype.itemsize < dtype.itemsize:
        return None
    if "4bit" in node.op:
        weight = b.add("exjax.unpack_int4", TensorType(np.dtype(np.int8), (rows, 2 * width)), packed=weight)
    return _embedding(b, node, as_stored(b, Blocks(weight, scales, zeros, (rows, math.prod(scales.tensor.shape[1:])))))


def _embedding(b: Rewriter, node: Node, stored: Stored | None) -> Value | None:
    type = node.output.tensor
    if stored is None or type.dtype.itemsize > 4:
        return None
    rows = b.add(EMBEDDING, type.with_dtype(_FLOAT32), **stored._asdict(), indices=node.args["indices"])
    return b.cast(rows, type.dtype)
