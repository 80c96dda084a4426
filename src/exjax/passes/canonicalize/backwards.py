"""Keep the backward of a custom `autograd.Function` only where it is needed, and can run."""

from collections.abc import Sequence
from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Argument, Graph, Node
from exjax_ir.program import Program

rules = Rules()


def prune_backwards(program: Program, target: Target) -> Program:
    pruned = rewrite(program, target, rules)
    return program if pruned is program else remove_dead_code(pruned, target)


@rules.on(op("exjax.custom_backward", outputs=Var("outputs")))
def _prune(b: Rewriter, node: Node, outputs: Sequence[Argument]) -> Sequence[Argument] | None:
    if not b.target.is_trainable:
        return outputs
    backward = node.args["backward"]
    kernels = map(b.target.select, backward.walk()) if isinstance(backward, Graph) else ()
    if all(kernel and not kernel.host for kernel in kernels):
        return None
    # The program still runs, and only its gradient is refused.
    return b.append(replace(node, args={**node.args, "backward": None, "operands": ()})).outputs
