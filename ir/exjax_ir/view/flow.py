"""A graph as a column of boxes. Edges are cells of a CSS grid, so they follow when a module is folded or opened."""

from __future__ import annotations

import html
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from exjax_ir.errors import printable
from exjax_ir.graph import DELEGATE, Graph, Node, Value, values_in
from exjax_ir.printer import format_node

_MAX_DEPTH = 24
_MAX_LANES = 12
_MAX_LISTED = 4


def text(content: object) -> str:
    """Whatever comes from a model passes through here."""
    return html.escape(printable(str(content))).encode("ascii", "xmlcharrefreplace").decode()


def code(content: object) -> str:
    return f"<code>{text(content)}</code>"


def _listing(items: Sequence[str]) -> str:
    return ", ".join(items[:_MAX_LISTED]) + f" <small>and {len(items) - _MAX_LISTED} more</small>" * (
        len(items) > _MAX_LISTED
    )


class _Box(NamedTuple):
    html: str
    takes: Collection[Value]
    gives: Collection[Value]


class Drawing:
    """`weights` are listed in the nodes that use them, not drawn as edges. `total` counts the program's nodes."""

    def __init__(self, graph: Graph, weights: Collection[Value], total: int) -> None:
        self.graph, self.weights, self.total = graph, weights, total
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._last_use = {value: position for node, position in self._position.items() for value in node.inputs}
        self._last_use |= dict.fromkeys(values_in(graph.outputs), len(graph.nodes))

    def html(self) -> str:
        inputs = [value for value in self.graph.inputs if value not in self.weights]
        return self._flow(self.graph.nodes, 0, inputs, values_in(self.graph.outputs))

    def _flow(self, nodes: Sequence[Node], depth: int, takes: Sequence[Value], gives: Sequence[Value]) -> str:
        ports = [
            f'<div class="box port">{label} {_listing([code(v.name) for v in values])}</div>'
            for label, values in (("in", takes), ("out", gives))
        ]
        return _grid([_Box(ports[0], (), takes), *self._boxes(nodes, depth), _Box(ports[1], gives, ())])

    def _boxes(self, nodes: Sequence[Node], depth: int) -> Iterator[_Box]:
        """A box for each node, or for each run of nodes from one module."""
        for name, group in itertools.groupby(nodes, lambda node: _path(node)[depth : depth + 1]):
            members = list(group)
            if name and len(members) > 1:
                yield self._module(members, depth)
            else:
                yield from (_Box(self._node(node, depth), *self._interface([node])) for node in members)

    def _module(self, nodes: list[Node], depth: int) -> _Box:
        # A module that holds only one other module is shown with it, as one.
        shared = list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*map(_path, nodes))))
        takes, gives = self._interface(nodes)
        title = f"<b>{text('.'.join(names[0] for names in shared[depth:]))}</b> <small>{len(nodes)} nodes</small>"
        content = self._flow(nodes, len(shared), takes, gives)
        return _Box(_folding("module", title, content, is_open=len(nodes) > max(self.total / 2, 12)), takes, gives)

    def _node(self, node: Node, depth: int) -> str:
        if node.op == DELEGATE:
            graph = node.args["graph"]
            weights = {inner for inner, outer in zip(graph.inputs, node.args["operands"]) if outer in self.weights}
            title = f"<b>{text(node.name)}</b> <small>one jax.jit of {len(graph.nodes)} nodes</small>"
            return _folding("delegate", title, Drawing(graph, weights, self.total).html(), is_open=True)
        op, module = node.op.removeprefix("aten.").removesuffix(".default"), ".".join(_path(node)[depth:])
        title = f"<b>{text(op)}</b> {text(module)}"
        title += " " + _listing([code(value.type) for value in node.inputs if value in self.weights])
        nested = "".join(
            f"<br>{text(name)}{Drawing(graph, (), self.total).html()}"
            for name, graph in node.args.items()
            if isinstance(graph, Graph)
        )
        return _folding(
            "op", title, f"{code(format_node(node))}<br><small>{text(node.source)}</small>{nested}", bool(nested)
        )

    def _interface(self, nodes: list[Node]) -> tuple[list[Value], list[Value]]:
        """The values that enter a run of nodes, and those that leave it."""
        own, end = set(nodes), self._position[nodes[-1]]
        takes = dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in own and v not in self.weights)
        return list(takes), [value for node in nodes for value in node.outputs if self._last_use.get(value, 0) > end]


def _path(node: Node) -> list[str]:
    return node.source.module.split(".", _MAX_DEPTH) if node.source.module else []


def _folding(kind: str, title: str, content: str, is_open: bool) -> str:
    return f'<details class="box {kind}"{" open" * is_open}><summary>{title}</summary>{content}</details>'


def _grid(boxes: list[_Box]) -> str:
    """Box i is in row 2i + 1, above the types that it gives. An edge that skips boxes runs in a lane on their left."""
    giver = {value: index for index, box in enumerate(boxes) for value in box.gives}
    takers: dict[int, set[int]] = defaultdict(set)
    for index, box in enumerate(boxes):
        for value in box.takes:
            if value in giver:
                takers[giver[value]].add(index)
    cells, busy_until = [], [0] * _MAX_LANES
    for index, box in enumerate(boxes):
        types = _listing([code(value.type) for value in box.gives])
        cells.append(box.html.replace(" class=", f' style="grid-row:{2 * index + 1}" class=', 1))
        if box is not boxes[-1]:
            kind = "edge joined" if index + 1 in takers[index] else "edge"
            cells.append(f'<div class="{kind}" style="grid-row:{2 * index + 2}">{types}</div>')
        if far := sorted(takers[index] - {index + 1}):
            lane = next((n for n, end in enumerate(busy_until) if end <= index), _MAX_LANES - 1)
            busy_until[lane] = far[-1]
            cells += [
                f'<div class="skip" style="grid-area:{2 * index + 1}/{-3 - lane}/{2 * taker + 1}/-2"></div>'
                for taker in far
            ]
    columns = "14px " * sum(map(bool, busy_until)) + "minmax(0,1fr)"
    return f'<div class="flow" style="grid-template-columns:{columns}">{"".join(cells)}</div>'
