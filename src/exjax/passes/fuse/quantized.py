"""Fuse dequantize → op → quantize into ops on integers.

A layer takes the integers behind its dequantized operands. A quantize node then moves up, past every op that it
commutes with, until it joins the layer, sum or average that made its input.
"""

from typing import Any, NamedTuple

import numpy as np

from exjax._support.weights import owned
from exjax.lowering.target import Target
from exjax.passes.layers import MOVE, PLAIN_SUM, as_layer, clamp_bounds, pad_fill
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.affine import quantized
from exjax_kernels.xla.quantized.convolution import CONVOLUTION
from exjax_kernels.xla.quantized.layers import BYTES
from exjax_kernels.xla.quantized.linear import LINEAR
from exjax_kernels.xla.quantized.spatial import AVERAGES

QUANTIZE, DEQUANTIZE, PER_CHANNEL = quantized("quantize_per_tensor dequantize_per_tensor dequantize_per_channel")
_DYNAMIC, _PER_TOKEN = quantized("dequantize_per_tensor.tensor dequantize_per_token")
_WEIGHT = op(PER_CHANNEL, DEQUANTIZE).named("source")
_STATIC = op(DEQUANTIZE, input=Var("input")).named("source")
_ANY_GRID = op(DEQUANTIZE, _DYNAMIC, _PER_TOKEN).named("source")
_CAST = op(Trait.CAST, self=Var("input"))
_PRODUCER = op().named("node")
rules = Rules()
# int32 holds this many products of a centred byte and an int8.
_MOST_TERMS = 2**31 // (255 * 128)


class Grid(NamedTuple):
    """The arguments of a static quantize or dequantize."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: np.dtype

    @classmethod
    def of(cls, node: Node) -> "Grid":
        return cls(*(node.args[name] for name in cls._fields))

    def nearest(self, value: float) -> int:
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(value) * np.float32(1 / self.scale)) + self.zero_point
        return int(np.clip(steps, self.quant_min, self.quant_max))


def fuse_quantized(program: Program, target: Target) -> Program:
    """Rounding has no gradient to speak of, so a program that is trained keeps its float ops."""
    is_quantized = any(node.has(Trait.QUANTIZED) for node in program.graph.walk())
    return rewrite(program, target, rules) if is_quantized and not target.is_trainable else program


@rules.on(op(QUANTIZE, input=Var("input"), dtype=BYTES.__contains__).where(lambda node: len(node.inputs) == 1))
def _move_up(b: Rewriter, node: Node, input: Value) -> Value | None:
    return _quantize(b, input, Grid.of(node)) if node.args["scale"] > 0 else None


@rules.on(op(Trait.PRODUCT, Trait.CONVOLUTION))
def _layer(b: Rewriter, node: Node) -> Value | None:
    layer = as_layer(node)
    found = layer and node.output.tensor.dtype.itemsize <= 4 and _WEIGHT.match(layer.weight, b)
    if not layer or not found or not _is_symmetric_int8(b, source := found["source"], layer.axis):
        return None
    weight = source.args["input"]
    if layer.axis:
        weight = b.add("aten.t.default", weight.tensor.with_shape(weight.tensor.shape[::-1]), self=weight)
    channels, *terms = weight.tensor.shape
    if not 0 < np.prod(terms) <= _MOST_TERMS:
        return None
    scale = source.args["scale" if source.op == DEQUANTIZE else "scales"]
    types = [TensorType(np.dtype(dtype), (channels,)) for dtype in (np.float32, np.int32, np.float32)]
    vectors = b.add_node("exjax.channel_terms", {"weight": weight, "scale": scale, "bias": layer.bias}, types).outputs
    is_linear = node.has(Trait.PRODUCT)
    input, scale, zero_point = _integers(b, layer.input, dynamic=is_linear) or (layer.input, 1.0, 0)
    result = b.add(
        LINEAR if is_linear else CONVOLUTION,
        node.output.tensor.with_dtype(np.float32),
        **{"input": input, "weight": weight, **dict(zip(("scales", "sums", "bias"), vectors))},
        **{"scale": scale, "zero_point": zero_point, "output": None},
        **({} if is_linear else {name: node.args[name] for name in ("stride", "padding", "dilation", "groups")}),
    )
    return b.cast(result, node.output.tensor.dtype)


def _is_symmetric_int8(b: Rewriter, dequantize: Node, axis: int) -> bool:
    args, type = dequantize.args, dequantize.args["input"].tensor
    if type.dtype != np.int8:
        return False
    if dequantize.op == DEQUANTIZE:
        return args["zero_point"] == 0
    zeros = args["zero_points"]
    return args["axis"] % type.rank == axis and (
        zeros is None or (zeros in b.weights and not owned(b.weights[zeros]).any())
    )


def _integers(b: Rewriter, value: Value, dynamic: bool = False) -> tuple[Value, Argument, Argument] | None:
    """The bytes that `value` was dequantized from, with their scale and zero point."""
    if (view := MOVE.named("node").match(value, b)) and (bytes := _integers(b, view["input"], dynamic)):
        input, scale, zero_point = bytes
        if isinstance(scale, Value) and scale.tensor.shape != (1,):
            return None
        return _again(b, view["node"], input), scale, zero_point
    found = (_ANY_GRID if dynamic else _STATIC).match(value, b)
    if found is None or (source := found["source"]).args["input"].tensor.dtype not in BYTES:
        return None
    input, scale, zero_point = list(source.args.values())[:3]
    if source.op == DEQUANTIZE:
        return (input, scale, zero_point) if len(source.inputs) == 1 else None
    shapes = {scale.tensor.shape, zero_point.tensor.shape}
    if shapes not in ({(1,)}, {(*input.tensor.shape[:-1], 1)}) or not _is_whole(zero_point):
        return None
    return input, b.cast(scale, np.float32), b.cast(zero_point, np.float32)


def _is_whole(zero_point: Value) -> bool:
    if found := _CAST.match(zero_point):
        return _is_whole(found["input"])
    return not zero_point.tensor.is_floating or op(Trait.CHOOSES_GRID).matches(zero_point)


def _again(b: Rewriter, node: Node, integers: Value, **changes: Any) -> Value:
    type = node.output.tensor.with_dtype(integers.tensor.dtype)
    return b.add(node.op, type, **{**node.args, "self": integers, **changes})


def _quantize(b: Rewriter, value: Value, grid: Grid) -> Value:
    # A half type rounds between the ops, and that must stay.
    if value.tensor.dtype == np.float32 and (found := _PRODUCER.match(value, b)):
        node = found["node"]
        if node.op == DEQUANTIZE and _fits(Grid.of(node), grid):
            return node.args["input"]
        if b.uses(value) <= 1 and (fused := _absorb(b, node, grid)):
            return fused
    return b.add(QUANTIZE, value.tensor.with_dtype(grid.dtype), input=value, **grid._asdict())


def _fits(source: Grid, grid: Grid) -> bool:
    within = grid.quant_min <= source.quant_min and source.quant_max <= grid.quant_max
    return within and source._replace(quant_min=grid.quant_min, quant_max=grid.quant_max) == grid


def _absorb(b: Rewriter, node: Node, grid: Grid) -> Value | None:
    """The quantized result of `node`, if it need not pass through floats."""
    type = node.output.tensor.with_dtype(grid.dtype)
    if node.op in (LINEAR, CONVOLUTION):
        return b.add(node.op, type, **{**node.args, "output": tuple(grid)})
    if bounds := clamp_bounds(node):
        if node.args["self"].tensor.is_floating:
            narrowed = grid._replace(quant_min=grid.nearest(bounds[0]), quant_max=grid.nearest(bounds[1]))
            return _quantize(b, node.args["self"], narrowed)
    elif MOVE.matches(node) or node.has(Trait.MAX_POOL):
        return _again(b, node, _quantize(b, node.args["self"], grid))
    elif (fill := pad_fill(node)) is not None:
        input = _quantize(b, node.args["self"], grid)
        return b.add("aten.constant_pad_nd.default", type, self=input, pad=node.args["pad"], value=grid.nearest(fill))
    elif node.op in AVERAGES and (found := _integers(b, node.args["self"])):
        input, scale, zero_point = found
        args = {**node.args, "self": input, "scale": scale, "zero_point": zero_point, "output": tuple(grid)}
        return b.add(AVERAGES[node.op], type, **args)
    elif PLAIN_SUM.matches(node):
        return _sum(b, node, grid)
    return None


def _sum(b: Rewriter, node: Node, grid: Grid) -> Value | None:
    args = {f"out_{name}": getattr(grid, name) for name in Grid._fields[:4]}
    for prefix, term in zip("ab", node.tensors):
        found = _STATIC.match(term, b)
        if found is None or (source := found["source"]).args["dtype"] != grid.dtype:
            return None
        args |= {prefix: source.args["input"], **{f"{prefix}_{name}": source.args[name] for name in Grid._fields[:4]}}
    return b.add("quantized_decomposed.add.default", node.output.tensor.with_dtype(grid.dtype), **args)
