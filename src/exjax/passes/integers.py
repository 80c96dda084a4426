"""Reading the many dequantize ops as one thing: integers, with a scale and a zero point for each block of them."""

import math
from typing import NamedTuple

import numpy as np

from exjax_ir.graph import Node, Value
from exjax_kernels.xla.quantized.affine import quantized

PER_TENSOR, PER_CHANNEL, PER_GROUP, PER_TOKEN = quantized(
    "dequantize_per_tensor dequantize_per_channel dequantize_per_channel_group dequantize_per_token"
)
AFFINE = "torchao.dequantize_affine.default"
DEQUANTIZERS = PER_TENSOR, PER_CHANNEL, PER_GROUP, PER_TOKEN, AFFINE


class Blocks(NamedTuple):
    """`counts` says how many blocks there are along each axis."""

    integers: Value
    scales: Value | float
    zero_points: Value | int | None
    counts: tuple[object, ...]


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


def declares_four_bits(node: Node) -> bool:
    low, high = node.args["quant_min"], node.args["quant_max"]
    return node.args["input"].tensor.dtype == np.int8 and low is not None and high is not None and -8 <= low <= high < 8
