"""Make one node of attention that the model spells out: a product, a scale, a mask, a softmax and a product."""

import math

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.patterns import Pattern, Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.program import Program
from exjax_ir.traits import Trait

ATTENTION, MATMUL = "exjax.attention", "aten.matmul.default"
_SOFTMAXES = ("aten.softmax.int", "aten._softmax.default", "aten._safe_softmax.default")
products, rules = Rules(), Rules()


def gather_attention(program: Program, target: Target) -> Program:
    if not any(node.op in _SOFTMAXES for node in program.graph.nodes):
        return program
    return rewrite(remove_dead_code(rewrite(program, target, products), target), target, rules)


_BATCHED = op("aten.bmm.default", self=op(Trait.RESHAPE, self=Var("left")), mat2=op(Trait.RESHAPE, self=Var("right")))


@products.on(op(Trait.RESHAPE, self=_BATCHED.used_once().named("bmm")))
def _by_head(b: Rewriter, node: Node, bmm: Node, left: Value, right: Value) -> Value | None:
    """A decomposed product merges the batch with the heads, and splits them again."""
    shapes = [value.tensor.shape for value in (left, right, node.output)]
    merged = [value.tensor.shape[1:] for value in (*bmm.tensors, bmm.output)]
    if {shape[:2] for shape in shapes} != {shapes[0][:2]} or [shape[2:] for shape in shapes] != merged:
        return None
    return b.add(MATMUL, node.output.type, self=left, other=right)


def _maybe(name: str, *ops: str, **args: object) -> Pattern:
    return op(*ops, **args).used_once().if_any().named(name)


def _is_factor(number: object) -> bool:
    return isinstance(number, int | float) and 1e-30 < abs(number) < 1e30


_SCORES = op(MATMUL, self=Var("query"), other=Var("keys")).used_once()
_SCALED = _maybe("scaling", "aten.mul.Tensor", "aten.mul.Scalar", "aten.div.Tensor", self=_SCORES, other=_is_factor)
_BIASED = _maybe("adding", "aten.add.Tensor", self=_SCALED, other=is_tensor, alpha=1)
_HIDDEN = _maybe("hiding", "aten.masked_fill.Scalar", self=_BIASED, value=-math.inf)
_WEIGHTS = op(*_SOFTMAXES, self=_HIDDEN, dim=lambda dim: dim in (-1, 3)).used_once().named("softmax")


@rules.on(op(MATMUL, self=_WEIGHTS, other=Var("value")))
def _attend(b: Rewriter, node: Node, query: Value, keys: Value, value: Value, **steps: Node) -> Value | None:
    softmax, scaling, adding, hiding = (steps[name] for name in ("softmax", "scaling", "adding", "hiding"))
    tensors = [query, keys, value, softmax.output, node.output]
    masks = [adding.args["other"]] if adding else []
    if any(x.tensor.dtype.name != "float32" for x in (*tensors, *masks)):
        return None
    heads, scores = query.tensor.shape[:2], (*query.tensor.shape[:-1], keys.tensor.shape[-1])
    if any(x.tensor.rank != 4 or x.tensor.shape[:2] != heads for x in tensors) or softmax.output.tensor.shape != scores:
        return None
    if hiding:
        if adding:
            return None
        masks = [b.add("aten.logical_not.default", hiding.args["mask"].type, self=hiding.args["mask"])]
    factor = scaling.args["other"] if scaling else 1
    shape = keys.tensor.shape
    key = b.add("aten.mT.default", keys.tensor.with_shape((*heads, shape[3], shape[2])), self=keys)
    return b.add(
        ATTENTION,
        node.output.type,
        **{"query": query, "key": key, "value": value, "attn_mask": masks[0] if masks else None},
        scale=1 / factor if scaling and scaling.op == "aten.div.Tensor" else float(factor),
        safe=softmax.op == "aten._safe_softmax.default",
    )
