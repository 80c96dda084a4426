"""Keep `.item()` on the device where its number is only an operand, so that it neither splits nor recompiles."""

from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.types import TensorType

_ITEMS = ("aten.item.default", "aten._local_scalar_dense.default")
_ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}


def keep_items_on_device(program: Program, target: Target) -> Program:
    has_items = any(node.op in _ITEMS for node in program.graph.walk())
    return rewrite(program, target, _use_tensor) if has_items else program


def _use_tensor(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
    if node.op not in _ARITHMETIC or not node.tensors:
        return None
    result = node.output.tensor
    # A 0-d tensor of the result's dtype promotes as the number did; a half type would round it first.
    if result.is_floating and result.dtype.itemsize < 4:
        return None

    def operand(argument: Argument) -> Argument:
        if not (item := b.producer(argument, *_ITEMS)):
            return argument
        source = item.args["self"]
        single = b.add("aten.reshape.default", source.tensor.with_shape(()), self=source, shape=())
        return b.add("aten._to_copy.default", TensorType(result.dtype, ()), self=single, dtype=result.dtype)

    return b.append(replace(node, args={**node.args, "other": operand(node.args["other"])})).outputs
