"""Bring the many spellings of an op to the one that later passes know, and drop the ops that do nothing."""

from collections.abc import Sequence

from exjax.lowering.target import Target
from exjax.passes.layers import DEQUANTIZED, PLAIN_SUM, TRANSPOSE, TRANSPOSED_STACK
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR
from exjax_kernels.xla.nn.convolution import SPELLINGS, convolution_arguments
from exjax_kernels.xla.shape.views import permutation

rules = Rules()
# For some ops, the one that takes the same arguments and gives only the first result.
_WITH_ONE_RESULT = {
    "aten.native_layer_norm.default": "aten.layer_norm.default",
    "aten._fused_rms_norm.default": "aten.rms_norm.default",
    "aten.max_pool2d_with_indices.default": "aten.max_pool2d.default",
}


def decompose(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


def _first_alone(b: Rewriter, node: Node, op: str, /, **args: Argument) -> Sequence[Argument] | None:
    """`op` in the place of a node whose other results are unused."""
    if any(b.uses(value) for value in node.outputs[1:]):
        return None
    return [b.add(op, node.output.type, **args), *[None] * (len(node.outputs) - 1)]


@rules.on(op(Trait.COPY, self=Var("source")))
def _same_type(b: Rewriter, node: Node, source: Value) -> Value | None:
    return source if source.type == node.output.type else None


@rules.on(op(Trait.DROPOUT, train=False), op(Trait.DROPOUT, p=0))
def _idle_dropout(b: Rewriter, node: Node) -> Value:
    return node.tensors[0]


@rules.on(op("aten.pad.default", mode="constant"))
def _constant_pad(b: Rewriter, node: Node) -> Value:
    args = {"self": node.args["self"], "pad": node.args["pad"], "value": node.args["value"] or 0}
    return b.add("aten.constant_pad_nd.default", node.output.type, **args)


@rules.on(op(*SPELLINGS, input=Var("input"), weight=Var("weight")))
def _convolution(b: Rewriter, node: Node, input: Value, weight: Value) -> Value | None:
    args = convolution_arguments(node.op, weight.tensor.shape, node.args) if weight.tensor.is_static else None
    if args is None or input.tensor.rank != weight.tensor.rank:
        return None
    return b.add("aten.convolution.default", node.output.type, **args)


@rules.on(op("aten._native_batch_norm_legit_no_training.default"), op("aten.native_batch_norm.default", training=False))
def _batch_norm(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    return _first_alone(b, node, "aten.batch_norm.default", **{**node.args, "training": False}, cudnn_enabled=False)


@rules.on(op(*_WITH_ONE_RESULT))
def _same_arguments(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    return _first_alone(b, node, _WITH_ONE_RESULT[node.op], **node.args)


@rules.on(op("aten.native_group_norm.default"))
def _group_norm(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    args = {name: node.args[name] for name in ("input", "weight", "bias", "eps")}
    return _first_alone(b, node, "aten.group_norm.default", num_groups=node.args["group"], **args)


_FLASH = "aten._scaled_dot_product_flash_attention.default"


@rules.on(
    op(_FLASH, "aten._scaled_dot_product_flash_attention_for_cpu.default"),
    op("aten._scaled_dot_product_efficient_attention.default", "aten._scaled_dot_product_cudnn_attention.default"),
)
def _attention(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    """CUDA's flash attention starts its causal mask from the last key, and the others from the first."""
    query, key = (node.args[name].tensor.shape for name in ("query", "key"))
    if node.op == _FLASH and node.args["is_causal"] and query[-2] != key[-2]:
        return None
    args = {name: node.args[name] for name in ("query", "key", "value", "dropout_p", "is_causal", "scale")}
    args |= {"attn_mask": node.args.get("attn_bias", node.args.get("attn_mask")), "enable_gqa": query[-3] != key[-3]}
    return _first_alone(b, node, "aten.scaled_dot_product_attention.default", **args)


@rules.on(
    op("aten.mm.default", self=Var("input"), mat2=TRANSPOSE),
    op("aten.addmm.default", self=Var("bias"), mat1=Var("input"), mat2=TRANSPOSE, alpha=1, beta=1),
)
def _linear(b: Rewriter, node: Node, input: Value, matrix: Value, bias: Value | None = None) -> Value | None:
    """A decomposed linear layer is a product with its transposed weight."""
    if bias and bias.tensor.shape != node.output.tensor.shape[1:]:
        return None
    return b.add("aten.linear.default", node.output.type, input=input, weight=matrix, bias=bias)


_REPEATED = op(Trait.RESHAPE, self=op(Trait.EXPAND, self=Var("factor")).named("expand")).if_any()


@rules.on(op("aten.bmm.default", self=Var("input"), mat2=_REPEATED))
def _repeated_matrix(b: Rewriter, node: Node, input: Value, factor: Value, expand: Node) -> Value | None:
    """On an input that is not contiguous, a decomposed linear layer repeats its weight for each item of the batch."""
    if not factor.tensor.shape == expand.output.tensor.shape[-2:] == node.args["mat2"].tensor.shape[1:]:
        return None
    if found := TRANSPOSE.match(factor, b):
        return b.add("aten.linear.default", node.output.type, input=input, weight=found["matrix"], bias=None)
    return b.add("aten.matmul.default", node.output.type, self=input, other=factor)


_UNBIASED = op("aten.linear.default", bias=None).used_once().named("linear")
_VIEWED = op(Trait.RESHAPE, self=_UNBIASED).used_once().if_any().named("view")


@rules.on(op("aten.add.Tensor", self=_VIEWED, other=Var("bias")).where(PLAIN_SUM.matches))
def _late_bias(b: Rewriter, node: Node, linear: Node, view: Node | None, bias: Value) -> Value | None:
    """Such a layer also adds its bias last. A half type is rounded in between, and that must stay."""
    columns = node.args["self"].tensor.shape[-1:]
    is_per_column = bias.tensor.shape == columns == linear.args["weight"].tensor.shape[:-1] != ()
    if bias.tensor.dtype.itemsize < 4 or not is_per_column:
        return None
    b.source = linear.source
    biased = b.add(linear.op, linear.output.type, **{**linear.args, "bias": bias})
    return b.add(view.op, node.output.type, **{**view.args, "self": biased}) if view else biased


_SORT = op("aten.sort.default", "aten.sort.stable", "aten.argsort.default", "aten.argsort.stable")


@rules.on(op("aten.index_copy.default", dim=Var("dim"), index=_SORT.named("sort"), source=Var("source")))
def _unsort(b: Rewriter, node: Node, dim: int, sort: Node, source: Value) -> Value | None:
    """Undoing a sort, as a mixture of experts does, replaces every row. XLA fuses a gather, but not a scatter."""
    order, type = node.args["index"], node.output.tensor
    is_whole = type.rank and source.type == type and order.tensor.shape == (type.shape[dim],)
    if order is not sort.outputs[-1] or not is_whole:
        return None
    inverse = b.add("aten.argsort.default", order.type, self=order)
    return b.add("aten.index_select.default", type, self=source, dim=dim, index=inverse)


@rules.on(op("aten.transpose.int", self=op("aten.transpose.int", self=DEQUANTIZED).named("there")))
def _there_and_back(b: Rewriter, node: Node, there: Node, source: Node) -> Value | None:
    return source.output if permutation(node) == permutation(there) and source.types == node.types else None


@rules.on(
    op("aten._grouped_mm.default", self=Var("input"), mat2=Var("matrices"), offs=Var("ends"), bias=None),
    op("transformers.grouped_mm_fallback.default", input=Var("input"), weight=Var("matrices"), offs=Var("ends")),
)
def _grouped_linear(b: Rewriter, node: Node, input: Value, matrices: Value, ends: Value | None) -> Value | None:
    """A stack of K × N matrices is transposed by a node, which folds if the stack is constant."""
    if ends is None or (input.tensor.rank, matrices.tensor.rank) != (2, 3):
        return None
    if node.output.tensor.dtype != input.tensor.dtype:
        return None
    if found := TRANSPOSED_STACK.match(matrices, b):
        stack = found["stack"]
    else:
        experts, depth, columns = matrices.tensor.shape
        type = matrices.tensor.with_shape((experts, columns, depth))
        stack = b.add_once("aten.transpose.int", type, self=matrices, dim0=1, dim1=2)
    return b.add(GROUPED_LINEAR, node.output.type, input=input, weight=stack, ends=ends)
