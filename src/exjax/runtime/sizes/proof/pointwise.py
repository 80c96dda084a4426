"""Rules for ops that compute each element from those at its own position, which padding cannot change.

What matters is what they make of the padded places: `1 - mask` has ones there, and `x * mask` zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.runtime.sizes.proof.facts import READS_PADDING, Facts, Unproven, any_of, combined
from exjax.runtime.sizes.proof.intervals import (
    ANYTHING,
    EITHER,
    ONE,
    ZERO,
    Interval,
    at_most,
    choice,
    exactly,
    held_as,
    hull,
    monotone,
    truth,
)
from exjax.runtime.sizes.proof.step import Results, Rules, Step, by_op, entry_for, is_one_of
from exjax_ir.graph import Value
from exjax_ir.quantization import Quantization
from exjax_ir.shape.sizes import Expr
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

rules = Rules()


def _not(x: Interval) -> Interval:
    return ONE - truth(x)


def _equal(self: Interval, other: Interval) -> Interval:
    return at_most(self, other) * at_most(other, self)


def _either(self: Interval, other: Interval) -> Interval:
    return truth(truth(self) + truth(other))


def _on_bits(logical: Callable[..., Interval]) -> Callable[..., Interval]:
    """A bitwise op is the logical one on zeros and ones."""
    return lambda self, other: logical(self, other) if hull([self, other, EITHER]) == EITHER else ANYTHING


def _rising(function: Callable[[float], Any]) -> Callable[..., Interval]:
    return lambda self, **_: monotone(function, self)


def _clamp(self: Interval, min: Interval | None = None, max: Interval | None = None) -> Interval:
    raised = self if min is None else monotone(np.maximum, self, min)
    return raised if max is None else monotone(np.minimum, raised, max)


def _abs(self: Interval) -> Interval:
    ends = monotone(abs, self)
    return replace(ends, low=0) if self.includes(0) else ends


def _power(self: Interval, exponent: Interval) -> Interval:
    if not exponent.is_constant or exponent.low <= 0:
        return ANYTHING
    return monotone(lambda x: np.power(x, exponent.low), _abs(self) if exponent.low % 2 == 0 else self)


def _divide(self: Interval, other: Interval, rounding_mode: str | None = None) -> Interval:
    return ANYTHING if rounding_mode else self / other


def _scale_and_zero_point(
    quantization: Quantization, scales: Interval | None, zero_points: Interval | None, **_: Any
) -> tuple[Interval, Interval]:
    scale = exactly(quantization.scale) if scales is None else scales
    return scale, exactly(quantization.zero_point) if zero_points is None else zero_points


def _quantize(input: Interval, **args: Any) -> Interval:
    (scale, zero_point), limits = _scale_and_zero_point(**args), args["quantization"].limits
    return _clamp(monotone(np.round, input / scale) + zero_point, *map(exactly, limits))


def _dequantize(input: Interval, **args: Any) -> Interval:
    scale, zero_point = _scale_and_zero_point(**args)
    return (input - zero_point) * scale


_COMPARISONS = by_op(
    {
        "le less_equal": lambda self, other: at_most(self, other),
        "ge greater_equal": lambda self, other: at_most(other, self),
        "gt greater": lambda self, other: _not(at_most(self, other)),
        "lt less": lambda self, other: _not(at_most(other, self)),
        "eq": _equal,
        "ne not_equal": lambda self, other: _not(_equal(self, other)),
    }
)
# Each takes the op's arguments by name, with an interval for a tensor or a number.
_BOUNDS = _COMPARISONS | by_op(
    {
        "add": lambda self, other, alpha=ONE: self + other * alpha,
        "sub subtract": lambda self, other, alpha=ONE: self - other * alpha,
        "rsub": lambda self, other, alpha=ONE: other - self * alpha,
        "mul multiply": lambda self, other: self * other,
        "div divide true_divide": _divide,
        "neg negative": lambda self: -self,
        "abs absolute": _abs,
        "square": lambda self: _power(self, exactly(2)),
        "pow.Tensor_Scalar": _power,
        "clamp clip clamp_min clamp_max": _clamp,
        "maximum max.other": lambda self, other: _clamp(self, min=other),
        "minimum min.other": lambda self, other: _clamp(self, max=other),
        "hardtanh": lambda self, min_val, max_val: _clamp(self, min_val, max_val),
        "relu": lambda self: _clamp(self, ZERO),
        "relu6": lambda self: _clamp(self, ZERO, exactly(6)),
        "exp": _rising(np.exp),
        "log": _rising(np.log),
        "log1p": _rising(np.log1p),
        "sqrt": _rising(np.sqrt),
        "tanh": _rising(np.tanh),
        "sigmoid": _rising(lambda x: 1 / (1 + np.exp(-x))),
        "gelu silu mish elu selu celu leaky_relu hardswish sin erf expm1 sign round floor ceil trunc": (
            lambda self, **_: self if self.is_only(0) else ANYTHING
        ),
        "isinf": lambda self: _equal(_abs(self), exactly(math.inf)),
        "isneginf": lambda self: _equal(self, exactly(-math.inf)),
        "logical_not": lambda self: _not(self),
        "logical_and": lambda self, other: truth(self) * truth(other),
        "logical_or": _either,
        "logical_xor": lambda self, other: _not(_equal(truth(self), truth(other))),
        "bitwise_and __and__": lambda self, other: (
            ZERO if ZERO in (self, other) else _on_bits(Interval.__mul__)(self, other)
        ),
        "bitwise_or __or__": _on_bits(_either),
        "bitwise_xor __xor__": _on_bits(lambda self, other: _not(_equal(self, other))),
        "where": lambda condition, self, other: choice(condition, self, other),
        "masked_fill": lambda self, mask, value: choice(mask, value, self),
        "copy": lambda src, **_: src,
        "fill.Tensor": lambda self, value: value,
        "exjax::quantize": _quantize,
        "exjax::dequantize": _dequantize,
    }
)


@rules.on(Trait.POINTWISE, Trait.ELEMENTWISE, "polar complex real imag isclose")
def pointwise(step: Step) -> list[Facts]:
    if step.node.has(Trait.HOST) or not isinstance(step.node.types[0], TensorType):
        raise Unproven("reads all of its operand")
    operands = _operands(step)
    bounds = entry_for(step.node, _BOUNDS)
    if bounds is None:
        return [combined(list(operands.values()), lambda *_: ANYTHING)] * len(step.node.outputs)
    options = {name: argument for name, argument in step.args.items() if name not in operands}
    is_whole = step.node.output.tensor.dtype.kind in "iub"
    on_integers = is_whole and not any(value.tensor.is_floating for value in step.node.tensors)

    def compute(*intervals: Interval) -> Interval:
        result = bounds(**dict(zip(operands, intervals)), **options)
        # An integer without a bound is still not infinite, and so makes no NaN.
        return replace(result, nan=False) if on_integers and result != ANYTHING else result

    return [combined(list(operands.values()), compute)]


def _operands(step: Step) -> dict[str, Facts]:
    operands = {
        name: step.broadcast(argument, len(step.shape))
        for name, argument in step.args.items()
        if isinstance(argument, Value | Expr | int | float | complex)
    }
    if entry_for(step.node, _COMPARISONS) and step.node.tensors[0].tensor.is_floating:
        operands["other"] = _as_compared(step, operands["other"])
    return operands


def _as_compared(step: Step, other: Facts) -> Facts:
    """A number is rounded to the type of the tensor that it is compared with, and a tensor with no dims may be."""
    first, *rest = step.node.tensors
    if rest and rest[0].tensor.rank:
        return other
    rounded = other.mapped(lambda held: held_as(held, first.tensor.dtype))
    return combined([rounded, other], any_of) if rest else rounded


@rules.on("mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss poisson_nll_loss")
@rules.on("binary_cross_entropy binary_cross_entropy_with_logits")
def _unreduced_loss(step: Step) -> Results:
    if step.args["reduction"]:
        raise Unproven(READS_PADDING)
    return pointwise(step)


@rules.on("isin.Tensor_Tensor bucketize.Tensor")
def _search(step: Step) -> Facts:
    """Each element is looked for in all of a table."""
    elements, table = step.node.tensors
    step.require_unpadded(step.facts(table), range(table.tensor.rank))
    return step.facts(elements).mapped(lambda _: ANYTHING)


@rules.on("bitwise_not")
def _bitwise_not(step: Step) -> Facts:
    is_bool = step.node.output.tensor.dtype == np.bool_
    return step.facts(step.args["self"]).mapped(lambda held: _not(held) if is_bool else -held - ONE)


@rules.on("one_hot")
def _one_hot(step: Step) -> Facts:
    if step.args["num_classes"] == -1:
        raise Unproven("takes its number of classes from all of its operand")
    return step.facts(step.args["self"]).mapped(lambda _: EITHER)


@rules.on("tril triu")
def _triangle(step: Step) -> Facts:
    facts, rank = step.facts(step.args["self"]), len(step.shape)
    diagonal = step.facts(step.args["diagonal"])
    keeps_lower = is_one_of(step.node, "tril")

    def positions(dim: int) -> Facts:
        axis = facts.along(dim)
        if axis is None:
            return Facts.of((), Interval(0, step.shape[dim] - 1))
        return Facts.of([axis], lambda region: Interval(axis.real) if region else Interval(0, axis.real - 1))

    def compute(held: Interval, row: Interval, column: Interval, offset: Interval) -> Interval:
        edge = replace(row + offset, nan=False)
        return choice(at_most(column, edge) if keeps_lower else at_most(edge, column), held, ZERO)

    return combined([facts, positions(rank - 2), positions(rank - 1), diagonal], compute)
