"""Ops on bytes, from dequantize → op → quantize.

A layer takes the integers behind its dequantized operands. A quantize node then moves up, past every op that it
commutes with, until it joins the layer, sum or average that made its input.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from exjax.passes.layers import CAST, DEQUANTIZED, MOVE, PLAIN_SUM, LayerOperands, clamp_bounds, pad_fill
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, UNPACK, Quantization
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.convolution import CONVOLUTION
from exjax_kernels.xla.quantized.layers import BYTES
from exjax_kernels.xla.quantized.linear import LINEAR
from exjax_kernels.xla.quantized.spatial import AVERAGES

_PRODUCER = op().named("node")
# int32 holds this many products of a centred byte and an int8.
_MOST_TERMS = 2**31 // (255 * 128)


class Bytes(NamedTuple):
    """A layer's input. Its scale and zero point are numbers, or tensors with one entry or with one for each row."""

    input: Value
    scale: Value | float = 1.0
    zero_point: Value | int = 0


def is_fixed_bytes(quantization: Quantization) -> bool:
    return quantization.is_fixed and quantization.dtype in BYTES and not quantization.is_packed


_FIXED_BYTES = op(DEQUANTIZE, input=Var("input"), quantization=is_fixed_bytes).named("source")


def suits_integer_sums(weight: Node, axis: int) -> bool:
    """Whether a dequantized weight is symmetric int8, with one scale for all that an output channel sums."""
    quantization, shape = weight.args["quantization"], weight.output.tensor.shape
    is_symmetric = quantization.zero_point == 0 and weight.args["zero_points"] is None
    is_symmetric &= quantization.offset_dtype is None
    blocks, terms = (math.prod((*sizes[:axis], *sizes[axis + 1 :])) for sizes in (quantization.counts(shape), shape))
    is_int8 = quantization.dtype == np.int8 and quantization.bits in (4, 8)
    has_channel_scales = blocks == 1 and quantization.counts(shape)[axis] in (1, shape[axis])
    return is_int8 and is_symmetric and has_channel_scales and 0 < terms <= _MOST_TERMS


def integer_layer(b: Rewriter, node: Node, layer: LayerOperands, weight: Node, input: Bytes) -> Value:
    """The weight `suits_integer_sums`. The input may also be floats."""
    integers, scales, quantization = (weight.args[name] for name in ("input", "scales", "quantization"))
    if quantization.is_packed:
        integers = b.add(UNPACK, weight.output.tensor.with_dtype(np.int8), packed=integers)
    if layer.axis:
        integers = b.transpose(integers)
    scale = b.reshape(scales, (math.prod(scales.tensor.shape),)) if scales else quantization.scale
    types = [TensorType(np.dtype(dtype), integers.tensor.shape[:1]) for dtype in (np.float32, np.int32, np.float32)]
    terms = b.add_node("exjax.channel_terms", {"weight": integers, "scale": scale, "bias": layer.bias}, types).outputs
    args = {**input._asdict(), "weight": integers, **dict(zip(("scales", "sums", "bias"), terms)), "output": None}
    if node.has(Trait.CONVOLUTION):
        args |= {name: node.args[name] for name in ("stride", "padding", "dilation", "groups")}
    result = b.add(
        LINEAR if node.has(Trait.PRODUCT) else CONVOLUTION, node.output.tensor.with_dtype(np.float32), **args
    )
    return b.cast(result, node.output.tensor.dtype)


def bytes_behind(b: Rewriter, value: Value, dynamic: bool = False) -> Bytes | None:
    """What `value` was dequantized from. If `dynamic`, its scale and zero point may be tensors."""
    if (view := MOVE.named("node").match(value, b)) and (found := bytes_behind(b, view["input"], dynamic)):
        is_by_row = isinstance(found.scale, Value) and found.scale.tensor.shape != (1,)
        return None if is_by_row else found._replace(input=_again(b, view["node"], found.input))
    if not (matched := DEQUANTIZED.match(value, b)):
        return None
    input, quantization, scales, zero_points = (
        matched["source"].args[name] for name in ("input", "quantization", "scales", "zero_points")
    )
    if is_fixed_bytes(quantization):
        return Bytes(input, quantization.scale, quantization.zero_point)
    counts = quantization.counts(value.tensor.shape)
    shape = counts if quantization.block and counts == (*value.tensor.shape[:-1], 1) else (1,)
    if (
        not dynamic
        or quantization.dtype not in BYTES
        or quantization.is_packed
        or quantization.offset_dtype is not None
    ):
        return None
    if math.prod(counts) != math.prod(shape) or not zero_points or not _is_whole(zero_points):
        return None
    return Bytes(input, *(b.cast(b.reshape(table, shape), np.float32) for table in (scales, zero_points)))


def _is_whole(zero_points: Value) -> bool:
    if found := CAST.match(zero_points):
        return _is_whole(found["input"])
    return not zero_points.tensor.is_floating or op(Trait.CHOOSES_SCALE).matches(zero_points)


def _again(b: Rewriter, node: Node, integers: Value) -> Value:
    return b.add(node.op, node.output.tensor.with_dtype(integers.tensor.dtype), **{**node.args, "self": integers})


def quantize_early(b: Rewriter, value: Value, wanted: Quantization) -> Value:
    # A half type rounds between the ops, and that must stay.
    if value.tensor.dtype == np.float32 and (found := _PRODUCER.match(value, b)):
        node = found["node"]
        if DEQUANTIZED.matches(node) and _fits(node.args["quantization"], wanted):
            return node.args["input"]
        if b.uses(value) <= 1 and (fused := _absorb(b, node, wanted)):
            return fused
    return b.add(QUANTIZE, value.tensor.with_dtype(wanted.dtype), input=value, quantization=wanted)


def _fits(source: Quantization, wanted: Quantization) -> bool:
    is_alike = source.dtype == wanted.dtype and source == replace(wanted, limits=source.limits)
    return is_alike and wanted.limits[0] <= source.limits[0] and source.limits[1] <= wanted.limits[1]


def _nearest(quantization: Quantization, value: float) -> int:
    with np.errstate(over="ignore"):
        steps = np.rint(np.float32(value) * np.float32(1 / quantization.scale)) + quantization.zero_point
    low, high = quantization.limits
    return int(np.clip(steps, low, high))


def _absorb(b: Rewriter, node: Node, wanted: Quantization) -> Value | None:
    """The quantized result of `node`, if it need not pass through floats."""
    type = node.output.tensor.with_dtype(wanted.dtype)
    if node.op in (LINEAR, CONVOLUTION):
        return b.add(node.op, type, **{**node.args, "output": wanted})
    if bounds := clamp_bounds(node):
        if node.args["self"].tensor.is_floating:
            narrowed = replace(wanted, limits=tuple(_nearest(wanted, bound) for bound in bounds))
            return quantize_early(b, node.args["self"], narrowed)
    elif MOVE.matches(node) or node.has(Trait.MAX_POOL):
        return _again(b, node, quantize_early(b, node.args["self"], wanted))
    elif (fill := pad_fill(node)) is not None:
        args = {"self": quantize_early(b, node.args["self"], wanted), "pad": node.args["pad"]}
        return b.add("aten.constant_pad_nd.default", type, **args, value=_nearest(wanted, fill))
    elif node.op in AVERAGES and (found := bytes_behind(b, node.args["self"])):
        args = {**node.args, "self": found.input, "scale": found.scale, "zero_point": found.zero_point}
        return b.add(AVERAGES[node.op], type, **args, output=wanted)
    elif PLAIN_SUM.matches(node):
        return _sum(b, node, wanted)
    return None


def _sum(b: Rewriter, node: Node, wanted: Quantization) -> Value | None:
    args = _spelled_out("out", wanted)
    for name, term in zip("ab", node.tensors):
        found = _FIXED_BYTES.match(term, b)
        if not found or found["input"].tensor.dtype != wanted.dtype:
            return None
        args |= {name: found["input"], **_spelled_out(name, found["source"].args["quantization"])}
    return b.add("quantized_decomposed.add.default", node.output.tensor.with_dtype(wanted.dtype), **args)


def _spelled_out(prefix: str, quantization: Quantization) -> dict[str, Any]:
    """As the arguments of PyTorch's sum."""
    values = quantization.scale, quantization.zero_point, *quantization.limits
    return {f"{prefix}_{name}": x for name, x in zip(("scale", "zero_point", "quant_min", "quant_max"), values)}
