"""Putting gradient hooks into a graph. A hook is a custom backward of an identity.

A hook acts on every use of its tensor, also on those before it was registered, and may read what is computed later. So
`from_torch` marks the tensor as a point, and traces the hooks after the forward. Here each is moved to its point.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.views import is_differentiable
from exjax.passes.canonicalize.backwards import CUSTOM_BACKWARD, LOST_BACKWARD
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Graph, Node, Value, map_args, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.traits import Trait


class Hooks:
    """Of the hooks at one point, the one that is added last is the first to get the gradient."""

    def __init__(self, builder: ImportBuilder) -> None:
        self._builder = builder
        self._points: dict[int, Value] = {}
        self._hooked: dict[Value, Value] = {}
        self._names: dict[Node, str] = {}
        self._own_operands: dict[Node, Mapping[Value, Value]] = {}

    def add_point(self, point: int, value: Value) -> None:
        self._points[point] = self._original(value)

    def _original(self, value: Value) -> Value:
        return self._builder.tensors.originals.get(value, value)

    def add_operand_point(self, point: int, result: int, name: str) -> None:
        """The operand of the op that made the point `result`, as that op alone uses it."""
        node = self._points[result].node
        if node is None or not node.has(Trait.POINTWISE) or len(node.tensors) != 1:
            raise UnsupportedError(f"on this op, {name} changes gradients between autograd's own nodes")
        (operand,) = node.tensors
        if node not in self._own_operands:
            self._own_operands[node] = {operand: self._builder.add("aten.alias.default", operand.type, self=operand)}
        self._points[point] = self._own_operands[node][operand]

    def add(self, points: Sequence[int], targets: Sequence[int], name: str, **args: Any) -> None:
        """A backward from the gradients at `points` to those at `targets`."""
        outputs, inputs = tuple(map(self._current, points)), tuple(map(self._current, targets))
        args |= {"outputs": outputs, "inputs": inputs, "name": name}
        self._attach(self._builder.add_node(CUSTOM_BACKWARD, args, [v.type for v in outputs]), points, name)

    def refuse(self, point: int, cause: str) -> None:
        args: dict[str, Any] = {"self": (value := self._current(point)), "inputs": (), "cause": cause}
        self._attach(self._builder.add_node(LOST_BACKWARD, args, [value.type]), [point], "")

    def _current(self, point: int) -> Value:
        return self._hooked.get(self._points[point], self._points[point])

    def _attach(self, node: Node, points: Sequence[int], name: str) -> None:
        self._names[node] = name
        self._hooked.update(zip((self._points[point] for point in points), node.outputs))

    def moved(self, graph: Graph) -> Graph:
        """The graph in which every use of a point comes after its hooks."""
        if not self._hooked:
            return graph
        builder, copies = GraphBuilder(), {value: value for value in graph.inputs}
        builder.adopt(graph.inputs)
        for node in self._in_order(graph.nodes):
            args = map_args(lambda value, node=node: copies[self._read_by(node, value)], node.args)  # type: ignore[misc]
            copies.update(zip(node.outputs, builder.append(replace(node, args=args)).outputs))
        return builder.get_graph(map_values(lambda value: copies[self._hooked.get(value, value)], graph.outputs))

    def _read_by(self, node: Node, value: Value) -> Value:
        """What passes no gradient reads the point itself, so that a hook can use a mask made from its own tensor."""
        if node in self._names or node.has(Trait.STOPS_GRADIENT) or not any(map(is_differentiable, node.outputs)):
            return self._original(value)
        value = self._own_operands.get(node, {}).get(value, value)
        return self._hooked.get(value, value)

    def _in_order(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """In their own order, except that each comes after all that it reads."""
        done: set[Node] = set()
        for first in nodes:
            waiting = {} if first in done else {first: iter(first.inputs)}
            while waiting:
                node, operands = next(reversed(waiting.items()))
                makers = (self._read_by(node, operand).node for operand in operands)
                maker = next((maker for maker in makers if maker and maker not in done), None)
                if maker is None:
                    del waiting[node]
                    done.add(node)
                    yield node
                elif maker in waiting:
                    name = next(name for node in reversed(waiting) if (name := self._names.get(node)))
                    raise UnsupportedError(f"in the forward, {name} would need what is computed from its own tensor")
                else:
                    waiting[maker] = iter(maker.inputs)
