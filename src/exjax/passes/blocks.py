"""The modules of a model, as its nodes' module paths show them, and which of them are its repeated blocks."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from exjax_ir.errors import InputError
from exjax_ir.graph import Graph, Node, Value
from exjax_ir.traits import Trait

_DEEPEST = 64  # what lies deeper in a path counts as one module
_NEIGHBOURS = 8  # a module is compared with so many siblings on each side, which keeps the search linear


@dataclass(eq=False)
class Module:
    """`nodes` are its own and those of all its children."""

    path: str
    nodes: list[Node]
    children: list[Module] = field(default_factory=list)

    @classmethod
    def of(cls, graph: Graph) -> Module:
        root = cls("", list(graph.nodes))
        modules = {"": root}
        for node in graph.nodes:
            parent = root
            for path in paths_to(node):
                if path not in modules:
                    modules[path] = cls(path, [])
                    parent.children.append(modules[path])
                parent = modules[path]
                parent.nodes.append(node)
        return root

    @cached_property
    def parts(self) -> set[tuple[str, str]]:
        return {(node.source.module[len(self.path) :], node.op) for node in self.nodes}

    @cached_property
    def layers(self) -> int:
        return sum(node.has(Trait.PRODUCT, Trait.CONVOLUTION) for node in self.nodes)

    def resembles(self, other: Module) -> bool:
        """A first block often has more than the others: a projection, or a table of positions."""
        return 2 * len(self.parts & other.parts) > max(len(self.parts), len(other.parts))


def paths_to(node: Node) -> Iterator[str]:
    """The modules that hold the node, the outermost first."""
    return itertools.accumulate(filter(None, node.source.module.split(".", _DEEPEST)), "{}.{}".format)


def repeated_blocks(graph: Graph) -> list[str]:
    return [block.path for block in _blocks_in(Module.of(graph))]


def _blocks_in(parent: Module) -> list[Module]:
    """The outermost modules that resemble a sibling or are called again; but a stage gives way to its own blocks."""
    blocks = []
    children = [child for child in parent.children if len(child.parts) > 1]
    for index, child in enumerate(children):
        inner = _blocks_in(child)
        siblings = children[max(index - _NEIGHBOURS, 0) : index] + children[index + 1 :][:_NEIGHBOURS]
        is_repeated = any(map(child.resembles, siblings)) or len(calls(child.nodes)) > 1
        listed = sum(block.layers for block in inner if block.layers > 1 and block.path.rpartition(".")[2].isdecimal())
        blocks += [child] if is_repeated and 2 * listed <= child.layers else inner
    return blocks


def calls(nodes: Sequence[Node]) -> list[list[Node]]:
    """A module's nodes, cut where it starts over, as a layer does that a loop applies several times."""
    layers = [
        (index, (node.source, _origin(node.args[roles.weight])))
        for index, node in enumerate(nodes)
        if (roles := node.definition.roles)
    ]
    starts = [index for index, layer in layers if layer == layers[0][1]] or [0]
    bounds = [start - starts[0] for start in starts]
    return [list(nodes[start:stop]) for start, stop in itertools.pairwise([*bounds, len(nodes)])]


def _origin(weight: Value) -> Value:
    """The weight before its casts and transposes."""
    while weight.node and len(weight.node.tensors) == 1:
        weight = weight.node.tensors[0]
    return weight


def matching_modules(graph: Graph, patterns: Sequence[str]) -> list[str]:
    """A pattern that matches no whole path may match the ends of paths."""
    paths = list(dict.fromkeys(path for node in graph.nodes for path in paths_to(node)))
    found = []
    for pattern in patterns:
        if not (matches := fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"*.{pattern}")):
            near = repeated_blocks(graph)[:3] or difflib.get_close_matches(pattern, paths) or paths[:3]
            hint = f"its modules include {', '.join(near)}" if near else "its export names no module"
            raise InputError(f"remat={pattern!r} matches no module of the program; {hint}")
        found += matches
    return found
