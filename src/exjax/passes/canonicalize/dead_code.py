"""Remove the nodes and weights that no output needs."""

from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, constant_weights, with_graph
from exjax_ir.graph import Graph, Node, Value, needed_nodes
from exjax_ir.program import Program
from exjax_ir.traits import Trait


def remove_dead_code(program: Program, target: Target) -> Program:
    graph = _prune(program.graph)
    if any(node.subgraphs for node in graph.nodes):
        graph = Rewriter(_prune_nested, target, {}).copy(graph)
    unused = constant_weights(program).keys() - graph.users().keys()
    return with_graph(program, replace(graph, inputs=tuple(value for value in graph.inputs if value not in unused)))


def _prune(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(needed_nodes(graph.nodes, graph.outputs, _asserts)))


def _asserts(node: Node) -> bool:
    checks = not node.outputs and not node.has(Trait.SIZE)
    return checks or any(_asserts(inner) for graph in node.subgraphs for inner in graph.nodes)


def _prune_nested(b: Rewriter, node: Node) -> tuple[Value, ...]:
    args = {name: _prune(arg) if isinstance(arg, Graph) else arg for name, arg in node.args.items()}
    return b.append(replace(node, args=args)).outputs
