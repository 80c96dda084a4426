"""Hold a table that is tied to a linear layer once: the look-up reads the layer's packed copy."""

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import REORDER, Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program

_LOOK_UP = op("aten.embedding.default")


def share_packed_tables(program: Program, target: Target) -> Program:
    """Values go by their names, which a rewrite keeps."""
    nodes, rules = program.graph.nodes, Rules()
    tables = {value.name for node in nodes if _LOOK_UP.matches(node) for value in node.inputs}
    moves = ((found["source"].name, node.output.tensor.packing) for node in nodes if (found := REORDER.match(node)))
    packings = {name: packing for name, packing in moves if packing and name in tables}

    def is_packed(b: Rewriter, value: Value) -> bool:
        return value.name in packings and b.is_constant(value)

    @rules.on(_LOOK_UP)
    def look_up(b: Rewriter, node: Node) -> Value | None:
        args = map_args(lambda v: b.reorder(v, packings[v.name]) if is_packed(b, v) else v, node.args)
        return None if args == node.args else b.add(node.op, node.output.type, **args)

    @rules.on(REORDER)
    def once(b: Rewriter, node: Node, source: Value) -> Value | None:
        return b.reorder(source, node.output.tensor.layout) if is_packed(b, source) else None

    return rewrite(program, target, rules) if packings else program
