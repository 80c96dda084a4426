"""Reading the many dequantize ops as one thing: integers, with a scale and a zero point for each block of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.affine import quantized

PER_TENSOR, PER_CHANNEL, PER_GROUP, PER_TOKEN = quantized(
    "dequantize_per_tensor dequantize_per_channel dequantize_per_channel_group dequantize_per_token"
)
AFFINE = "torchao.dequantize_affine.default"
DEQUANTIZERS = PER_TENSOR, PER_CHANNEL, PER_GROUP, PER_TOKEN, AFFINE
UNPACK = op("exjax.unpack_int4", packed=Var("packed"))
CAST = op(Trait.CAST, self=Var("input"))


class Blocks(NamedTuple):
    """`counts` says how many blocks there are along each axis."""

    integers: Value
    scales: Value | float
    zero_points: Value | int | None
    counts: tuple[Any, ...]


class Stored(NamedTuple):
    """A matrix as the narrow ops take it."""

    weight: Value
    scales: Value | None = None
    zero_points: Value | None = None


def as_blocks(node: Node) -> Blocks | None:
    """None also where the op would round its products more coarsely than its result."""
    args, type = node.args, node.args["input"].tensor
    shape, names = type.shape, ("scale", "zero_point") if "scale" in args else ("scales", "zero_points")
    scales, zero_points = (args[name] for name in names)
    if type.is_floating or not type.rank or 0 in shape:
        return None
    if node.op == PER_TENSOR:
        return Blocks(args["input"], scales, zero_points, (1,) * type.rank) if len(node.inputs) == 1 else None
    if node.op == AFFINE:
        if not all(isinstance(size, int) for size in args["block_size"]):
            return None
        counts = tuple(size if block == 1 else size // block for size, block in zip(shape, args["block_size"]))
    elif scales.tensor.dtype.itemsize < node.output.tensor.dtype.itemsize:
        return None
    elif node.op == PER_CHANNEL:
        counts = tuple(size if axis == args["axis"] % type.rank else 1 for axis, size in enumerate(shape))
    elif node.op == PER_TOKEN:
        counts = (*shape[:-1], 1)
    elif type.is_static:
        counts = (*shape[:-1], shape[-1] // min(args["group_size"], shape[-1]))
    else:
        return None
    zero_points = None if zero_points is None or 0 in zero_points.tensor.shape else zero_points
    tables = [table.tensor.shape for table in (scales, zero_points) if table]
    if any(math.prod(table) != math.prod(counts) for table in tables):  # type: ignore[arg-type]
        return None
    if node.op == PER_TOKEN and any(table[-1:] != (1,) for table in tables):
        return None
    return Blocks(args["input"], scales, zero_points, counts)


def as_stored(b: Rewriter, blocks: Blocks, axis: int = 0) -> Stored | None:
    """`axis` is that of the matrix's output channels."""
    integers, packed, (rows, groups) = blocks.integers, UNPACK.match(blocks.integers, b), blocks.counts[:: 1 - 2 * axis]
    channels = integers.tensor.shape[axis]
    if integers.tensor.dtype != np.int8 or (rows, groups) not in ((channels, groups), (1, 1)) or (packed and axis):
        return None

    def table(value: Value | float) -> Value:
        if not isinstance(value, Value):
            type = TensorType(np.dtype(np.float32), (channels, groups))
            return b.add_once("aten.full.default", type, size=type.shape, fill_value=value, dtype=type.dtype)
        is_narrow = value.tensor.dtype.name in ("int8", "float16", "bfloat16")
        shaped = reshaped(b, value if is_narrow else cast(b, value, np.float32), blocks.counts)
        shaped = transposed(b, shaped) if axis else shaped
        type = shaped.tensor.with_shape((channels, groups))
        return shaped if rows == channels else b.add_once("aten.expand.default", type, self=shaped, size=type.shape)

    weight = packed["packed"] if packed else transposed(b, integers) if axis else integers
    zeros = _before_widening(blocks.zero_points)
    return Stored(weight, table(_before_widening(blocks.scales)), None if is_zero(b, zeros) else table(zeros))


def _before_widening(table: Any) -> Any:
    """A kernel widens what it loads."""
    found = CAST.match(table)
    is_widened = found and found["input"].tensor.dtype.itemsize < 4 and table.tensor.dtype == np.float32
    return found["input"] if found and is_widened else table


def is_zero(b: Rewriter, zeros: Any) -> bool:
    return not zeros or (zeros in b.weights and not np.asarray(b.weights[zeros]).any())


# These give one value to all who ask, so that a tied weight stays one, and so does an input that layers share.
def cast(b: Rewriter, value: Value, dtype: Any) -> Value:
    type = value.tensor.with_dtype(dtype)
    return value if type == value.type else b.add_once("aten._to_copy.default", type, self=value, dtype=type.dtype)


def reshaped(b: Rewriter, value: Value, shape: tuple[Any, ...]) -> Value:
    type = value.tensor.with_shape(shape)
    return value if shape == value.tensor.shape else b.add_once("aten.reshape.default", type, self=value, shape=shape)


def transposed(b: Rewriter, matrix: Value) -> Value:
    return b.add_once("aten.t.default", matrix.tensor.with_shape(matrix.tensor.shape[::-1]), self=matrix)
