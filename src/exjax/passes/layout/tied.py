"""Hold a table that is tied to a linear layer once: the look-up reads the layer's packed copy."""

from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import REORDER, Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program

_LOOK_UP = op("aten.embedding.default", weight=Var("source"))


def share_packed_tables(program: Program, target: Target) -> Program:
    nodes, rules = program.graph.nodes, Rules()
    tables = {found["source"] for found in map(_LOOK_UP.match, nodes) if found}
    moves = ((found["source"], node.output.tensor.packing) for node in nodes if (found := REORDER.match(node)))
    packings = {source: packing for source, packing in moves if packing and source in tables and not source.node}

    @rules.on(_LOOK_UP)
    def look_up(b: Rewriter, node: Node, source: Value) -> Value | None:
        if source not in packings:
            return None
        return b.add(node.op, node.output.type, **{**node.args, "weight": b.reorder(source, packings[source])})

    @rules.on(REORDER)
    def once(b: Rewriter, node: Node, source: Value) -> Value | None:
        return b.reorder(source, node.output.tensor.layout) if source in packings else None

    return rewrite(program, target, rules) if packings else program
