"""Fold an inference batch norm into the convolution before it."""

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program

rules = Rules()


def fold_batch_norm(program: Program, target: Target) -> Program:
    """The new filter and bias are nodes over the old weights; `fold_constants` computes them."""
    return rewrite(program, target, rules)


_CONVOLUTION = op("aten.convolution.default", transposed=False).used_once().named("conv")


@rules.on(op("aten.batch_norm.default", input=_CONVOLUTION, training=False))
def _fold(b: Rewriter, node: Node, conv: Node) -> Value | None:
    # Rounding a scaled filter to a half type would lose more than PyTorch does.
    if conv.output.tensor.dtype.itemsize < 4:
        return None
    filter = conv.args["weight"].tensor
    norm = {name: node.args[name] for name in ("weight", "bias", "running_mean", "running_var", "eps")}
    args = {"filter": conv.args["weight"], "filter_bias": conv.args["bias"], **norm}
    if not b.is_constant(*args.values()):
        return None
    b.source = conv.source
    weight, bias = b.add_node("exjax.fold_batch_norm", args, [filter, filter.with_shape(filter.shape[:1])]).outputs
    return b.add(conv.op, node.output.type, **{**conv.args, "weight": weight, "bias": bias})
