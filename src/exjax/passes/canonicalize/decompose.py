"""Bring the many spellings of an op to the one that later passes know, and drop the ops that do nothing."""

from collections.abc import Callable, Sequence

from exjax.lowering.target import Target
from exjax.passes.layers import EXPANDS, RESHAPES, is_plain_sum
from exjax.passes.rewrite import Rewriter, Rule, rewrite
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_kernels.xla.nn.convolution import SPELLINGS, convolution_arguments

_RULES: dict[str, Rule] = {}


def decompose(program: Program, target: Target) -> Program:
    return rewrite(program, target, lambda b, node: _RULES[node.op](b, node) if node.op in _RULES else None)


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _only_first(b: Rewriter, node: Node) -> bool:
    return not any(b.uses(value) for value in node.outputs[1:])


def _first(node: Node, value: Value) -> Sequence[Argument]:
    return [value] + [None] * (len(node.outputs) - 1)


@_rule("aten._assert_tensor_metadata.default")
def _checked_by_types(b: Rewriter, node: Node) -> Sequence[Argument]:
    return []


@_rule(
    *("aten.alias.default", "aten.alias_copy.default", "aten.clone.default", "aten.contiguous.default"),
    *("aten.lift_fresh_copy.default", "aten._to_copy.default", "aten.type_as.default"),
    *("aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten.to.other"),
    *("aten.view.default", "aten.reshape.default", "aten.expand.default", "aten._unsafe_view.default"),
)
def _same_type(b: Rewriter, node: Node) -> Value | None:
    source = node.args["self"]
    return source if source.type == node.output.type and "unknown" not in str(source.type) else None


@_rule("aten.dropout.default", "aten.dropout_.default", "aten.feature_dropout.default", "aten.feature_dropout_.default")
def _idle_dropout(b: Rewriter, node: Node) -> Value | None:
    return None if node.args["train"] and node.args["p"] else node.tensors[0]


@_rule("aten.pad.default")
def _constant_pad(b: Rewriter, node: Node) -> Value | None:
    if node.args["mode"] != "constant":
        return None
    args = {"self": node.args["self"], "pad": node.args["pad"], "value": node.args["value"] or 0}
    return b.add("aten.constant_pad_nd.default", node.output.type, **args)


@_rule(*SPELLINGS)
def _convolution(b: Rewriter, node: Node) -> Value | None:
    input, weight = node.args["input"].tensor, node.args["weight"].tensor
    args = convolution_arguments(node.op, weight.shape, node.args) if weight.is_static else None
    if args is None or input.rank != weight.rank:
        return None
    return b.add("aten.convolution.default", node.output.type, **args)


@_rule("aten._native_batch_norm_legit_no_training.default", "aten.native_batch_norm.default")
def _batch_norm(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    if node.args.get("training") or not _only_first(b, node):
        return None
    args = {**node.args, "training": False, "cudnn_enabled": False}
    return _first(node, b.add("aten.batch_norm.default", node.output.type, **args))


@_rule("aten.max_pool2d_with_indices.default")
def _max_pool(b: Rewriter, node: Node) -> Sequence[Argument] | None:
    if not _only_first(b, node):
        return None
    return _first(node, b.add("aten.max_pool2d.default", node.output.type, **node.args))


@_rule("aten.addmm.default", "aten.mm.default")
def _linear(b: Rewriter, node: Node) -> Value | None:
    """A decomposed linear layer is a product with its transposed weight."""
    bias, input = (node.args["self"], node.args["mat1"]) if "mat1" in node.args else (None, node.args["self"])
    if (weight := _untransposed(b, node.args["mat2"])) is None:
        return None
    if bias and (node.args["alpha"], node.args["beta"], bias.tensor.shape) != (1, 1, node.output.tensor.shape[1:]):
        return None
    return b.add("aten.linear.default", node.output.type, input=input, weight=weight, bias=bias)


def _untransposed(b: Rewriter, matrix: Value) -> Value | None:
    transpose = b.producer(matrix, "aten.permute.default", "aten.permute_copy.default", "aten.t.default")
    return transpose.args["self"] if transpose and transpose.args.get("dims", (1, 0)) == (1, 0) else None


@_rule("aten.bmm.default")
def _repeated_matrix(b: Rewriter, node: Node) -> Value | None:
    """On an input that is not contiguous, a decomposed linear layer repeats its weight for each item of the batch."""
    input, repeated = node.args["self"], node.args["mat2"]
    view = b.producer(repeated, *RESHAPES)
    expand = b.producer(view.args["self"] if view else repeated, *EXPANDS)
    if expand is None:
        return None
    matrix = expand.args["self"]
    if not matrix.tensor.shape == expand.output.tensor.shape[-2:] == repeated.tensor.shape[1:]:
        return None
    if weight := _untransposed(b, matrix):
        return b.add("aten.linear.default", node.output.type, input=input, weight=weight, bias=None)
    return b.add("aten.matmul.default", node.output.type, self=input, other=matrix)


@_rule("aten.add.Tensor")
def _late_bias(b: Rewriter, node: Node) -> Value | None:
    """Such a layer also adds its bias last. A half type is rounded in between, and that must stay."""
    if not is_plain_sum(node) or node.output.tensor.dtype.itemsize < 4:
        return None
    total, bias = node.tensors
    view = b.producer(total, *RESHAPES)
    linear = b.producer(view.args["self"] if view else total, "aten.linear.default")
    if linear is None or linear.args["bias"] or max(b.uses(total), b.uses(linear.output)) > 1:
        return None
    if not bias.tensor.shape == total.tensor.shape[-1:] == linear.args["weight"].tensor.shape[:-1] != ():
        return None
    b.source = linear.source
    biased = b.add(linear.op, linear.output.type, **{**linear.args, "bias": bias})
    return b.add(view.op, node.output.type, **{**view.args, "self": biased}) if view else biased
