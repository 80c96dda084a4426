"""Make a linear layer of each product with a constant matrix, on its input's own shape, so that it can be packed."""

from exjax.lowering.target import Target
from exjax.passes.layers import as_layer
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait

rules = Rules()


def gather_linear_layers(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


@rules.on(op("aten.addmm.default", "aten.mm.default", "aten.matmul.default"))
def _by_constant(b: Rewriter, node: Node) -> Value | None:
    layer = as_layer(node)
    if layer is None or not b.is_constant(layer.weight) or layer.weight.tensor.dtype.name != "float32":
        return None
    weight, type = layer.weight, layer.weight.tensor
    if layer.axis:
        weight = b.add("aten.t.default", type.with_shape(type.shape[::-1]), self=weight)
    return b.add("aten.linear.default", node.output.type, input=layer.input, weight=weight, bias=layer.bias)


def _is_per_column(bias: Value | None) -> bool:
    return bias is None or bias.tensor.rank <= 1


_FLAT = op(Trait.RESHAPE, self=Var("input"))
_ON_ROWS = (
    op("aten.linear.default", "exjax.narrow_linear", input=_FLAT, bias=_is_per_column).used_once().named("linear")
)


@rules.on(op(Trait.RESHAPE, self=_ON_ROWS))
def _unflattened(b: Rewriter, node: Node, linear: Node, input: Value) -> Value | None:
    """A layer that flattens its input to rows and restores the result would hide it from the ops that follow."""
    weight, shape = linear.args["weight"].tensor.shape, input.tensor.shape
    if len(weight) != 2 or shape[-1:] != linear.args["input"].tensor.shape[-1:]:
        return None
    if node.output.tensor.shape != (*shape[:-1], weight[0]):
        return None
    b.source = linear.source
    return b.add(linear.op, node.output.type, **{**linear.args, "input": input})
