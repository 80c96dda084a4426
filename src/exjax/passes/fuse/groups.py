"""Finding the nodes that one native kernel can run together."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.layers import MOVE
from exjax.passes.patterns import op
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.traits import Trait
from exjax_kernels.native.bindings import IMAGE_CHANNELS, can_read_in, channels_last, narrow
from exjax_kernels.native.gemm.epilogue import supports
from exjax_kernels.native.gemm.quantized import steps as on_bytes

LINEAR, BYTE_LAYER, NARROW_LAYER = "exjax.linear", "exjax.byte_layer", "exjax.narrow_layer"
FUSED_OPS = {
    "aten.linear.default": LINEAR,
    "aten.convolution.default": "exjax.convolution",
    "aten.group_norm.default": "exjax.group_norm",
    "exjax.narrow_linear": NARROW_LAYER,
    "exjax.quantized_linear": BYTE_LAYER,
    "exjax.quantized_convolution": BYTE_LAYER,
}
# Each step and each extra operand takes registers and code in every tile.
_MOST_STEPS = 16
_MOST_JOINED = 8
_NATIVE_ALONE = op(Trait.ROW_NORM, Trait.POOL)
_FILTER = op("exjax.narrow_filter").named("filter")
_PAD = op("aten.constant_pad_nd.default").named("pad")
_DEQUANTIZE = op(on_bytes.DEQUANTIZE).where(on_bytes.supports)


@dataclass(eq=False)
class Group:
    """Nodes that become one. `nodes` are in the graph's order, and only `outputs` are used outside them."""

    layers: list[Node]
    nodes: list[Node]
    outputs: list[Value]

    @property
    def extras(self) -> list[Value]:
        """What the pointwise ops read from outside."""
        steps = [node for node in self.nodes if node.has(Trait.POINTWISE)]
        return list(dict.fromkeys(value for node in steps for value in node.inputs if value.node not in self.nodes))


class Search:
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

    def groups(self) -> Iterator[Group]:
        for layer in filter(self._is_layer, self.graph.nodes):
            nodes = self._with_epilogue(layer)
            nodes = [*self._padding(layer), *self._filter(layer), *self._dequantizers(nodes), *nodes]
            self.taken.update(nodes)
            yield Group([layer], nodes, [nodes[-1].output])

    def between(self, groups: Sequence[Group]) -> Iterator[Group]:
        """Runs of pointwise ops that touch only layers. Next to an op of its own, XLA fuses them for nothing."""
        stored = {value for group in groups for value in group.outputs}

        def is_stored(value: Value) -> bool:
            while move := MOVE.match(value):
                value = move["input"]
            return value in stored or value in self.constants or _NATIVE_ALONE.matches(value)

        def is_read_whole(value: Value) -> bool:
            while len(users := self.users[value]) == 1 and users[0] and MOVE.matches(users[0]):
                value = users[0].output
            return any(user is None or user in self.taken or _NATIVE_ALONE.matches(user) for user in users)

        for first in filter(self._starts_a_run, self.graph.nodes):
            group = Group([first], nodes := self._with_epilogue(first), [nodes[-1].output])
            if all(map(is_stored, group.extras)) and is_read_whole(nodes[-1].output):
                self.taken.update(nodes)
                stored.update(group.outputs)
                yield group

    def _starts_a_run(self, node: Node) -> bool:
        if not _has_formula(node, node) or not node.tensors or node.output in self.constants:
            return False
        shape = node.output.tensor.shape
        return node.tensors[0].tensor.shape == shape != () and self._is_step(node, node)

    def _is_layer(self, node: Node) -> bool:
        if node.op not in FUSED_OPS or node.output in self.constants or len(node.inputs) != len(node.tensors):
            return False
        types = [value.tensor for value in (*node.tensors, node.output)]
        if any(0 in type.shape for type in types) or self.target.may_be_overridden(node):
            return False
        if FUSED_OPS[node.op] == BYTE_LAYER:
            return node.args["weight"] in self.constants and on_bytes.is_layer(node)
        if FUSED_OPS[node.op] == NARROW_LAYER:
            return all(v in self.constants for v in values_in(tuple(map(node.args.get, narrow.PACKED))))
        if any(type.dtype != np.float32 for type in types):
            return False
        if not node.has(Trait.PRODUCT, Trait.CONVOLUTION):
            return types[0].rank > 2
        weight, bias = node.args["weight"], node.args["bias"]
        ranks = (2,) if node.has(Trait.PRODUCT) else (3, 4)
        has_plain_bias = bias is None or (bias.tensor.rank == 1 and bias.tensor.shape[0] == _channels(node))
        return bool(weight in self.constants or self._filter(node)) and weight.tensor.rank in ranks and has_plain_bias

    def _filter(self, layer: Node) -> list[Node]:
        """Integers that a convolution widens for itself."""
        if not (found := _FILTER.match(layer.args.get("weight"))):
            return []
        is_own = self.users[layer.args["weight"]] == [layer]
        return [found["filter"]] if is_own and all(v in self.constants for v in found["filter"].inputs) else []

    def _padding(self, layer: Node) -> list[Node]:
        """Zeros around a convolution's input, which it can leave unread."""
        found = _PAD.match(layer.args["input"]) if layer.has(Trait.CONVOLUTION) else None
        if not found or layer.args.get("transposed") or self.users[layer.args["input"]] != [layer]:
            return []
        if found["pad"].args["value"] != layer.args.get("zero_point", 0):
            return []
        pad, widths = found["pad"], found["pad"].args["pad"]
        fits = (
            len(pad.inputs) == 1 and min(widths, default=0) >= 0 and not any(widths[2 * (pad.output.tensor.rank - 2) :])
        )
        return [pad] if fits and not self.target.may_be_overridden(pad) else []

    def _dequantizers(self, nodes: list[Node]) -> list[Node]:
        """A layer on bytes can read a residual as bytes too."""
        if FUSED_OPS[nodes[0].op] != BYTE_LAYER:
            return []
        extras = Group(nodes[:1], nodes, []).extras
        own = [v.node for v in extras if v.node and _DEQUANTIZE.matches(v) and set(self.users[v]).issubset(nodes)]
        free = [node for node in own if node not in self.taken and node.output not in self.constants]
        return [node for node in free if not self.target.may_be_overridden(node)]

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
        if node in self.taken or not _has_formula(node, layer) or node.output.tensor.shape != shape:
            return False
        # A run of pointwise ops with no layer takes whichever order its operands come to have.
        orders = [tuple(range(len(shape)))] * layer.has(Trait.PRODUCT, Trait.POINTWISE)
        orders += [channels_last(len(shape))] * (len(shape) > 2 and not layer.has(Trait.PRODUCT))
        readable = all(can_read_in(order, value.tensor.shape, shape) for order in orders for value in node.inputs)
        return readable and not self.target.may_be_overridden(node)

    def gate(self, groups: Sequence[Group]) -> list[Group]:
        """A linear layer whose result only multiplies or adds to that of its twin shares the twin's epilogue."""
        single = {group.outputs[0]: group for group in groups if _shared(group.layers[0])}
        absorbed = set()
        for group in single.values():
            for twin in filter(None, map(single.get, group.extras)):
                if len(group.layers) == len(twin.layers) == 1 and self._are_twins(group, twin):
                    group.layers += twin.layers
                    group.nodes = sorted([*group.nodes, *twin.nodes], key=self.position.__getitem__)
                    absorbed.add(twin)
        return [group for group in groups if group not in absorbed]

    def _are_twins(self, group: Group, twin: Group) -> bool:
        (first,), (second,) = group.layers, twin.layers
        alike = _shared(first) == _shared(second) and first.output.type == second.output.type
        return alike and all(user in group.nodes for user in self.users[twin.outputs[0]])

    def expand(self, groups: Sequence[Group]) -> list[Group]:
        """A first layer or a 1×1 convolution, a depthwise one, and a 1×1 one if that starts no such chain itself."""
        return self._chain(self._chain(groups, _is_depthwise_of), _is_projection_of)

    def _chain(self, groups: Sequence[Group], follows: Callable[[Node, list[Node]], bool]) -> list[Group]:
        """A layer takes in the group that only it reads. A weight that they share would need two layouts."""
        by_output, absorbed = {group.outputs[0]: group for group in groups}, set()
        for group in groups:
            head = next(node for node in group.nodes if not _FILTER.matches(node))  # the layer, or its padding
            layer, *others = group.layers
            before = by_output.get(head.tensors[0])
            if not before or others or self.users[before.outputs[0]] != [head] or not _is_planar(layer):
                continue
            own = {layer.args["weight"], *(value for node in self._filter(layer) for value in node.inputs)}
            if follows(layer, before.layers) and all(own.isdisjoint(node.inputs) for node in before.nodes):
                group.layers, group.nodes = before.layers + group.layers, before.nodes + group.nodes
                absorbed.add(before)
        return [group for group in groups if group not in absorbed]

    def join(self, groups: Sequence[Group]) -> list[Group]:
        """Linear layers that read one input, and otherwise only constants, become one product."""
        joined, by_input = [], defaultdict(list)
        for group in sorted(groups, key=lambda group: self.position[group.nodes[-1]]):
            layer = group.layers[0]
            others = (*group.extras, *values_in((layer.args.get("weight"), layer.args.get("bias"))))
            if (shared := _shared(layer)) and len(group.layers) == 1 and all(v in self.constants for v in others):
                by_input[shared].append(group)
            else:
                joined.append(group)
        for alike in by_input.values():
            for part in (alike[start : start + _MOST_JOINED] for start in range(0, len(alike), _MOST_JOINED)):
                layers, nodes, outputs = (
                    [x for group in part for x in getattr(group, f)] for f in ("layers", "nodes", "outputs")
                )
                joined.append(Group(layers, nodes, outputs))
        return joined


def _shared(layer: Node) -> object:
    """Linear layers can be one product if this is equal, and not None."""
    if FUSED_OPS.get(layer.op) == NARROW_LAYER:
        return narrow.what_is_shared(layer)
    return layer.args["input"] if layer.op == "aten.linear.default" else None


def _has_formula(node: Node, layer: Node) -> bool:
    """Layers of floats store only floats."""
    return supports(node) or (FUSED_OPS.get(layer.op, BYTE_LAYER) == BYTE_LAYER and on_bytes.supports(node))


def _is_planar(layer: Node) -> bool:
    return layer.op == "aten.convolution.default" and not layer.args["transposed"] and layer.output.tensor.rank == 4


def _is_pointwise(layer: Node) -> bool:
    return layer.args["groups"] == 1 and layer.args["weight"].tensor.shape[2:] == (1, 1)


def _is_depthwise_of(layer: Node, before: list[Node]) -> bool:
    first = before[-1]
    if not _is_planar(first) or first.args["groups"] != 1:
        return False
    expands = _is_pointwise(first) or first.args["weight"].tensor.shape[1] <= IMAGE_CHANNELS
    return expands and layer.args["groups"] == _channels(layer) == _channels(first) != 1


def _is_projection_of(layer: Node, before: list[Node]) -> bool:
    return len(before) == 2 and _is_pointwise(layer)


def _channels(layer: Node) -> object:
    return layer.output.tensor.shape[-1 if layer.has(Trait.PRODUCT) else 1]
