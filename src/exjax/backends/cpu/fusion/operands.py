"""The operands of a fused node, and the graph over them that it stands for."""

from dataclasses import replace
from typing import Any

from exjax.backends.cpu.fusion.groups import Group, Match
from exjax.backends.cpu.plans import Operand
from exjax_ir.graph import Graph, Node, Value, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.layout import Layout, Order

_EXTRA = "extra"


class Operands:
    """A value is an operand once for each role that it has, since each role has a layout of its own.

    A plan asks for each operand by its role, and says then in which layout it wants it.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._steps = {step for match in group.matches for step in match.steps}
        nodes = group.nodes
        arguments = ((value, self._role(node, name)) for node in nodes for name, value in node.args.items())
        outside = (pair for pair in arguments if isinstance(pair[0], Value) and pair[0].node not in nodes)
        self._layouts: dict[tuple[Value, str], Layout] = dict.fromkeys(outside, ())

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(value for value, _ in self._layouts)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(self._layouts.values())

    def of(self, node: Node, name: str, layout: Layout = ()) -> Any:
        """The `Operand` for an argument; or the argument, if it is a constant; or None, if the op has no such."""
        argument = node.args.get(name)
        return self._place(argument, name, layout) if isinstance(argument, Value) else argument

    def input(self, match: Match, order: Order) -> Operand:
        return self.of(match.reader, "input" if match.reader is match.layer else "self", order)

    def extras(self, match: Match, order: Order) -> tuple[Operand, ...]:
        return tuple(self._place(value, _EXTRA, order) for value in match.extras)

    def _place(self, value: Value, role: str, layout: Layout) -> Operand:
        self._layouts[value, role] = layout
        return Operand(list(self._layouts).index((value, role)))

    def graph(self) -> Graph:
        b, results = GraphBuilder(), dict[Value, Value]()
        b.adopt((), reserved=(node.name for node in self._group.nodes))
        inputs = {(value, role): b.add_input(value.name, value.type) for value, role in self._layouts}

        def inside(argument: Any, role: str) -> Any:
            return map_values(lambda value: results.get(value) or inputs[value, role], argument)

        for node in self._group.nodes:
            args = {name: inside(argument, self._role(node, name)) for name, argument in node.args.items()}
            results[node.output] = b.append(replace(node, args=args)).output
        return b.get_graph([results[value] for value in self._group.outputs])

    def _role(self, node: Node, argument: str) -> str:
        return _EXTRA if node in self._steps else argument
