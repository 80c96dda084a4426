"""Make one node of an RMS norm that the model spells out, as most language models do."""

from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program

RMS_NORM, MUL = "aten.rms_norm.default", "aten.mul.Tensor"
rules = Rules()


def gather_rms_norms(program: Program, target: Target) -> Program:
    has_roots = any(node.op == "aten.rsqrt.default" for node in program.graph.nodes)
    return rewrite(program, target, rules) if has_roots else program


_SQUARE = op("aten.pow.Tensor_Scalar", self=Var("squared"), exponent=2)
_MEAN = op("aten.mean.dim", self=_SQUARE, dim=Var("dims"), keepdim=True, dtype=None)
_SCALE = op("aten.rsqrt.default", self=op("aten.add.Tensor", self=_MEAN, other=Var("eps"), alpha=1))


@rules.on(op(MUL, self=Var("input"), other=_SCALE))
def _normalize(
    b: Rewriter, node: Node, input: Value, squared: Value, dims: tuple[int, ...], eps: object
) -> Value | None:
    type = squared.tensor
    if input is not squared or type.dtype.name != "float32" or not isinstance(eps, float):
        return None
    if not type.rank or dims not in ((-1,), (type.rank - 1,)) or not isinstance(type.shape[-1], int):
        return None
    return b.add(RMS_NORM, type, input=input, normalized_shape=type.shape[-1:], eps=eps)


_UNWEIGHTED = op(RMS_NORM, weight=None).used_once().named("norm")


@rules.on(op(MUL, self=Var("weight"), other=_UNWEIGHTED), op(MUL, self=_UNWEIGHTED, other=Var("weight")))
def _weigh(b: Rewriter, node: Node, norm: Node, weight: object) -> Value | None:
    type = norm.output.tensor
    if (
        not isinstance(weight, Value)
        or type.dtype.name != "float32"
        or weight.type != type.with_shape(norm.args["normalized_shape"])
    ):
        return None
    return b.add(RMS_NORM, type, **{**norm.args, "weight": weight})
