"""Sizes that are only known at call time: expressions over named symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_EXPONENT_BITS = 4096


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > MAX_EXPONENT_BITS:
        raise OverflowError(f"{base} ** {exponent} is too large")
    return base**exponent


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "-": operator.sub,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *facts: all(facts),
    "or": lambda *facts: any(facts),
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
    "max": max,
    "min": min,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sqrt": math.sqrt,
    "float": float,
}


@dataclass(frozen=True, slots=True)
class Expr:
    """One of `FUNCTIONS` applied to numbers and expressions, or a symbol: `Expr("symbol", (name,))`."""

    op: str
    args: tuple[Any, ...]

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is a bare symbol."""
        return self.args[0] if self.op == "symbol" else None

    def __add__(self, other: Size) -> Expr:
        return Expr("+", (self, other))

    def __sub__(self, other: Size) -> Expr:
        return Expr("-", (self, other))

    def __mul__(self, other: Size) -> Expr:
        return self if other == 1 else Expr("*", (other, self))

    def __floordiv__(self, other: Size) -> Expr:
        return self if other == 1 else Expr("//", (self, other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        if self.op == "symbol":
            return self.args[0]
        if not self._infix:
            return f"{self.op}({', '.join(map(str, self.args))})"
        return f" {self.op} ".join(f"({a})" if isinstance(a, Expr) and a._infix else str(a) for a in self.args)

    @property
    def _infix(self) -> bool:
        return not self.op.isalpha() or self.op in ("and", "or")


Size = int | Expr


def symbol(name: str) -> Expr:
    return Expr("symbol", (name,))


def symbols_of(size: Any) -> set[str]:
    if not isinstance(size, Expr):
        return set()
    return {size.name} if size.name else set().union(*map(symbols_of, size.args))


def substitute(size: Any, values: Mapping[str, Any]) -> Any:
    """Put in the known symbols, and compute what can then be computed."""
    if not isinstance(size, Expr):
        return size
    if size.name:
        return values.get(size.name, size)
    args = tuple(substitute(arg, values) for arg in size.args)
    return Expr(size.op, args) if any(isinstance(arg, Expr) for arg in args) else FUNCTIONS[size.op](*args)
