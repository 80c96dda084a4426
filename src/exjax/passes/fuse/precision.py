"""`precision="bfloat16"`: products and convolutions take their float32 operands rounded to bfloat16."""

import jax.numpy as jnp
import numpy as np

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

_BFLOAT16 = np.dtype(jnp.bfloat16)
rules = Rules()


def lower_precision(program: Program, target: Target) -> Program:
    """Results stay float32, and so does everything between the products."""
    return rewrite(program, target, rules) if target.precision == "bfloat16" else program


def _is_float32(node: Node) -> bool:
    return node.output.tensor.dtype == np.float32 and not node.has(Trait.QUANTIZED)


@rules.on(op(Trait.PRODUCT, Trait.CONVOLUTION, Trait.ATTENDS).where(_is_float32))
def _round_operands(b: Rewriter, node: Node) -> Value:
    def rounded(value: Value) -> Value:
        # A mask stays as it is: its lowest float32 would round to -inf.
        is_float = isinstance(value.type, TensorType) and value.type.is_floating
        is_added_to_scores = value in (node.args.get("attn_mask"), node.args.get("sinks"))
        return b.cast(value, _BFLOAT16) if is_float and not is_added_to_scores else value

    result = b.add(node.op, node.output.tensor.with_dtype(_BFLOAT16), **map_args(rounded, node.args))
    return b.cast(result, np.float32)
