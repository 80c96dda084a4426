"""Make a product of a multiplication that is broadcast and then summed, as a recurrent state is read."""

import math
from string import ascii_letters

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_kernels.native.language.vector_loops import LONG_SUM

# XLA's product is no faster than its sum for fewer terms, or for an operand that is used fewer times.
_LEAST = 16
rules = Rules()


def gather_summed_products(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


def _has_two_of_float32(node: Node) -> bool:
    return [value.tensor.dtype for value in node.tensors] == [np.float32] * 2


_TERMS = op("aten.mul.Tensor").where(_has_two_of_float32).used_once().named("terms")


@rules.on(op("aten.sum.dim_IntList", self=_TERMS, dtype=None))
def _contract(b: Rewriter, node: Node, terms: Node) -> Value | None:
    shape, factors = terms.output.tensor.shape, terms.tensors
    if not shape or 0 in shape or len(shape) > len(ascii_letters) or len(node.inputs) > 1:
        return None
    dims = sorted(dim % len(shape) for dim in node.args["dim"] or ())
    shapes = [(1,) * (len(shape) - factor.tensor.rank) + factor.tensor.shape for factor in factors]
    if not all(isinstance(shape[dim], int) and own[dim] == shape[dim] for dim in dims for own in shapes):
        return None
    # A long sum stays, since XLA's is made of short ones, and rounds less than its product.
    depth = math.prod(shape[dim] for dim in dims)
    uses = (math.prod(size for size, has in zip(shape, own) if has == 1 and isinstance(size, int)) for own in shapes)
    if not _LEAST <= depth <= LONG_SUM or max(uses) < _LEAST:
        return None

    labels, kept = ascii_letters[: len(shape)], [dim for dim in range(len(shape)) if dim not in dims]
    left, right = (labels[len(shape) - factor.tensor.rank :] for factor in factors)
    equation = f"{left},{right}->{''.join(labels[dim] for dim in kept)}"
    type = node.output.tensor.with_shape(tuple(shape[dim] for dim in kept))
    result = b.add("aten.einsum.default", type, equation=equation, tensors=tuple(factors))
    for dim in dims if node.args["keepdim"] else ():
        type = type.with_shape((*type.shape[:dim], 1, *type.shape[dim:]))
        result = b.add("aten.unsqueeze.default", type, self=result, dim=dim)
    return result
