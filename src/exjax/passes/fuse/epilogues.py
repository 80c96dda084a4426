"""Fuse each layer with the pointwise ops after it, and the linear layers that read one input with each other.

A fused node holds the nodes that it stands for as a graph, so it runs anywhere, and can be opened again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.constants import foldable_nodes
from exjax.passes.patterns import op
from exjax.passes.rewrite import foldable_weights, relink, with_graph
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.native.bindings import channels_last
from exjax_kernels.native.epilogue import can_read, supports

LINEAR = "exjax.linear"
_FUSED = {
    "aten.linear.default": LINEAR,
    "aten.convolution.default": "exjax.convolution",
    "aten.group_norm.default": "exjax.group_norm",
}
# Each step and each extra operand takes registers and code in every tile.
_MOST_STEPS = 16
_MOST_JOINED = 8
_ZERO_PAD = op("aten.constant_pad_nd.default", value=0).named("pad")


@dataclass(eq=False)
class _Group:
    """Nodes that become one. `nodes` are in the graph's order, and only `outputs` are used outside them."""

    layers: list[Node]
    nodes: list[Node]
    outputs: list[Value]

    @property
    def extras(self) -> list[Value]:
        """What the pointwise ops read from outside."""
        steps = [node for node in self.nodes if node.has(Trait.POINTWISE)]
        return list(dict.fromkeys(value for node in steps for value in node.inputs if value.node not in self.nodes))


def fuse_epilogues(program: Program, target: Target) -> Program:
    graph = program.graph
    if not any(node.op in _FUSED for node in graph.nodes) or not target.specializes(LINEAR):
        return program
    foldable = foldable_nodes(program, target)
    constants = {*foldable_weights(program, target), *(value for node in foldable for value in node.outputs)}
    search = _Search(graph, target, constants)
    groups = search.join(search.gate(list(search.groups())))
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


class _Search:
    def __init__(self, graph: Graph, target: Target, constants: Collection[Value]) -> None:
        self.graph, self.target, self.constants = graph, target, constants
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.taken: set[Node] = set()
        self.users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        for value in values_in(graph.outputs):
            self.users[value].append(None)

    def groups(self) -> Iterator[_Group]:
        for layer in filter(self._is_layer, self.graph.nodes):
            nodes = [*self._padding(layer), *self._with_epilogue(layer)]
            self.taken.update(nodes)
            yield _Group([layer], nodes, [nodes[-1].output])

    def _is_layer(self, node: Node) -> bool:
        if node.op not in _FUSED or node.output in self.constants or len(node.inputs) != len(node.tensors):
            return False
        types = [value.tensor for value in (*node.tensors, node.output)]
        if any(type.dtype != np.float32 or 0 in type.shape for type in types) or self.target.may_be_overridden(node):
            return False
        if not node.has(Trait.PRODUCT, Trait.CONVOLUTION):
            return types[0].rank > 2
        weight, bias = node.args["weight"], node.args["bias"]
        ranks = (2,) if node.has(Trait.PRODUCT) else (3, 4)
        has_plain_bias = bias is None or (bias.tensor.rank == 1 and bias.tensor.shape[0] == _channels(node))
        return weight in self.constants and weight.tensor.rank in ranks and has_plain_bias

    def _padding(self, layer: Node) -> list[Node]:
        """Zeros around a convolution's input, which it can leave unread."""
        found = _ZERO_PAD.match(layer.args["input"]) if layer.has(Trait.CONVOLUTION) else None
        if not found or layer.args["transposed"] or self.users[layer.args["input"]] != [layer]:
            return []
        pad, widths = found["pad"], found["pad"].args["pad"]
        fits = (
            len(pad.inputs) == 1 and min(widths, default=0) >= 0 and not any(widths[2 * (pad.output.tensor.rank - 2) :])
        )
        return [pad] if fits and not self.target.may_be_overridden(pad) else []

    def _with_epilogue(self, layer: Node) -> list[Node]:
        """The longest run of pointwise ops from the layer's result in which only the last is used by anything else."""
        nodes, best = [layer], [layer]
        while len(nodes) <= _MOST_STEPS:
            users = {user for node in nodes for user in self.users[node.output] if user and user not in nodes}
            step = min(users, key=self.position.__getitem__, default=None)
            if step is None or not self._is_step(step, layer):
                break
            nodes.append(step)
            if all(user in nodes for node in nodes[:-1] for user in self.users[node.output]):
                best = list(nodes)
        return best

    def _is_step(self, node: Node, layer: Node) -> bool:
        shape = layer.output.tensor.shape
        if node in self.taken or not supports(node) or node.output.tensor.shape != shape:
            return False
        order = tuple(range(len(shape))) if layer.has(Trait.PRODUCT) else channels_last(len(shape))
        operands = [(1,) * (len(shape) - value.tensor.rank) + value.tensor.shape for value in node.inputs]
        readable = all(can_read([sizes[d] for d in order], [shape[d] for d in order]) for sizes in operands)
        return readable and not self.target.may_be_overridden(node)

    def gate(self, groups: Sequence[_Group]) -> list[_Group]:
        """A linear layer whose result only multiplies or adds to that of its twin shares the twin's epilogue."""
        single = {group.outputs[0]: group for group in groups if group.layers[0].op == "aten.linear.default"}
        absorbed = set()
        for group in single.values():
            for twin in filter(None, map(single.get, group.extras)):
                if len(group.layers) == len(twin.layers) == 1 and self._are_twins(group, twin):
                    group.layers += twin.layers
                    group.nodes = sorted([*group.nodes, *twin.nodes], key=self.position.__getitem__)
                    absorbed.add(twin)
        return [group for group in groups if group not in absorbed]

    def _are_twins(self, group: _Group, twin: _Group) -> bool:
        (first,), (second,) = group.layers, twin.layers
        alike = first.args["input"] is second.args["input"] and first.output.type == second.output.type
        return alike and all(user in group.nodes for user in self.users[twin.outputs[0]])

    def join(self, groups: Sequence[_Group]) -> list[_Group]:
        """Linear layers that read one input, and otherwise only constants, become one product."""
        joined, by_input = [], defaultdict(list)
        for group in sorted(groups, key=lambda group: self.position[group.nodes[-1]]):
            layer = group.layers[0]
            others = (*group.extras, *layer.inputs[1:])
            if layer.has(Trait.PRODUCT) and len(group.layers) == 1 and all(value in self.constants for value in others):
                by_input[layer.args["input"]].append(group)
            else:
                joined.append(group)
        for alike in by_input.values():
            for part in (alike[start : start + _MOST_JOINED] for start in range(0, len(alike), _MOST_JOINED)):
                layers, nodes, outputs = (
                    [x for group in part for x in getattr(group, f)] for f in ("layers", "nodes", "outputs")
                )
                joined.append(_Group(layers, nodes, outputs))
        return joined


def _channels(layer: Node) -> object:
    return layer.output.tensor.shape[-1 if layer.has(Trait.PRODUCT) else 1]


def _fused(group: _Group) -> Node:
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
    return Node(first.name, _FUSED[first.op], args, [value.type for value in group.outputs], first.source)
