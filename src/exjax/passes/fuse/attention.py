"""Give attention its keys and values as they were before the model repeated them for each group of heads."""

from exjax.lowering.target import Target
from exjax.passes.patterns import Pattern, Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait

rules = Rules()


def group_queries(program: Program, target: Target) -> Program:
    """Repeating copies the whole key-value cache in every step of decoding."""
    return rewrite(program, target, rules)


def _repeated(name: str) -> Pattern:
    """`x[:, :, None].expand(…).reshape(…)`, with more heads."""
    return op(Trait.RESHAPE, self=op(Trait.EXPAND, self=op(Trait.RESHAPE, self=Var(name)).named(f"{name}_spread")))


@rules.on(op("aten.scaled_dot_product_attention.default", key=_repeated("key"), value=_repeated("value")))
def _group(b: Rewriter, node: Node, key: Value, value: Value, key_spread: Node, value_spread: Node) -> Value | None:
    # One head of queries is broadcast over those of the keys, which groups cannot express.
    if node.args["query"].tensor.shape[-3:-2] != node.output.tensor.shape[-3:-2]:
        return None
    if not _repeats_heads(key, key_spread, node.args["key"]) or not _repeats_heads(
        value, value_spread, node.args["value"]
    ):
        return None
    return b.add(node.op, node.output.type, **{**node.args, "key": key, "value": value, "enable_gqa": True})


def _repeats_heads(source: Value, spread: Node, repeated: Value) -> bool:
    assert repeated.node
    expanded = repeated.node.args["self"].tensor.shape
    match source.tensor.shape, expanded:
        case (batch, int() as heads, *rest), (_, _, int() as copies, _, _) if len(rest) == 2:
            wanted = (batch, heads, 1, *rest), (batch, heads, copies, *rest), (batch, heads * copies, *rest)
            return (spread.output.tensor.shape, expanded, repeated.tensor.shape) == wanted
    return False
