"""`precision="bfloat16"`: products and convolutions take their float32 operands rounded to bfloat16."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, rewrite
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program
from exjax_ir.types import TensorType

_BFLOAT16 = np.dtype(jnp.bfloat16)
_PRODUCTS = {
    f"aten.{name}.default"
    for name in ("convolution", "linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention")
}


def lower_precision(program: Program, target: Target) -> Program:
    """Results stay float32, and so does everything between the products."""
    return rewrite(program, target, _round_operands) if target.precision == "bfloat16" else program


def _round_operands(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
    if node.op not in _PRODUCTS or node.output.tensor.dtype != np.float32:
        return None

    def rounded(value: Value) -> Value:
        # A mask stays as it is: its lowest float32 would round to -inf.
        if not isinstance(value.type, TensorType) or value is node.args.get("attn_mask"):
            return value
        return b.add("aten._to_copy.default", value.type.with_dtype(_BFLOAT16), self=value, dtype=_BFLOAT16)

    return b.append(replace(node, args=map_args(rounded, node.args))).outputs
