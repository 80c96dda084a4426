"""Give attention its keys and values as they were before the model repeated them for each group of heads."""

from exjax.lowering.target import Target
from exjax.passes.layers import EXPANDS, RESHAPES
from exjax.passes.rewrite import Rewriter, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program

ATTENTION = "aten.scaled_dot_product_attention.default"


def group_queries(program: Program, target: Target) -> Program:
    """Repeating copies the whole key-value cache in every step of decoding."""
    return rewrite(program, target, _group) if any(node.op == ATTENTION for node in program.graph.walk()) else program


def _group(b: Rewriter, node: Node) -> Value | None:
    if node.op != ATTENTION:
        return None
    key, value = (_before_repeat(b, node.args[name]) for name in ("key", "value"))
    if key is None or value is None:
        return None
    return b.add(ATTENTION, node.output.type, **{**node.args, "key": key, "value": value, "enable_gqa": True})


def _before_repeat(b: Rewriter, repeated: Value) -> Value | None:
    """`x`, where `repeated` is `x[:, :, None].expand(…).reshape(…)` with more heads."""
    merge = b.producer(repeated, *RESHAPES)
    expand = merge and b.producer(merge.args["self"], *EXPANDS)
    unsqueeze = expand and b.producer(expand.args["self"], "aten.unsqueeze.default", "aten.unsqueeze_copy.default")
    if not expand or not unsqueeze or unsqueeze.args["dim"] not in (2, -3):
        return None
    source = unsqueeze.args["self"]
    match source.tensor.shape, expand.output.tensor.shape:
        case (batch, int() as heads, *rest), (_, _, int() as copies, _, _) if len(rest) == 2:
            shapes = expand.output.tensor.shape, repeated.tensor.shape
            return source if shapes == ((batch, heads, copies, *rest), (batch, heads * copies, *rest)) else None
    return None
