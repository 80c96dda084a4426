"""Experts whose stack is narrower than float32. It is read an expert at a time, and never widened as a whole."""

from exjax.passes.arithmetic.matrices import narrow_matrix
from exjax.passes.arithmetic.narrow import narrow_arguments, unrounded
from exjax.passes.layers import CAST, DEQUANTIZED
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_kernels.xla.quantized.grouped import NARROW_GROUPED_LINEAR


def narrow_experts(b: Rewriter, node: Node) -> Value | None:
    """What a grouped linear layer becomes. A backend that has no kernel for its format gets the op's JAX kernel."""
    input, stack, type = node.args["input"], node.args["weight"], node.output.tensor
    is_usual = node.args["ends"].tensor.shape == stack.tensor.shape[:1] and 0 not in (*stack.tensor.shape, *type.shape)
    may_change = b.is_frozen(stack) and not b.target.may_be_overridden(node) and type.dtype.itemsize <= 4
    if is_usual and may_change and (matrix := narrow_matrix(b, stack)):
        is_widened = DEQUANTIZED.matches(stack, b) or CAST.matches(stack, b)
        if is_widened or b.target.backend.reads_narrow(b.target.needs, node, matrix.quantization, matrix.shape[-1]):
            args = narrow_arguments(b, input, matrix) | {"ends": node.args["ends"]}
            return b.cast(b.add(NARROW_GROUPED_LINEAR, type.with_dtype(args["input"].tensor.dtype), **args), type.dtype)
    floats = unrounded(b, input)
    return None if floats is input else b.add(node.op, type, **{**node.args, "input": floats})
