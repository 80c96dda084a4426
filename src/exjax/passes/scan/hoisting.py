"""Sizes, positions and masks are computed first, and once.

A model may compute them in its first block alone, which would set that apart, or again in each.
"""

from collections.abc import Hashable

from exjax.lowering.blocks import kind_of
from exjax.lowering.target import Target
from exjax.passes.rewrite import relink, with_graph
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.dtypes import is_inexact


def hoist_invariants(program: Program, target: Target) -> Program:
    """Moves up the nodes that depend on no weight and no floating argument, and merges those that are the same."""
    graph, arguments = program.graph, program.user_inputs.values()
    invariant = {value for value in arguments if not is_tensor(value) or not is_inexact(value.tensor.dtype)}
    hoisted: dict[Hashable, Node] = {}
    others, stand_ins = [], dict[Value, Value]()
    for node in graph.nodes:
        operands = node.inputs
        measures_input = node.has(Trait.SIZE) and not any(value.node for value in node.tensors)
        if not (measures_input or invariant.issuperset(operands)) or counts_each_time(node, target):
            others.append(node)
            continue
        invariant.update(node.outputs)
        first = hoisted.setdefault((kind_of(node), *(stand_ins.get(value, value) for value in operands)), node)
        stand_ins.update(zip(node.outputs, first.outputs))
    return with_graph(program, relink(graph.inputs, [*hoisted.values(), *others], graph.outputs, stand_ins))


def counts_each_time(node: Node, target: Target) -> bool:
    """Whether running it once may differ from running it again on the same operands.

    A user's kernel may do anything, and a nested graph may draw, or be a hook that clips each gradient on its own.
    """
    return node.draws or bool(node.subgraphs) or target.is_overridden(node)
