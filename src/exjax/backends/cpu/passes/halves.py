"""Keep a half model's activations in float32 between its layers, so that it is fused as a float32 model is.

A CPU computes an op on halves in float32 anyway, and rounds the result. Here that rounding is a pair of casts, which an
epilogue does in its registers. So every value is still the half that PyTorch makes it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value, is_tensor, map_args
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.native.gemm.epilogue import FORMULAS, HALVES

_FLOAT32 = np.dtype(np.float32)


def _is_half(value: Value) -> bool:
    return is_tensor(value) and value.tensor.dtype in HALVES


def _keeps_numbers(node: Node) -> bool:
    """Whether its numbers mean the same in float32. PyTorch rounds a term or a bound to a half, but no factor."""
    if not _is_half(node.output):
        return False
    is_scaling = op("aten.mul.Tensor", "aten.mul.Scalar", "aten.div.Tensor", "aten.div.Scalar").matches(node)
    numbers = [argument for argument in node.args.values() if isinstance(argument, int | float)]
    with np.errstate(over="ignore"):
        are_halves = all(float(node.output.tensor.dtype.type(float(number))) == number for number in numbers)
    return len(node.inputs) == len(node.tensors) and (is_scaling or are_halves)


_NARROWING = op(Trait.CAST, self=lambda value: value.tensor.dtype == _FLOAT32).where(lambda n: _is_half(n.output))
_WIDENING = op(Trait.CAST, self=_is_half).where(lambda node: node.output.tensor.dtype == _FLOAT32)
# These give only values that they were given, which need no rounding.
_MOVES = op(
    *(Trait.RESHAPE, Trait.PERMUTE, "aten.neg.default", "aten.cat.default", "aten.slice.Tensor", "aten.select.int"),
    *("aten.chunk.default", "aten.split.Tensor", "aten.split_with_sizes.default"),
)
_SERVED = (
    op(*FORMULAS).where(_keeps_numbers),
    op(Trait.ROW_NORM, eps=lambda eps: eps is not None),  # the default depends on the type
    op("aten.softmax.int", "aten._safe_softmax.default", dtype=None),
    op("aten._softmax.default", half_to_float=False),
    op(Trait.ATTENDS, "exjax.cached_attention"),
)


def widen_halves(program: Program, target: Target) -> Program:
    """It starts from each value that is rounded from float32, as a narrow layer's result is."""
    if not any(map(_NARROWING.matches, program.graph.nodes)):
        return program
    rules, moved = Rules(), dict[Value, Value]()

    def wide(b: Rewriter, value: Value) -> Value:
        return (moved.get(value) or b.cast_once(value, _FLOAT32)) if _is_half(value) else value

    @rules.on(_NARROWING)
    def narrow(b: Rewriter, node: Node) -> Value:
        return b.cast_once(node.args["self"], node.output.tensor.dtype)

    @rules.on(_WIDENING)
    def widen(b: Rewriter, node: Node) -> Value:
        return wide(b, node.args["self"])

    @rules.on(_MOVES, *_SERVED)
    def compute(b: Rewriter, node: Node) -> Sequence[Value] | None:
        if not _gains(b, node):
            return None
        # A cache is read as it is.
        cache = ("key", "value") if node.op == "exjax.cached_attention" else ()
        args = map_args(lambda value: wide(b, value), {k: v for k, v in node.args.items() if k not in cache})
        types = [value.tensor.with_dtype(_FLOAT32) for value in node.outputs]
        results = b.append(replace(node, args={**node.args, **args}, types=types)).outputs
        halves = [b.cast_once(result, node.outputs[0].tensor.dtype) for result in results]
        if _MOVES.matches(node):
            moved.update(zip(halves, results))
        return halves

    return rewrite(program, target, rules)


def _gains(b: Rewriter, node: Node) -> bool:
    """Whether the node works in one half type, on a value that has just been rounded to it."""
    if not node.outputs or not all(map(_is_half, node.outputs)) or node.has(Trait.CAST):
        return False
    floats = [
        value for value in node.tensors if value.tensor.is_floating or _MOVES.matches(node) or node.op in FORMULAS
    ]
    has_one_type = {value.tensor.dtype for value in floats} == {node.outputs[0].tensor.dtype}
    is_fresh = any(_NARROWING.matches(value, b) and not b.is_constant(value) for value in floats)
    return has_one_type and is_fresh and not b.target.may_be_overridden(node)
