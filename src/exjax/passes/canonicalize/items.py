"""Keep `.item()` on the device where its number is only an operand, so that it neither splits nor recompiles."""

from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait

rules = Rules()
_ARITHMETIC = ("aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor")


def keep_items_on_device(program: Program, target: Target) -> Program:
    has_items = any(node.has(Trait.ITEM) for node in program.graph.walk())
    return rewrite(program, target, rules) if has_items else program


@rules.on(op(*_ARITHMETIC, other=op(Trait.ITEM, self=Var("source"))).where(lambda node: node.tensors))
def _use_tensor(b: Rewriter, node: Node, source: Value) -> tuple[Value, ...] | None:
    result = node.output.tensor
    # A 0-d tensor of the result's dtype promotes as the number did; a half type would round it first.
    if result.is_floating and result.dtype.itemsize < 4:
        return None
    single = b.add("aten.reshape.default", source.tensor.with_shape(()), self=source, shape=())
    single = b.add("aten.detach.default", single.type, self=single)  # a Python number has no gradient
    return b.append(replace(node, args={**node.args, "other": b.cast(single, result.dtype)})).outputs
