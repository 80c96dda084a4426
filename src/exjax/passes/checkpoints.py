"""`remat=`: each call of a chosen module becomes one node, whose inner values a gradient computes again."""

import itertools

from exjax.lowering.target import Target
from exjax.passes.blocks import calls, paths_to
from exjax.passes.rewrite import gather
from exjax_ir.graph import CHECKPOINT, Node
from exjax_ir.program import Program
from exjax_ir.stacks import members


def gather_checkpoints(program: Program, target: Target) -> Program:
    if not target.checkpointed:
        return program

    def block_of(node: Node) -> str | None:
        """In a scan's body, a path such as `layers.0:12` stands for modules that are all chosen if the first is."""
        return next((path for path in paths_to(node) if next(members(path), path) in target.checkpointed), None)

    runs: list[tuple[str | None, list[Node]]] = []
    for block, nodes in itertools.groupby(program.graph.nodes, block_of):
        if block is None:
            runs.append((None, list(nodes)))
        else:
            runs += [(f"checkpoint.{number}", call) for number, call in enumerate(calls(list(nodes)), len(runs))]
    return gather(program, CHECKPOINT, runs)
