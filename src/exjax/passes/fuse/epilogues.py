"""Fuse each layer with the pointwise ops after it, and the linear layers that read one input with each other.

A fused node holds the nodes that it stands for as a graph, so it runs anywhere, and can be opened again.
"""

from collections.abc import Mapping
from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.constants import foldable_nodes
from exjax.passes.fuse.groups import FUSED_OPS, LINEAR, Group, Search
from exjax.passes.rewrite import foldable_weights, relink, with_graph
from exjax_ir.graph import Node, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import Program
from exjax_ir.traits import Trait


def fuse_epilogues(program: Program, target: Target) -> Program:
    graph = program.graph
    if not any(node.op in FUSED_OPS for node in graph.nodes) or not target.specializes(LINEAR):
        return program
    foldable = foldable_nodes(program, target)
    constants = {*foldable_weights(program, target), *(value for node in foldable for value in node.outputs)}
    search = Search(graph, target, constants)
    groups = search.join(search.gate(search.expand(list(search.groups()))))
    groups += search.between(groups)
    if not groups:
        return program

    # A group stands where its first result is made. Constants go first, since a later layer's may now be needed early.
    places, members = {group.outputs[0].node: group for group in groups}, {n for group in groups for n in group.nodes}
    nodes, stand_ins = list(foldable), dict[Value, Value]()
    for node in graph.nodes:
        if node in places:
            nodes.append(_fused(places[node]))
            stand_ins.update(zip(places[node].outputs, nodes[-1].outputs))
        elif node not in members and node not in foldable:
            nodes.append(node)
    return with_graph(program, relink(graph.inputs, nodes, graph.outputs, stand_ins))


def _fused(group: Group) -> Node:
    """A value gets an input of the graph for each role that it has, since each role has a layout of its own."""
    b, copies, inputs = GraphBuilder(), dict[Value, Value](), dict[tuple[Value, str], Value]()
    b.adopt((), reserved=(node.name for node in group.nodes))

    def inside(value: Value, role: str) -> Value:
        if value not in copies and (value, role) not in inputs:
            inputs[value, role] = b.add_input(value.name, value.type)
        return copies.get(value) or inputs[value, role]

    for node in group.nodes:
        roles: Mapping[str, str] = dict.fromkeys(node.args, "extra") if node.has(Trait.POINTWISE) else {}
        args = {n: inside(a, roles.get(n, n)) if isinstance(a, Value) else a for n, a in node.args.items()}
        copies[node.output] = b.append(replace(node, args=args)).output
    first = group.layers[0]
    args = {"graph": b.get_graph([copies[value] for value in group.outputs]), "operands": tuple(v for v, _ in inputs)}
    return Node(
        first.name,
        FUSED_OPS.get(first.op, "exjax.pointwise"),
        args,
        [value.type for value in group.outputs],
        first.source,
    )
