"""What is known of a mask: a condition on a score's place, and the two values that the mask has on its two sides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from exjax.passes.attention.elements import KEY, QUERY, Element
from exjax_ir.shape.sizes import Expr, Size, call


@dataclass(frozen=True)
class Condition:
    """It holds where `-left <= key - query <= right`, the two segments are equal, and each flag has its value."""

    left: int | None = None
    right: int | None = None
    segments: tuple[Element, Element] | None = None
    flags: tuple[tuple[Element, bool], ...] = ()

    @property
    def is_structured(self) -> bool:
        """Whether it has more than flags."""
        return self != Condition(flags=self.flags)

    def both(self, other: Condition) -> Condition | None:
        if self.segments and other.segments and self.segments != other.segments:
            return None
        left, right = (
            min((bound for bound in bounds if bound is not None), default=None)
            for bounds in [(self.left, other.left), (self.right, other.right)]
        )
        return Condition(left, right, self.segments or other.segments, tuple(dict.fromkeys(self.flags + other.flags)))

    def opposite(self) -> Condition | None:
        """Only a condition of one part has one."""
        match self:
            case Condition(int() as left, None, None, ()):
                return Condition(right=-left - 1)
            case Condition(None, int() as right, None, ()):
                return Condition(left=-right - 1)
            case Condition(None, None, None, [(element, flag)]):
                return Condition(flags=((element, not flag),))
        return None


ALWAYS = Condition()


class Choice(NamedTuple):
    condition: Condition
    then: Any = True
    otherwise: Any = False

    def where(self, wanted: Any) -> Condition | None:
        """The condition under which it has this one of its values."""
        return self.condition if self.then == wanted else self.condition.opposite()


# A constant, an integer that is a formula in the score's place, one of two constants, or None for anything else.
Known = bool | int | float | Expr | Choice | None


def flag(element: Element) -> Choice:
    """For a bool of which nothing is known."""
    return Choice(Condition(flags=((element, True),)))


def apply(function: Callable[..., Any], operands: Mapping[str, Known]) -> Known:
    """A function of constants and choices. With two conditions, it is a choice if one of the four cases stands out."""
    conditions = list(dict.fromkeys(x.condition for x in operands.values() if isinstance(x, Choice)))
    if len(conditions) > 2 or any(x is None or isinstance(x, Expr) for x in operands.values()):
        return None

    def result(case: tuple[bool, ...]) -> Any:
        holds = dict(zip(conditions, case))
        chosen = {k: (x.then if holds[x.condition] else x.otherwise) for k, x in operands.items() if type(x) is Choice}
        return function(**{**operands, **chosen})

    table = {case: result(case) for case in itertools.product([True, False], repeat=len(conditions))}
    if len(values := set(table.values())) == 1:
        return values.pop()
    for case, value in table.items():
        if len(others := {table[other] for other in table if other != case}) == 1:
            first, *second = (c if holds else c.opposite() for c, holds in zip(conditions, case))
            condition = first and (second[0] and first.both(second[0]) if second else first)
            return Choice(condition, value, others.pop()) if condition else None
    return None


def at_most(low: Size, high: Size) -> Known:
    """`low <= high`, for formulas."""
    if isinstance(low, Expr) and low.op == "abs":
        inner = low.args[0]
        return apply(lambda a, b: a and b, {"a": at_most(inner, high), "b": at_most(call("-", 0, inner), high)})
    if isinstance(high, Expr) and high.op == "abs":
        return apply(lambda a: not a, {"a": at_most(high, call("-", low, 1))})
    room = call("-", high, low)
    if isinstance(room, int):
        return room >= 0
    if isinstance(right := room + (KEY - QUERY), int):
        return Choice(Condition(right=right))
    if isinstance(left := room + (QUERY - KEY), int):
        return Choice(Condition(left=left))
    return True if any(isinstance(rest := room - axis, int) and rest >= 0 for axis in (QUERY, KEY)) else None
