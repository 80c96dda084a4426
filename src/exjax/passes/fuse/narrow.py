"""Make one op of each linear layer or embedding on floats whose weight is narrower: int8, int4 or bfloat16."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax.lowering.target import Target
from exjax.passes.fuse.groups import NARROW_LAYER
from exjax.passes.integers import AFFINE, DEQUANTIZERS, PER_CHANNEL, PER_TENSOR, Blocks, as_blocks
from exjax.passes.layers import MOVE, Layer, as_layer
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.native.narrow.linear import can_round, longest_span
from exjax_kernels.xla.quantized.affine import quantized
from exjax_kernels.xla.quantized.narrow import EMBEDDING, LINEAR, ROUND

_BFLOAT16, _FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_DEQUANTIZE = op(*DEQUANTIZERS).named("source")
_UNPACK = op("exjax.unpack_int4", packed=Var("packed"))
_ROUND = op(ROUND, self=Var("input"), bits=Var("input_bits"), group_size=Var("input_group"))
_RESHAPE = op(Trait.RESHAPE, self=Var("input"))
_CAST = op(Trait.CAST, self=Var("input"))
_FROM_BYTES = op(Trait.CAST, self=lambda value: value.tensor.dtype == np.int8).named("source")
rules, roundings = Rules(), Rules()


class Stored(NamedTuple):
    """A matrix as the narrow ops take it."""

    weight: Value
    scales: Value | None = None
    zero_points: Value | None = None


def gather_narrow_layers(program: Program, target: Target) -> Program:
    matrices = (v.type for v in program.graph.inputs if isinstance(v.type, TensorType) and v.type.rank > 1)
    is_narrow = target.precision == "bfloat16" or any(type.dtype.itemsize < 4 for type in matrices)
    return rewrite(rewrite(program, target, rules) if is_narrow else program, target, roundings)


@roundings.on(op(ROUND, self=Var("input"), bits=16))
def _unused_leave(b: Rewriter, node: Node, input: Value) -> Value:
    """Sixteen bits are next to a float's own, and only the native kernels gain by them."""
    return input


@rules.on(op(Trait.PRODUCT))
def _linear(b: Rewriter, node: Node) -> Value | None:
    layer, type = as_layer(node), node.output.tensor
    if (
        not layer
        or not b.is_constant(layer.weight)
        or type.dtype.itemsize > 4
        or not b.target.specializes(NARROW_LAYER)
    ):
        return None
    if 0 in (*type.shape, *layer.weight.tensor.shape) or b.target.may_be_overridden(node):
        return None
    found = _DEQUANTIZE.match(layer.weight, b) or _FROM_BYTES.match(layer.weight, b)
    stored = _integer_matrix(b, found["source"], layer) if found else _half_matrix(b, layer)
    if stored is None:
        return None
    bias = layer.bias and b.cast(layer.bias, _FLOAT32 if stored.scales else _BFLOAT16)
    args = _input(b, layer.input, stored.scales)
    return b.cast(b.add(LINEAR, type.with_dtype(_FLOAT32), **args, **stored._asdict(), bias=bias), type.dtype)


def _half_matrix(b: Rewriter, layer: Layer) -> Stored | None:
    dtype = layer.weight.tensor.dtype
    if dtype != _BFLOAT16 and (dtype, b.target.precision) != (_FLOAT32, "bfloat16"):
        return None
    return Stored(_cast(b, _transposed(b, layer.weight) if layer.axis else layer.weight, _BFLOAT16))


def _integer_matrix(b: Rewriter, source: Node, layer: Layer) -> Stored | None:
    blocks = Blocks(source.args["self"], 1.0, None, (1, 1)) if source.has(Trait.CAST) else as_blocks(source)
    if not blocks or _is_for_bytes(b, source, blocks, layer.input):
        return None
    groups: Any = blocks.counts[1 - layer.axis]
    return _stored(b, blocks, layer.axis) if longest_span(layer.input.tensor.shape[-1], groups) else None  # type: ignore[arg-type]


def _is_for_bytes(b: Rewriter, source: Node, blocks: Blocks, input: Value) -> bool:
    """Where both sides are int8 with one scale for a whole sum, `fuse_quantized` makes a faster layer."""
    while move := MOVE.match(input):
        input = move["input"]
    is_plain = source.op in (PER_TENSOR, PER_CHANNEL) and not _UNPACK.matches(blocks.integers)
    has_bytes = input.node is not None and input.node.has(Trait.DECOMPRESS) and input.node.op != AFFINE
    return is_plain and has_bytes and _is_zero(b, blocks.zero_points)


def _stored(b: Rewriter, blocks: Blocks, axis: int = 0) -> Stored | None:
    """`axis` is that of the output channels."""
    packed, (rows, groups) = _UNPACK.match(blocks.integers, b), blocks.counts[:: 1 - 2 * axis]
    channels = blocks.integers.tensor.shape[axis]
    if (
        blocks.integers.tensor.dtype != np.int8
        or (rows, groups) not in ((channels, groups), (1, 1))
        or (packed and axis)
    ):
        return None

    def table(value: Argument, dtype: Any) -> Value:
        type = TensorType(np.dtype(dtype), (channels, groups))  # type: ignore[arg-type]
        if not isinstance(value, Value):
            return b.add("aten.full.default", type, size=type.shape, fill_value=value, dtype=type.dtype)
        shaped = _reshaped(b, _cast(b, value, dtype), blocks.counts)
        shaped = _transposed(b, shaped) if axis else shaped
        return shaped if rows == channels else b.add_once("aten.expand.default", type, self=shaped, size=type.shape)

    scales, zeros = _narrowest(blocks.scales), _narrowest(blocks.zero_points)
    weight = packed["packed"] if packed else _transposed(b, blocks.integers) if axis else blocks.integers
    return Stored(
        weight, table(scales, _held_as(scales)), None if _is_zero(b, zeros) else table(zeros, _held_as(zeros))
    )


def _narrowest(table: Any) -> Any:
    """The kernel widens what it loads."""
    found = _CAST.match(table)
    return (
        found["input"] if found and found["input"].tensor.dtype.itemsize < 4 <= table.tensor.dtype.itemsize else table
    )


def _held_as(table: Argument) -> np.dtype:
    is_narrow = isinstance(table, Value) and table.tensor.dtype.name in ("int8", "float16", "bfloat16")
    return table.tensor.dtype if is_narrow else _FLOAT32  # type: ignore[union-attr]


def _is_zero(b: Rewriter, zeros: Any) -> bool:
    return not zeros or (zeros in b.weights and not np.asarray(b.weights[zeros]).any())


def _input(b: Rewriter, input: Value, scales: Value | None) -> dict[str, Argument]:
    """A layer multiplies in integers if its input has been rounded, or has a half type's few bits anyway."""
    args: dict[str, Any] = {"input": input, "input_bits": None, "input_group": 0, "steps": None}
    if scales:
        depth: Any = input.tensor.shape[-1]
        groups: Any = scales.tensor.shape[1]
        if (found := _ROUND.match(input, b)) and can_round(depth, groups, found["input_group"]):
            args |= found
        elif (steps := _steps(b, input)) or input.tensor.dtype.itemsize < 4:
            args |= {"input_bits": 16, "input_group": longest_span(depth, groups), "steps": steps}
    return args | {"input": _cast(b, args["input"], _FLOAT32)}


def _steps(b: Rewriter, input: Value) -> Value | None:
    """The scales of an input that was dequantized from bytes, with a grid for each row."""
    depth = input.tensor.shape[-1]
    while found := _RESHAPE.match(input, b):
        input = found["input"]
    found = _DEQUANTIZE.match(input, b)
    blocks = found and input.tensor.dtype == _FLOAT32 and as_blocks(found["source"])
    if not blocks or blocks.integers.tensor.dtype.itemsize != 1 or input.tensor.shape[-1] != depth:
        return None
    scales, zeros = blocks.scales, blocks.zero_points
    while found := _CAST.match(zeros):
        zeros = found["input"]
    is_chosen = op(Trait.CHOOSES_GRID).matches(zeros) or zeros is None  # and so whole, and within a byte
    is_by_row = isinstance(scales, Value) and blocks.counts == (*input.tensor.shape[:-1], 1)
    return _cast(b, scales, _FLOAT32) if is_by_row and is_chosen else None  # type: ignore[arg-type]


@rules.on(op("aten.embedding.default", weight=_DEQUANTIZE))
def _dequantized_table(b: Rewriter, node: Node, source: Node) -> Value | None:
    """Only the rows that are asked for are dequantized."""
    blocks = as_blocks(source) if b.is_constant(source.output) else None
    return _embedding(b, node, blocks and _stored(b, blocks))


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
    return _embedding(b, node, _stored(b, Blocks(weight, scales, zeros, (rows, math.prod(scales.tensor.shape[1:])))))


def _embedding(b: Rewriter, node: Node, stored: Stored | None) -> Value | None:
    type = node.output.tensor
    if stored is None or type.dtype.itemsize > 4:
        return None
    rows = b.add(EMBEDDING, type.with_dtype(_FLOAT32), **stored._asdict(), indices=node.args["indices"])
    return b.cast(rows, type.dtype)


def _cast(b: Rewriter, value: Value, dtype: Any) -> Value:
    type = value.tensor.with_dtype(dtype)
    return value if type == value.type else b.add_once("aten._to_copy.default", type, self=value, dtype=type.dtype)


def _reshaped(b: Rewriter, value: Value, shape: Any) -> Value:
    type = value.tensor.with_shape(shape)
    return value if shape == value.tensor.shape else b.add_once("aten.reshape.default", type, self=value, shape=shape)


def _transposed(b: Rewriter, matrix: Value) -> Value:
    return b.add_once("aten.t.default", matrix.tensor.with_shape(matrix.tensor.shape[::-1]), self=matrix)
