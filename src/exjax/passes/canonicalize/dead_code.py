"""Remove the nodes and weights that no output needs."""

from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, constant_weights, with_graph
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.program import Program
from exjax_ir.traits import Trait


def remove_dead_code(program: Program, target: Target) -> Program:
    graph, live = _prune(program.graph)
    if any(node.subgraphs for node in graph.nodes):
        graph = Rewriter(_prune_nested, target, {}).copy(graph)
    unused = constant_weights(program).keys() - live
    return with_graph(program, replace(graph, inputs=tuple(value for value in graph.inputs if value not in unused)))


def _prune(graph: Graph) -> tuple[Graph, set[Value]]:
    live, nodes = set(values_in(graph.outputs)), []
    for node in reversed(graph.nodes):
        if _asserts(node) or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes))), live


def _asserts(node: Node) -> bool:
    checks = not node.outputs and not node.has(Trait.SIZE)
    return checks or any(_asserts(inner) for graph in node.subgraphs for inner in graph.nodes)


def _prune_nested(b: Rewriter, node: Node) -> tuple[Value, ...]:
    args = {name: _prune(arg)[0] if isinstance(arg, Graph) else arg for name, arg in node.args.items()}
    return b.append(replace(node, args=args)).outputs
