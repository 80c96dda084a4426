"""A program for the calls that leave some arguments out, in which the other passes can see what those hold."""

from collections.abc import Mapping
from dataclasses import replace

from exjax.passes.rewrite import with_graph
from exjax_ir.graph import Value, map_args, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import Program


def fill_inputs(program: Program, fills: Mapping[Value, int]) -> Program:
    """The graph still takes these inputs, but reads only their shapes. So a mask of ones is seen to hide nothing."""
    if not fills:
        return program
    graph, b = program.graph, GraphBuilder()
    b.adopt(graph.inputs, reserved=(node.name for node in graph.nodes))
    new = {value: value for value in graph.inputs}
    new |= {x: b.add("aten.full_like.default", x.type, self=x, fill_value=fill) for x, fill in fills.items()}
    for node in graph.nodes:
        new.update(zip(node.outputs, b.append(replace(node, args=map_args(new.__getitem__, node.args))).outputs))
    return with_graph(program, b.get_graph(map_values(new.__getitem__, graph.outputs)))
