"""Gather nodes into delegates, each of which becomes one `jax.jit`."""

from collections import defaultdict

from exjax.lowering.target import Target
from exjax.passes.rewrite import extract, relink, with_graph
from exjax_ir.graph import DELEGATE, Node, Value, values_in
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType


def partition(program: Program, target: Target) -> Program:
    """Each node goes to its earliest stage, which gives the fewest delegates. Odd stages run on the host."""
    if not target.delegates:
        return program
    graph = program.graph
    stage_of: dict[Node | None, int] = {None: 0}
    stages: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        stage = max((stage_of[value.node] for value in node.inputs), default=0)
        on_host = target.needs_host(node)
        if on_host or not _is_bookkeeping(node):
            stage += stage % 2 != on_host
        stage_of[node] = stage
        stages[stage].append(node)

    escaping = {v for node in graph.nodes for v in node.inputs if stage_of[v.node] != stage_of[node]}
    escaping.update(values_in(graph.outputs))
    nodes: list[Node] = []
    stand_ins: dict[Value, Value] = {}
    for stage, members in sorted(stages.items()):
        if stage % 2 or all(map(_is_bookkeeping, members)):
            nodes += members
            continue
        outputs = [value for node in members for value in node.outputs if value in escaping]
        subgraph, operands = extract(members, outputs)
        args = {"graph": subgraph, "operands": operands}
        nodes.append(Node(f"delegate.{stage // 2}", DELEGATE, args, [value.type for value in outputs]))
        stand_ins.update(zip(outputs, nodes[-1].outputs))
    return with_graph(program, relink(graph.inputs, nodes, graph.outputs, stand_ins))


def _is_bookkeeping(node: Node) -> bool:
    """Arithmetic on sizes, which runs in Python wherever it stands."""
    makes_tensor = any(isinstance(type, TensorType) for type in node.types)
    return not makes_tensor and (not node.tensors or node.has(Trait.SIZE))
