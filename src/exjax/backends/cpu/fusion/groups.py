"""The nodes that one native kernel runs together."""

from dataclasses import dataclass
from typing import Any

from exjax.passes.patterns import op
from exjax_ir.graph import Node, Value
from exjax_ir.traits import Trait

LINEAR = op("aten.linear.default")
NARROW_LINEAR = op("exjax.narrow_linear")
EXPERTS, NARROW_EXPERTS = op("exjax.grouped_linear"), op("exjax.narrow_grouped_linear")
CONVOLUTION = op("aten.convolution.default")
GROUP_NORM = op("aten.group_norm.default")
ROTATION = op("aten.cat.default")  # no other concatenation is a layer
ON_BYTES = op("exjax.quantized_linear", "exjax.quantized_convolution")


@dataclass(frozen=True, eq=False)
class Match:
    """A layer with its epilogue. Only the last of `nodes`, which are in an order to run in, is used elsewhere.

    A gated pair has two `layers`, and a run of pointwise ops has none. A convolution's `nodes` may include the zeros
    around its input, `padding`; or the `rounding` of its input; and the node that dequantizes its weight, `filter`.
    A rotation's include the slices of its input, and the `negation` of one.
    """

    layers: tuple[Node, ...]
    nodes: tuple[Node, ...]
    padding: Node | None = None
    rounding: Node | None = None
    filter: Node | None = None
    negation: Node | None = None

    @property
    def layer(self) -> Node:
        return self.layers[0]

    @property
    def reader(self) -> Node:
        """The node whose first tensor is the layer's input."""
        return self.padding or self.rounding or self.layer

    @property
    def steps(self) -> list[Node]:
        return [node for node in self.nodes if node.has(Trait.POINTWISE) and node not in (self.filter, self.negation)]

    @property
    def extras(self) -> list[Value]:
        """What the steps read from outside."""
        inputs = (value for step in self.steps for value in step.inputs)
        return list(dict.fromkeys(value for value in inputs if value.node not in self.nodes))

    @property
    def output(self) -> Value:
        return self.nodes[-1].output


@dataclass(frozen=True, eq=False)
class Group:
    """Matches that become one node: convolutions of which each reads the last, or linear layers of one input."""

    matches: tuple[Match, ...]
    outputs: tuple[Value, ...]

    @property
    def nodes(self) -> list[Node]:
        return [node for match in self.matches for node in match.nodes]


def channels(layer: Node) -> Any:
    return layer.output.tensor.shape[-1 if layer.has(Trait.PRODUCT, Trait.GROUPED) else 1]
