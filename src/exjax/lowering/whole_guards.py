"""Guards on floats, such as `trunc(0.5 * float(n)) > 1`, as the guards on integers that JAX can check."""

import functools
from fractions import Fraction
from typing import Any, NamedTuple

from exjax_ir.shape.sizes import FUNCTIONS, Expr, call, may_hold, symbol, symbols_of

# A float with a longer fraction, such as 0.7, makes a product round.
_LARGEST_DENOMINATOR = 2**10
_LARGEST_TRIED_SIZE = 2**14
_ROUNDINGS = ("floor", "ceil", "trunc")
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


class _Ratio(NamedTuple):
    """The denominator is positive."""

    numerator: Any
    denominator: Any = 1


def in_integers(size: Any) -> Any:
    """The expression, with each rounding and comparison of floats rewritten where that gives the same in every case."""
    if not isinstance(size, Expr) or size.name:
        return size
    operands = tuple(map(in_integers, size.args))
    ratios = [ratio for ratio in map(_quotient, operands) if ratio is not None]
    if size.op in _ROUNDINGS and not ratios:
        ratios = _scaled(operands[0], size.op)
    match size.op, ratios if len(ratios) == len(operands) else None:
        case "floor", [(top, bottom)]:
            return call("//", top, bottom)
        case "ceil", [(top, bottom)]:
            return call("//", top + bottom - 1, bottom)
        case "trunc", [(top, bottom)] if _is_positive(top):
            return call("//", top, bottom)
        case "trunc", [(top, bottom)]:
            return call("//", call("max", top, 0), bottom) - call("//", call("max", top * -1, 0), bottom)
        case op, [left, right] if op in _COMPARISONS:
            return Expr(op, (left.numerator * right.denominator, right.numerator * left.denominator))
    return Expr(size.op, operands)


def has_floats(size: Any) -> bool:
    return any(map(has_floats, size.args)) if isinstance(size, Expr) else isinstance(size, float)


def as_range(condition: Expr) -> Expr | None:
    """For a condition on one size: the range of those that it allows, if they form one. Only so many are tried."""
    name, *others = symbols_of(condition)
    allowed = (
        [] if others else [size for size in range(1, _LARGEST_TRIED_SIZE + 1) if may_hold(condition, {name: size})]
    )
    if not allowed or len(allowed) != allowed[-1] - allowed[0] + 1:
        return None
    return Expr("and", (Expr(">=", (symbol(name), allowed[0])), Expr("<=", (symbol(name), allowed[-1]))))


def _scaled(size: Any, rounding: str) -> list[_Ratio]:
    """A size times a factor such as 0.3, if that is rounded just as the size times 3/10 is."""
    match size:
        case Expr("*", (float() as factor, operand) | (operand, float() as factor)):
            whole, ratio = _exact(operand), _as_ratio(factor, rounding)
            if whole is not None and ratio is not None:
                return [_Ratio(whole.numerator * ratio.numerator, whole.denominator * ratio.denominator)]
    return []


@functools.lru_cache(maxsize=256)
def _as_ratio(factor: float, rounding: str) -> Fraction | None:
    """The two can differ only where the product is whole: 90 times 0.7 is a little below 63."""
    ratio, rounded = Fraction(factor).limit_denominator(), FUNCTIONS[rounding]
    multiples = range(0, _LARGEST_TRIED_SIZE * ratio.denominator, ratio.denominator)
    return (
        ratio
        if all(rounded(size * factor) == size // ratio.denominator * ratio.numerator for size in multiples)
        else None
    )


def _quotient(size: Any) -> _Ratio | None:
    """A division may round, but as the last step it never passes an integer or another small ratio."""
    if not isinstance(size, Expr) or size.op != "/":
        return _exact(size)
    dividend, divisor = map(_exact, size.args)
    if dividend is None or divisor is None or not _is_positive(divisor.numerator):
        return None
    return _Ratio(dividend.numerator * divisor.denominator, dividend.denominator * divisor.numerator)


def _exact(size: Any) -> _Ratio | None:
    """The value of an expression that floats compute without rounding."""
    match size:
        case bool():
            return None
        case int() | Expr("symbol" | "//" | "%" | "max" | "min" | "**"):
            return _Ratio(size)
        case float() if (size * _LARGEST_DENOMINATOR).is_integer():
            return _Ratio(*size.as_integer_ratio())
        case Expr("float", (operand,)):
            return _exact(operand)
        case Expr("+" | "-" | "*" as op, (first, *rest)):
            left, right = _exact(first), _exact(Expr(op, tuple(rest)) if len(rest) > 1 else rest[0])
            if left is None or right is None:
                return None
            denominator = left.denominator * right.denominator
            if op == "*":
                return _Ratio(left.numerator * right.numerator, denominator)
            return _Ratio(call(op, left.numerator * right.denominator, right.numerator * left.denominator), denominator)
    return None


def _is_positive(size: Any) -> bool:
    if isinstance(size, Expr):
        return bool(size.name) or (size.op in ("+", "*") and all(map(_is_positive, size.args)))
    return size > 0
