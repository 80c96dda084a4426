"""Finding the layers that native kernels serve, and the pointwise ops that can be their epilogues."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from exjax.backends.cpu.fusion.groups import (
    CONVOLUTION,
    EXPERTS,
    GROUP_NORM,
    LINEAR,
    NARROW_EXPERTS,
    NARROW_LINEAR,
    ON_BYTES,
    ROTATION,
    Match,
    channels,
)
from exjax.backends.cpu.layouts import can_read_in, channels_last
from exjax.lowering.target import Target
from exjax.passes.arithmetic.matrices import is_narrow_filter
from exjax.passes.layers import MOVE, SWAP, TRANSPOSED_CONVOLUTION
from exjax.passes.patterns import op
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait
from exjax_kernels.native.gemm import byte_steps
from exjax_kernels.native.gemm.epilogue import HALVES, supports
from exjax_kernels.xla.quantized.narrow import ARRAYS, ROUND

# Each step and each extra operand takes registers and code in every tile.
MOST_STEPS = 16


def _is_float32(node: Node) -> bool:
    return all(value.tensor.dtype == np.float32 for value in (*node.tensors, node.output))


def _is_plain_layer(node: Node) -> bool:
    weight, bias = node.args["weight"], node.args["bias"]
    has_usual_rank = weight.tensor.rank in ((2,) if node.has(Trait.PRODUCT) else (3, 4))
    has_bias_by_channel = bias is None or bias.tensor.shape == (channels(node),)
    return _is_float32(node) and has_usual_rank and has_bias_by_channel


def _are_plain_experts(node: Node) -> bool:
    stack, ends = node.args["weight"].tensor, node.args["ends"].tensor
    return stack.dtype == node.output.tensor.dtype == np.float32 and ends.shape == stack.shape[:1]


def _only_surrounds_pixels(pad: Node) -> bool:
    widths, spatial_dims = pad.args["pad"], pad.output.tensor.rank - 2
    return len(pad.inputs) == 1 and min(widths, default=0) >= 0 and not any(widths[2 * spatial_dims :])


# Each kind of layer, with the arguments that are packed for its kernel and so must be constant.
_LAYERS = (
    (LINEAR.where(_is_plain_layer), ("weight",)),
    (CONVOLUTION.where(_is_plain_layer), ("weight",)),
    (NARROW_LINEAR, ARRAYS),
    (EXPERTS.where(_are_plain_experts), ("weight",)),
    (NARROW_EXPERTS, ARRAYS),
    (ON_BYTES.where(byte_steps.is_layer), ("weight",)),
    (GROUP_NORM.where(lambda node: _is_float32(node) and node.output.tensor.rank > 2), ()),
)
_FILTER = op(Trait.RESHAPE, self=op(DEQUANTIZE).used_once().named("matrix")).used_once().named("reshape")
_ROUNDING = op(ROUND, bits=16, dim=1).used_once()
_PADDING = op("aten.constant_pad_nd.default").where(_only_surrounds_pixels).used_once()
_DEQUANTIZE = op(DEQUANTIZE).where(byte_steps.supports)
_NATIVE_ALONE = op(Trait.ROW_NORM, Trait.POOL)


def is_kind_of_layer(node: Node) -> bool:
    return any(pattern.takes(node.op) for pattern, _ in _LAYERS)


class Search:
    """It is the `Scope` of its patterns. A node that one match has taken is in no other."""

    def __init__(self, graph: Graph, target: Target, constants: Collection[Value]) -> None:
        self._graph, self._target, self.constants = graph, target, constants
        self.taken: set[Node] = set()
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.users = graph.users()

    def uses(self, value: Value) -> int:
        return len(self.users[value])

    def may_look_through(self, node: Node) -> bool:
        return not self._target.may_be_overridden(node)

    def layers(self) -> Iterator[Match]:
        for layer in filter(self._is_layer, self._graph.nodes):
            padding, filter_nodes = self._padding(layer), self._filter(layer)
            input = layer.args["input"]
            rounding = input.node if filter_nodes and _ROUNDING.matches(input, self) else None
            nodes = self.with_epilogue(layer)
            before = [*filter(None, (padding, rounding)), *filter_nodes, *self._dequantizers(layer, nodes)]
            self.taken.update(before, nodes)
            yield Match((layer,), (*before, *nodes), padding, rounding, *filter_nodes[:1])

    def pointwise_runs(self, fused_outputs: Collection[Value]) -> Iterator[Match]:
        """Those that touch only native kernels. Next to an op of its own, XLA fuses them for nothing."""
        stored = set(fused_outputs)

        def is_stored(value: Value) -> bool:
            while move := MOVE.match(value):
                value = move["input"]
            return value in stored or value in self.constants or _NATIVE_ALONE.matches(value)

        def is_read_whole(value: Value) -> bool:
            while len(users := self.users[value]) == 1 and users[0] and MOVE.matches(users[0]):
                value = users[0].output
            return any(user is None or user in self.taken or _NATIVE_ALONE.matches(user) for user in users)

        for first in filter(self._starts_a_run, self._graph.nodes):
            run = Match((), tuple(self.with_epilogue(first)))
            has_halves = any(value.tensor.dtype in HALVES for value in (*run.extras, run.output))
            if not has_halves and all(map(is_stored, run.extras)) and is_read_whole(run.output):
                self.taken.update(run.nodes)
                stored.add(run.output)
                yield run

    def _is_layer(self, node: Node) -> bool:
        if not is_kind_of_layer(node) or len(node.inputs) != len(node.tensors) or node.output in self.constants:
            return False
        if any(0 in value.tensor.shape for value in (*node.tensors, node.output)) or not self.may_look_through(node):
            return False
        packed = next((names for pattern, names in _LAYERS if pattern.matches(node)), None)
        is_narrow = NARROW_LINEAR.matches(node) or NARROW_EXPERTS.matches(node)
        if packed is None or (is_narrow and not self._reads_format_of(node)):
            return False
        return self._are_constant(values_in(tuple(node.args[name] for name in packed))) or bool(self._filter(node))

    def _reads_format_of(self, layer: Node) -> bool:
        """Experts, and layers that were lowered for a GPU, may have a narrow form that no native kernel reads."""
        target, depth = self._target, layer.args["input"].tensor.shape[-1]
        return target.backend.reads_narrow(target.needs, layer, layer.args["quantization"], depth)

    def _are_constant(self, values: Sequence[Value]) -> bool:
        return all(value in self.constants for value in values)

    def _filter(self, layer: Node) -> list[Node]:
        """The nodes that make a convolution's filter from the narrow matrix that `choose_arithmetic` gave it."""
        if not CONVOLUTION.matches(layer):
            return []
        filter, swap = layer.args["weight"], []
        if layer.args["transposed"]:
            if not TRANSPOSED_CONVOLUTION.matches(layer) or not SWAP.used_once().matches(filter, self):
                return []
            filter, swap = filter.node.args["self"], [filter.node]
        found = _FILTER.match(filter, self)
        if not found or not is_narrow_filter(filter, found["matrix"]) or not self._are_constant(found["matrix"].inputs):
            return []
        return [found["matrix"], found["reshape"], *swap]

    def _padding(self, layer: Node) -> Node | None:
        """Zeros around a convolution's input, which it can leave unread."""
        input = layer.args["input"]
        if not layer.has(Trait.CONVOLUTION) or layer.args.get("transposed") or not _PADDING.matches(input, self):
            return None
        return input.node if input.node.args["value"] == layer.args.get("zero_point", 0) else None

    def _dequantizers(self, layer: Node, nodes: list[Node]) -> list[Node]:
        """A layer on bytes can read a residual as bytes too."""
        extras = Match((layer,), tuple(nodes)).extras if ON_BYTES.matches(layer) else []
        private = [value for value in extras if set(self.users[value]).issubset(nodes) and value not in self.constants]
        sources = [value.node for value in private if value.node and _DEQUANTIZE.matches(value, self)]
        return [node for node in sources if node not in self.taken]

    def _starts_a_run(self, node: Node) -> bool:
        if not _has_formula(node, node) or not node.tensors or node.output in self.constants:
            return False
        shape = node.output.tensor.shape
        return shape != () and node.tensors[0].tensor.shape == shape and self.is_step(node, node)

    def with_epilogue(self, first: Node) -> list[Node]:
        """The longest run of pointwise ops from the node's result in which only the last is used by anything else.

        It may round to halves on the way, but stores none.
        """
        nodes, best = [first], [first]
        while len(nodes) <= MOST_STEPS:
            users = {user for node in nodes for user in self.users[node.output] if user and user not in nodes}
            step = min(users, key=self.position.__getitem__, default=None)
            if step is None or not self.is_step(step, first):
                break
            nodes.append(step)
            is_closed = all(user in nodes for node in nodes[:-1] for user in self.users[node.output])
            if is_closed and step.output.tensor.dtype not in HALVES:
                best = list(nodes)
        return best

    def is_step(self, node: Node, first: Node) -> bool:
        shape = first.output.tensor.shape
        if node in self.taken or not _has_formula(node, first) or node.output.tensor.shape != shape:
            return False
        # A run of pointwise ops with no layer takes whichever order its operands come to have.
        orders = [tuple(range(len(shape)))] if first.has(Trait.PRODUCT, Trait.GROUPED, Trait.POINTWISE) else []
        if len(shape) > 2 and not first.has(Trait.PRODUCT) and not ROTATION.matches(first):
            orders.append(channels_last(len(shape)))
        is_readable = all(can_read_in(order, value.tensor.shape, shape) for order in orders for value in node.inputs)
        return is_readable and self.may_look_through(node)


def _has_formula(node: Node, first: Node) -> bool:
    """Layers on floats store only floats."""
    may_store_bytes = ON_BYTES.matches(first) or first.has(Trait.POINTWISE)
    return supports(node) or (may_store_bytes and byte_steps.supports(node))
