"""The pass that chooses each layer's arithmetic: integer sums, a narrow weight on floats, or plain dequantizing."""

from exjax.lowering.target import Target
from exjax.passes.arithmetic.bytes import (
    Bytes,
    bytes_behind,
    integer_layer,
    is_fixed_bytes,
    quantize_early,
    suits_integer_sums,
)
from exjax.passes.arithmetic.experts import narrow_experts
from exjax.passes.arithmetic.lookup import dequantized_rows
from exjax.passes.arithmetic.matrices import WIDENED, as_rows
from exjax.passes.arithmetic.narrow import narrow_input, narrow_layer, unrounded
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.layers import DEQUANTIZED, TRANSPOSED_CONVOLUTION, LayerOperands, as_layer
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.quantization import QUANTIZE
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR
from exjax_kernels.xla.quantized.grouped import NARROW_GROUPED_LINEAR
from exjax_kernels.xla.quantized.narrow import ARRAYS, LINEAR

rules = Rules()


def choose_arithmetic(program: Program, target: Target) -> Program:
    """Rounding has no gradient to speak of, so a program that is trained keeps its float layers."""
    matrices = (v.type for v in program.graph.inputs if isinstance(v.type, TensorType) and v.type.rank > 1)
    is_narrow = target.precision == "bfloat16" or any(type.dtype.itemsize < 4 for type in matrices)
    if not is_narrow and not any(node.has(Trait.QUANTIZED) for node in program.graph.walk()):
        return program
    return remove_dead_code(rewrite(program, target, rules), target)


@rules.on(op(Trait.PRODUCT, Trait.CONVOLUTION))
def _layer(b: Rewriter, node: Node) -> Value | None:
    if not (layer := as_layer(node)) or node.output.tensor.dtype.itemsize > 4:
        return None
    floats = unrounded(b, layer.input)
    found = None if b.target.is_trainable else DEQUANTIZED.match(layer.weight, b)
    weight = found["source"] if found and suits_integer_sums(found["source"], layer.axis) else None
    input = weight and bytes_behind(b, floats, dynamic=node.has(Trait.PRODUCT))
    # Bytes by bytes is the fastest, but not if the weight must be unpacked at each call.
    is_fastest = weight and input and not weight.args["quantization"].is_packed
    if not is_fastest and (narrow := narrow_layer(b, node, layer)):
        return narrow
    if weight:
        return integer_layer(b, node, layer, weight, input or Bytes(floats))
    if floats is layer.input:
        return None
    return b.add(node.op, node.output.type, **{k: floats if v is layer.input else v for k, v in node.args.items()})


rules.on(op(GROUPED_LINEAR))(narrow_experts)


@rules.on(op(LINEAR, NARROW_GROUPED_LINEAR))
def _lowered_before(b: Rewriter, node: Node) -> Value | None:
    """It may have been for another backend, or for a mesh."""
    input, type = narrow_input(b, node.args["input"]), node.output.tensor
    arrays = {name: as_rows(b, array, array.tensor.rank - 1) for name in ARRAYS if (array := node.args[name])}
    if (args := {**node.args, **arrays, "input": input}) == node.args:
        return None
    return b.cast(b.add(node.op, type.with_dtype(input.tensor.dtype), **args), type.dtype)


@rules.on(TRANSPOSED_CONVOLUTION)
def _transposed_convolution(b: Rewriter, node: Node) -> Value | None:
    layer = LayerOperands(node.args["input"], node.args["weight"], node.args["bias"], axis=1)
    return narrow_layer(b, node, layer) if layer.weight.tensor.is_static else None


@rules.on(op(QUANTIZE, input=Var("input"), quantization=is_fixed_bytes))
def _move_up(b: Rewriter, node: Node, input: Value) -> Value | None:
    wanted = node.args["quantization"]
    return quantize_early(b, input, wanted) if wanted.scale > 0 and not b.target.is_trainable else None


@rules.on(op("aten.embedding.default", weight=op(Trait.CAST, self=DEQUANTIZED).if_any()))
def _look_up(b: Rewriter, node: Node, source: Node) -> Value | None:
    floats = dequantized_rows(b, node, source)
    return floats and b.cast(floats, node.output.tensor.dtype)


@rules.on(op("aten.embedding.default", weight=WIDENED))
def _look_up_halves(b: Rewriter, node: Node, input: Value) -> Value | None:
    """Only the rows that are asked for are widened. A table that is trained sums its gradient in float32."""
    if not b.is_frozen(input):
        return None
    type = node.output.tensor
    return b.cast(b.add(node.op, type.with_dtype(input.tensor.dtype), **{**node.args, "weight": input}), type.dtype)
