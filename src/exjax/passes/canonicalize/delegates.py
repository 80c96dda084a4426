"""Open the delegates and fused nodes of a program that was lowered before, so that it is lowered afresh."""

from collections.abc import Sequence

from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import DELEGATE, Argument, Graph, Node
from exjax_ir.program import Program
from exjax_ir.traits import Trait

rules = Rules()


def inline_delegates(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


@rules.on(op(DELEGATE, Trait.FUSED, graph=Var("graph"), operands=Var("operands")))
def _inline(b: Rewriter, node: Node, graph: Graph, operands: Sequence[Argument]) -> Sequence[Argument]:
    return b.inline(graph, operands)
