"""Give the layers on floats whose weights are narrower, int8, int4 or bfloat16, the form that native kernels read."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.lowering.target import Target
from exjax.passes.fuse import narrow
from exjax.passes.integers import (
    AFFINE,
    CAST,
    DEQUANTIZERS,
    PER_CHANNEL,
    PER_TENSOR,
    UNPACK,
    Blocks,
    Stored,
    as_blocks,
    as_stored,
    cast,
    is_zero,
    reshaped,
    transposed,
)
from exjax.passes.layers import MOVE, Layer, as_layer
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.native.layers.narrow_linear import can_round, longest_span
from exjax_kernels.xla.quantized.narrow import FILTER, LINEAR, ROUND

_BFLOAT16, _FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_DEQUANTIZE = op(*DEQUANTIZERS).named("source")
_ROUND = op(ROUND, self=Var("input"), bits=Var("input_bits"), group_size=Var("input_group"), dim=-1)
_ROUNDED_PIXELS = op(ROUND, self=Var("input"), bits=16, group_size=Var("group"), dim=1)
_RESHAPE = op(Trait.RESHAPE, self=Var("input"))
_FROM_BYTES = op(Trait.CAST, self=lambda value: value.tensor.dtype == np.int8).named("source")
# Tables are rewritten in the same sweep, so that one that is tied to a layer stays one value.
rules = Rules(narrow.rules)


def gather_narrow_layers(program: Program, target: Target) -> Program:
    is_narrow = target.precision == "bfloat16" or narrow.has_narrow_matrix(program)
    return rewrite(program, target, rules) if is_narrow else program


def _served(b: Rewriter, node: Node) -> Layer | None:
    layer = as_layer(node)
    if not layer or not b.is_constant(layer.weight) or b.target.may_be_overridden(node):
        return None
    return None if 0 in (*node.output.tensor.shape, *layer.weight.tensor.shape) else layer


@rules.on(op(Trait.PRODUCT).where(lambda node: node.output.tensor.dtype.itemsize <= 4))
def _linear(b: Rewriter, node: Node) -> Value | None:
    if not (layer := _served(b, node)):
        return None
    found, type = _DEQUANTIZE.match(layer.weight, b) or _FROM_BYTES.match(layer.weight, b), node.output.tensor
    stored = _integer_matrix(b, found["source"], layer) if found else _half_matrix(b, layer)
    if stored is None:
        return None
    bias = layer.bias and b.cast(layer.bias, _FLOAT32 if stored.scales else _BFLOAT16)
    args = _input(b, layer, stored.scales)
    return b.cast(b.add(LINEAR, type.with_dtype(_FLOAT32), **args, **stored._asdict(), bias=bias), type.dtype)


def _half_matrix(b: Rewriter, layer: Layer) -> Stored | None:
    dtype = layer.weight.tensor.dtype
    if dtype != _BFLOAT16 and (dtype, b.target.precision) != (_FLOAT32, "bfloat16"):
        return None
    return Stored(cast(b, transposed(b, layer.weight) if layer.axis else layer.weight, _BFLOAT16))


def _integer_matrix(b: Rewriter, source: Node, layer: Layer) -> Stored | None:
    blocks = Blocks(source.args["self"], 1.0, None, (1, 1)) if source.has(Trait.CAST) else as_blocks(source)
    if not blocks or _is_for_bytes(b, source, blocks, layer.input):
        return None
    depth: Any = blocks.integers.tensor.shape[1 - layer.axis]
    return as_stored(b, blocks, layer.axis) if longest_span(depth, blocks.counts[1 - layer.axis]) else None


@rules.on(op("aten.convolution.default", weight=op(Trait.RESHAPE, self=_DEQUANTIZE).if_any()))
def _convolution(b: Rewriter, node: Node, source: Node) -> Value | None:
    layer, blocks, type = _served(b, node), as_blocks(source), node.args["weight"].tensor
    if not layer or not blocks or type.dtype != _FLOAT32 or _is_for_bytes(b, source, blocks, layer.input):
        return None
    (channels, *rest), (rows, groups, *others) = blocks.integers.tensor.shape, (*blocks.counts, 1)
    depth: Any = math.prod(rest)
    if channels != type.shape[0] or set(others) - {1} or (UNPACK.matches(blocks.integers) and depth // groups % 2):
        return None
    matrix = blocks._replace(integers=reshaped(b, blocks.integers, (channels, depth)), counts=(rows, groups))
    if (stored := as_stored(b, matrix)) is None:
        return None
    found = _ROUNDED_PIXELS.match(layer.input, b)
    input, group = (found["input"], found["group"]) if found else (layer.input, 0)
    group *= can_round(depth, groups, group)
    weight = b.add(FILTER, type.with_shape(type.shape), **stored._asdict(), shape=type.shape, input_group=group)
    return b.add(node.op, node.output.type, **{**node.args, "input": input, "weight": weight})


def _is_for_bytes(b: Rewriter, source: Node, blocks: Blocks, input: Value) -> bool:
    """Where both sides are int8 with one scale for a whole sum, `fuse_quantized` makes a faster layer."""
    while move := MOVE.match(input):
        input = move["input"]
    is_plain = source.op in (PER_TENSOR, PER_CHANNEL) and not UNPACK.matches(blocks.integers)
    has_bytes = input.node is not None and input.node.has(Trait.DECOMPRESS) and input.node.op != AFFINE
    return is_plain and has_bytes and is_zero(b, blocks.zero_points)


def _input(b: Rewriter, layer: Layer, scales: Value | None) -> dict[str, Argument]:
    """A layer multiplies in integers if its input has been rounded, or has a half type's few bits anyway."""
    input = layer.input
    args: dict[str, Any] = {"input": input, "input_bits": None, "input_group": 0, "steps": None}
    if scales:
        depth: Any = layer.weight.tensor.shape[1 - layer.axis]
        groups: Any = scales.tensor.shape[1]
        if (found := _ROUND.match(input, b)) and can_round(depth, groups, found["input_group"]):
            args |= found
        elif (steps := _steps(b, input)) or input.tensor.dtype.itemsize < 4:
            args |= {"input_bits": 16, "input_group": longest_span(depth, groups), "steps": steps}
    return args | {"input": cast(b, args["input"], _FLOAT32)}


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
    while found := CAST.match(zeros):
        zeros = found["input"]
    is_chosen = op(Trait.CHOOSES_GRID).matches(zeros) or zeros is None  # and so whole, and within a byte
    is_by_row = isinstance(scales, Value) and blocks.counts == (*input.tensor.shape[:-1], 1)
    return cast(b, scales, _FLOAT32) if is_by_row and is_chosen else None  # type: ignore[arg-type]
