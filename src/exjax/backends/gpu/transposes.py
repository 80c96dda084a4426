"""Hold a layer's K × N weight as N × K. For one row, XLA may write out all the products with the first."""

from exjax.lowering.target import Target
from exjax.passes.layers import as_layer
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait

rules = Rules()


def transpose_weights(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


@rules.on(op(Trait.PRODUCT))
def _as_linear(b: Rewriter, node: Node) -> Value | None:
    """A weight that something else uses too would be held in both orders."""
    layer = as_layer(node)
    if not layer or not layer.axis or b.target.may_be_overridden(node):
        return None
    if not b.is_constant(layer.weight) or b.uses(layer.weight) > 1 or layer.weight.node:
        return None
    weight = b.transpose(layer.weight)
    return b.add("aten.linear.default", node.output.type, input=layer.input, weight=weight, bias=layer.bias)
