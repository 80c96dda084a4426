"""Bring the many ops that quantize or dequantize to `exjax.quantize` and `exjax.dequantize`, with the very same values.

A node that these two cannot copy to the bit stays as it is, and runs on its own kernel. One such is an int8 tensor
less its int8 zero points, which wraps around in PyTorch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax._support.weights import owned
from exjax.lowering.target import Target
from exjax.passes.layers import CAST
from exjax.passes.patterns import Pattern, Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, stated
from exjax_ir.program import Program
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, UNPACK, Quantization, by_channel
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.dtypes import compute_type
from exjax_kernels.xla.quantized.affine import quantized
from exjax_kernels.xla.quantized.weights import EMBEDDING_BITS

_UNPACK = op(UNPACK, packed=Var("packed"))
_SCALE = {"scales": Var("scales"), "zero_points": Var("zero_points")}
_LONE_SCALE = {"scale": Var("scales"), "zero_point": Var("zero_points")}
rules = Rules()


def unify_quantization(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


def _both_ways(name: str, **args: Any) -> Pattern:
    return op(*quantized(f"quantize_{name} dequantize_{name}"), input=Var("input"), **args)


@rules.on(_both_ways("per_tensor.default,tensor,tensor2", **_LONE_SCALE))
def _per_tensor(b: Rewriter, node: Node, input: Value, scales: Any, zero_points: Any) -> Value | None:
    return _converted(b, node, input, (), scales, zero_points) if len(node.inputs) == len(node.tensors) else None


@rules.on(_both_ways("per_channel", **_SCALE))
def _per_channel(b: Rewriter, node: Node, input: Value, **tables: Any) -> Value | None:
    block = by_channel(node.args["axis"], input.tensor.rank)
    # Of the ops that have tables, only this one widens a half type before it divides.
    input = b.cast(input, compute_type(input.tensor.dtype))
    return _converted(b, node, input, block, **tables) if block else None


@rules.on(_both_ways("per_token", **_SCALE))
def _per_token(b: Rewriter, node: Node, input: Value, **tables: Any) -> Value | None:
    # PyTorch broadcasts the tables, so those of another shape would be spread along the row.
    if not input.tensor.rank or any(table.tensor.shape[-1:] != (1,) for table in node.tensors[1:]):
        return None
    return _converted(b, node, input, [1] * (input.tensor.rank - 1) + [None], **tables, rounds_last=True)


@rules.on(_both_ways("per_channel_group", **_SCALE))
def _per_group(b: Rewriter, node: Node, input: Value, **tables: Any) -> Value | None:
    *rows, width = input.tensor.shape
    if not isinstance(width, int):
        return None
    group = node.args["group_size"] if node.args["group_size"] < width else None
    return _converted(b, node, input, [1] * len(rows) + [group], **tables, rounds_last=True)


@rules.on(op("torchao.quantize_affine.default", "torchao.dequantize_affine.default", input=Var("input"), **_LONE_SCALE))
def _affine(b: Rewriter, node: Node, input: Value, **tables: Any) -> Value | None:
    sizes = [stated(size) for size in node.args["block_size"]]
    block = [None if size == whole != 1 else size for size, whole in zip(sizes, input.tensor.shape)]
    if not block or None in sizes or not all(isinstance(size, int | None) for size in block):
        return None
    return _converted(b, node, input, block, **tables, subtracts_in=node.output.tensor.dtype)


@rules.on(op(*EMBEDDING_BITS, weight=Var("weight"), weight_scales=Var("scales"), weight_zero_points=Var("zero_points")))
def _embedding(b: Rewriter, node: Node, weight: Value, scales: Value, zero_points: Value | None) -> Value | None:
    bits, groups = EMBEDDING_BITS[node.op], math.prod(scales.tensor.shape[1:])  # type: ignore[arg-type]
    if not weight.tensor.is_static or b.target.may_be_overridden(node):
        return None
    integers = Quantization(weight.tensor.dtype if bits == 8 else np.dtype(np.int8), bits)
    block = 1, None if groups == 1 else integers.unpacked_shape(weight.tensor.shape)[1] // groups
    table = _dequantized(b, weight, replace(integers, block=block), scales, zero_points, node.output.tensor.dtype)
    return table and b.add("aten.embedding.default", node.output.type, weight=table, indices=node.args["indices"])


def _converted(
    b: Rewriter,
    node: Node,
    input: Value,
    block: Sequence[int | None],
    scales: Any,
    zero_points: Any,
    rounds_last: bool = False,
    subtracts_in: np.dtype | None = None,
) -> Value | None:
    """What stands for a node of either kind. Without a `block`, its scale and zero point may be numbers."""
    dequantizes, result = node.has(Trait.DECOMPRESS), node.output.tensor
    dtype = input.tensor.dtype if dequantizes else result.dtype
    if dtype.kind not in "iu" or b.target.may_be_overridden(node):
        return None
    packed = _UNPACK.match(input, b) if dequantizes else None
    quantization = Quantization(dtype, bits=4 if packed else 0, block=tuple(block))
    given = node.args["quant_min"], node.args["quant_max"]
    limits = tuple(widest if limit is None else limit for limit, widest in zip(given, quantization.limits))
    if all(isinstance(limit, int) for limit in limits):
        quantization = replace(quantization, limits=limits)
    elif not dequantizes:
        return None
    if not isinstance(scales, Value):
        quantization, scales, zero_points = replace(quantization, scale=scales, zero_point=zero_points), None, None
    if zero_points and 0 in zero_points.tensor.shape:  # torchao's way to have none
        zero_points = None
    if dequantizes:
        integers = packed["packed"] if packed else input
        return _dequantized(b, integers, quantization, scales, zero_points, result.dtype, subtracts_in)
    return _add(b, QUANTIZE, dtype, input, quantization, scales, zero_points, rounds_last=rounds_last)


def _dequantized(
    b: Rewriter,
    integers: Value,
    quantization: Quantization,
    scales: Any,
    zero_points: Value | None,
    dtype: np.dtype,
    subtracts_in: np.dtype | None = None,
) -> Value | None:
    """Unless told what it `subtracts_in`, PyTorch promotes the integers, the zero points and then the scales."""
    rounds_to = dtype
    if quantization.block:
        zero_points = None if _changes_nothing(b, zero_points, scales) else zero_points
        difference = subtracts_in or jnp.promote_types(quantization.dtype, (zero_points or scales).tensor.dtype)
        product = jnp.promote_types(difference, scales.tensor.dtype)

        # Our op subtracts in the product's type, which is the same if the difference is exact in both.
        is_whole = not (zero_points and zero_points.tensor.is_floating)
        is_exact = is_whole and quantization.bits <= min(_digits(difference), _digits(product))
        if not scales.tensor.is_floating or not (is_exact or difference == product):
            return None

        # It multiplies in the wider of the scales' type and its result's, so a narrower product needs a cast after it.
        rounds_to = dtype if jnp.promote_types(product, dtype) == product else product
        zero_points = zero_points and _before_widening(zero_points)
        if jnp.promote_types(scales.tensor.dtype, rounds_to) != product:
            scales = b.cast(scales, product)
        elif rounds_to == product or (is_whole and quantization.bits <= 8):  # float32 holds a byte times a half exactly
            scales = _before_widening(scales)
    result = _add(b, DEQUANTIZE, rounds_to, integers, quantization, scales, zero_points, dtype=rounds_to)
    return result and b.cast(result, dtype)


def _add(
    b: Rewriter, op: str, gives: Any, input: Value, quantization: Quantization, *tables: Any, **args: Any
) -> Value | None:
    """A node of either op, if its scales and zero points have one entry for each block."""
    shape = quantization.unpacked_shape(input.tensor.shape)
    if any(table and math.prod(table.tensor.shape) != math.prod(quantization.counts(shape)) for table in tables):
        return None
    scales, zero_points = tables
    if scales:
        quantization = quantization.with_tables(quantization.block, scales.tensor, zero_points and zero_points.tensor)
    args |= {"quantization": quantization, "scales": scales, "zero_points": zero_points}
    return b.add(op, TensorType(gives, shape), input=input, **args)


def _changes_nothing(b: Rewriter, zero_points: Any, scales: Value) -> bool:
    """Whether they are all zero, and do not even widen the product."""
    if zero_points not in b.weights or owned(b.weights[zero_points]).any():
        return False
    return jnp.promote_types(zero_points.tensor.dtype, scales.tensor.dtype) == scales.tensor.dtype


def _digits(dtype: np.dtype) -> int:
    """How many bits two integers may have, for the dtype to hold their difference exactly."""
    return 8 * dtype.itemsize - 1 if dtype.kind in "iu" else jnp.finfo(dtype).nmant + 1


def _before_widening(table: Value) -> Value:
    """Our op widens its tables itself, so they can be held narrow."""
    found = CAST.match(table)
    is_widened = found and found["input"].tensor.dtype.itemsize < 4 and table.tensor.dtype == np.float32
    return found["input"] if found and is_widened else table
