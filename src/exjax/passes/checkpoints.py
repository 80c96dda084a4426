"""`remat=`: each call of a chosen module becomes one node, whose inner values a gradient computes again."""

import itertools
from collections import defaultdict

from exjax.lowering.target import Target
from exjax.passes.blocks import calls, paths_to
from exjax.passes.rewrite import extract, relink, with_graph
from exjax_ir.graph import CHECKPOINT, Node, Value, values_in
from exjax_ir.program import Program


def gather_checkpoints(program: Program, target: Target) -> Program:
    if not target.checkpointed:
        return program
    graph = program.graph
    users: dict[Value, set[Node | None]] = defaultdict(set, {value: {None} for value in values_in(graph.outputs)})
    for node in graph.nodes:
        for value in node.inputs:
            users[value].add(node)

    def block_of(node: Node) -> str | None:
        return next((path for path in paths_to(node) if path in target.checkpointed), None)

    nodes: list[Node] = []
    stand_ins: dict[Value, Value] = {}
    for block, run in itertools.groupby(graph.nodes, block_of):
        if block is None:
            nodes += run
            continue
        for members in calls(list(run)):
            own = set(members)
            outputs = [value for node in members for value in node.outputs if not users[value] <= own]
            subgraph, operands = extract(members, outputs)
            args = {"graph": subgraph, "operands": operands}
            nodes.append(Node(f"checkpoint.{len(nodes)}", CHECKPOINT, args, [value.type for value in outputs]))
            stand_ins.update(zip(outputs, nodes[-1].outputs))
    return with_graph(program, relink(graph.inputs, nodes, graph.outputs, stand_ins))
