"""Fuse each layer with the pointwise ops after it, and with the layers that it can share a kernel with.

A fused node holds the nodes that it stands for as a graph, so it runs anywhere, and can be opened again. Its native
kernel reads only its plan.
"""

from exjax.backends.cpu.fusion.groups import Group
from exjax.backends.cpu.fusion.merging import merge
from exjax.backends.cpu.fusion.operands import Operands
from exjax.backends.cpu.fusion.planning import plan_group
from exjax.backends.cpu.fusion.rotary import rotations
from exjax.backends.cpu.fusion.search import Search, is_kind_of_layer
from exjax.lowering.target import Target
from exjax.passes.constants import foldable_nodes
from exjax.passes.rewrite import foldable_weights, relink, with_graph
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_kernels.native.runtime.cpu import Cpu


def fuse_layers(program: Program, target: Target) -> Program:
    graph = program.graph
    if not any(map(is_kind_of_layer, graph.nodes)):
        return program
    foldable = foldable_nodes(program, target)
    constants = {*foldable_weights(program, target), *(value for node in foldable for value in node.outputs)}
    search = Search(graph, target, constants)
    groups = merge(list(search.layers()), search)
    groups += [Group((rotation,), (rotation.output,)) for rotation in rotations(graph, search)]
    runs = search.pointwise_runs([value for group in groups for value in group.outputs])
    groups += [Group((run,), (run.output,)) for run in runs]
    if not groups:
        return program

    # A group stands where its first result is made. Constants go first, since a later layer's may now be needed early.
    places = {group.outputs[0].node: group for group in groups}
    members = {node for group in groups for node in group.nodes}
    nodes, stand_ins = list(foldable), dict[Value, Value]()
    for node in graph.nodes:
        if node in places:
            nodes.append(_fused(target.backend.machine, places[node]))
            stand_ins.update(zip(places[node].outputs, nodes[-1].outputs))
        elif node not in members and node not in foldable:
            nodes.append(node)
    return with_graph(program, relink(graph.inputs, nodes, graph.outputs, stand_ins))


def _fused(cpu: Cpu, group: Group) -> Node:
    operands = Operands(group)
    op, plan = plan_group(cpu, group, operands)
    first = (group.matches[0].layers or group.nodes)[0]
    args = {"graph": operands.graph(), "operands": operands.values}
    return Node(first.name, op, args, [value.type for value in group.outputs], first.source, held_plan=plan)
