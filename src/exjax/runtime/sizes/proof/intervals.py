"""Bounds on the elements of a part of a tensor, and their arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_ir.shape.sizes import Expr, call


@dataclass(frozen=True)
class Interval:
    """Each element lies from `low` to `high`, or is NaN if `nan`. A position's bound may be an expression of sizes."""

    low: Any = -math.inf
    high: Any = math.inf
    nan: bool = False

    @property
    def numeric(self) -> Interval:
        """With no expression for a bound."""
        low = -math.inf if isinstance(self.low, Expr) else self.low
        high = math.inf if isinstance(self.high, Expr) else self.high
        return Interval(low, high, self.nan)

    @property
    def is_constant(self) -> bool:
        return self.low == self.high and not isinstance(self.low, Expr)

    def is_only(self, number: float) -> bool:
        return self.low == number == self.high

    def __neg__(self) -> Interval:
        return Interval(self.high * -1, self.low * -1, self.nan)

    def __add__(self, other: Interval) -> Interval:
        a, b = self.numeric, other.numeric
        may_cancel = (a.low, b.high) == (-math.inf, math.inf) or (b.low, a.high) == (-math.inf, math.inf)
        if may_cancel and a.is_constant and b.is_constant:
            return ANYTHING
        if infinite := [term for term in (a, b) if term.is_constant and not term.is_finite]:
            return replace(infinite[0], nan=a.nan or b.nan or may_cancel)
        low = _upper_sum(self.low * -1, other.low * -1) * -1
        return Interval(low, _upper_sum(self.high, other.high), self.nan or other.nan or may_cancel)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        if self == ONE or other == ONE:
            return other if self == ONE else self
        a, b = self.numeric, other.numeric
        may_be_nan = (a.includes(0) and not b.is_finite) or (b.includes(0) and not a.is_finite)
        if may_be_nan and a.is_constant and b.is_constant:
            return ANYTHING
        corners = [x * y if x and y else 0 for x, y in itertools.product((a.low, a.high), (b.low, b.high))]
        return Interval(min(corners), max(corners), a.nan or b.nan or may_be_nan)

    def __truediv__(self, other: Interval) -> Interval:
        if other.numeric.includes(0):
            return replace(ZERO, nan=True) if self.is_only(0) and not other.is_constant else ANYTHING
        return monotone(np.divide, self, other)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.numeric.low) and math.isfinite(self.numeric.high)

    def includes(self, number: float) -> bool:
        return bool(self.numeric.low <= number <= self.numeric.high)


ANYTHING, ZERO, ONE, EITHER = Interval(nan=True), Interval(0, 0), Interval(1, 1), Interval(0, 1)


def exactly(number: Any) -> Interval:
    if isinstance(number, complex) or (isinstance(number, float) and math.isnan(number)):
        return ANYTHING
    number = int(number) if isinstance(number, bool) else number
    return Interval(number, number)


def of_array(array: Any) -> Interval:
    array = np.asarray(array)
    if array.dtype.kind == "c" or not array.size:
        return ANYTHING
    array = array if array.dtype.kind in "biu" else array.astype(np.float64)
    return hull([exactly(array.min().item()), exactly(array.max().item())])


def hull(intervals: Iterable[Interval]) -> Interval:
    distinct = set(intervals)
    if len(distinct) == 1:
        return distinct.pop()
    parts = [interval.numeric for interval in distinct]
    return Interval(min(p.low for p in parts), max(p.high for p in parts), any(p.nan for p in parts))


def monotone(function: Callable[..., Any], *operands: Interval) -> Interval:
    """For a function that only rises or only falls with each operand."""
    ends = [(float(operand.numeric.low), float(operand.numeric.high)) for operand in operands]
    with np.errstate(all="ignore"):
        result = hull(exactly(float(function(*corner))) for corner in itertools.product(*ends))
    return replace(result, nan=result.nan or any(operand.nan for operand in operands))


def truth(interval: Interval) -> Interval:
    """Of a conversion to bool, which makes NaN true."""
    if not interval.includes(0):
        return ONE
    return ZERO if interval == ZERO else EITHER


def at_most(a: Interval, b: Interval) -> Interval:
    """Of `a <= b`."""
    if a.nan or b.nan:
        return EITHER
    if _gap(a.high, b.low) >= 0:
        return ONE
    return ZERO if _gap(b.high, a.low) > 0 else EITHER


def choice(condition: Interval, then: Interval, otherwise: Interval) -> Interval:
    condition = truth(condition)
    return then if condition == ONE else otherwise if condition == ZERO else hull([then, otherwise])


def held_as(interval: Interval, dtype: np.dtype) -> Interval:
    """Once the elements have been rounded to this type."""
    if dtype.kind == "b":
        return truth(interval)
    if dtype.kind == "c":
        return ANYTHING
    if dtype.kind in "iu":
        return _as_integers(interval, dtype)
    bounds = interval if dtype.itemsize >= 4 else interval.numeric
    with np.errstate(all="ignore"):
        low, high = (
            end if isinstance(end, Expr) else float(np.array(float(end)).astype(dtype))
            for end in (bounds.low, bounds.high)
        )
    # Some types of one byte have no infinity, and give NaN in its place.
    return ANYTHING if low != low or high != high else Interval(low, high, interval.nan)


def _as_integers(interval: Interval, dtype: np.dtype) -> Interval:
    limits, numeric = np.iinfo(dtype), interval.numeric
    is_wide = dtype.kind == "i" and dtype.itemsize >= 4
    # Positions have no upper bound but fit a wide type, so there an infinite bound stands for the type's own.
    ends = [end for end in (numeric.low, numeric.high) if math.isfinite(end) or not is_wide or numeric.is_constant]
    if interval.nan or not all(limits.min <= end <= limits.max for end in ends):
        return Interval() if is_wide else Interval(limits.min, limits.max)
    low, high = (
        end if isinstance(end, Expr) or math.isinf(end) else math.trunc(end) for end in (interval.low, interval.high)
    )
    return Interval(low, high)


def _upper_sum(a: Any, b: Any) -> Any:
    """An upper bound of a sum, from those of its terms."""
    if isinstance(a, Expr) or isinstance(b, Expr):
        if all(isinstance(term, Expr) or float(term).is_integer() for term in (a, b)):
            return call("+", *(term if isinstance(term, Expr) else int(term) for term in (a, b)))
        a, b = (math.inf if isinstance(term, Expr) else term for term in (a, b))
    return a + b


def _gap(a: Any, b: Any) -> float:
    """How far `b` surely is above `a`."""
    if a == b:
        return 0
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return b - a
    most = _upper_sum(a, b * -1)
    return -math.inf if isinstance(most, Expr) else -most
