"""Sizes that are only known at call time: expressions over named symbols, and their algebra.

`call` builds them in a normal form, a sum of products, so that `2 * (n + 1)` and `n + 2 + n` are equal. Sums are never
multiplied by each other, since that can take exponential time.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

MAX_EXPONENT_BITS = 4096
_MAX_SIMPLIFIED_LENGTH = 500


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
_ROUNDINGS = ("floor", "ceil", "trunc")
_KEEP_WHOLE = ("+", "-", "*", "//", "%", "max", "min", "abs")


@dataclass(frozen=True, eq=False)
class Expr:
    """One of `FUNCTIONS` applied to numbers and expressions, or a symbol: `Expr("symbol", (name,))`."""

    op: str
    args: tuple[Any, ...]

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is a bare symbol."""
        return self.args[0] if self.op == "symbol" else None

    def __add__(self, other: Size) -> Size:
        return call("+", self, other)

    def __sub__(self, other: Size) -> Size:
        return call("-", self, other)

    def __mul__(self, other: Size) -> Size:
        return call("*", other, self)

    def __floordiv__(self, other: Size) -> Size:
        return call("//", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and (self.op, self._text) == (other.op, other._text)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.op == "symbol":
            return self.args[0]
        if not self._infix:
            return f"{self.op}({', '.join(map(str, self.args))})"
        return f" {self.op} ".join(f"({a})" if isinstance(a, Expr) and a._infix else str(a) for a in self.args)

    @property
    def _infix(self) -> bool:
        return not self.op.isalpha() or self.op in ("and", "or")


Size = int | Expr
# Each factor of a product, with its exponent.
_Powers = frozenset[tuple[Expr, int]]


def symbol(name: str) -> Expr:
    return Expr("symbol", (name,))


def call(op: str, *args: Any) -> Any:
    """One of `FUNCTIONS` applied to `args`, and simplified."""
    if not any(isinstance(arg, Expr) for arg in args):
        return FUNCTIONS[op](*args)
    size = Expr(op, args)
    if not all(map(_is_simple, args)):
        return size
    match op, args:
        case "+" | "-", _:
            return _sum(_terms(size))
        case "*", _:
            return _sum(_terms(_product(*factors(args))))
        case "//", (dividend, divisor) if (exact := quotient([dividend], [divisor])) is not None:
            return exact
        case "==" | "!=" | "<" | "<=" | ">" | ">=", (a, b) if isinstance(difference := call("-", a, b), int):
            return FUNCTIONS[op](difference, 0)
    return size


def symbols_of(size: Any) -> set[str]:
    if not isinstance(size, Expr):
        return set()
    return {size.name} if size.name else set().union(*map(symbols_of, size.args))


def substitute(size: Any, values: Mapping[str, Any]) -> Any:
    """Put in the known symbols, and compute what can then be computed."""
    if not isinstance(size, Expr):
        return size
    return values.get(size.name, size) if size.name else call(size.op, *(substitute(a, values) for a in size.args))


def may_hold(condition: Any, values: Mapping[str, Any]) -> bool:
    """False if the known symbols break the condition, as they do where it cannot be computed from them."""
    try:
        return bool(substitute(condition, values))
    except (ArithmeticError, TypeError, ValueError):
        return False


def factors(sizes: Iterable[Any]) -> tuple[int, Counter[Expr]]:
    """The product of `sizes`, as a number and the exponent of each other factor."""
    number, powers = 1, Counter[Expr]()
    for size in sizes:
        terms = _terms(size) if _is_simple(size) else {frozenset([(size, 1)]): 1}
        if len(terms) == 1:
            ((own, common),) = terms.items()
        elif common := math.gcd(*terms.values()):
            own = frozenset([(_sum({term: count // common for term, count in terms.items()}), 1)])
        else:
            return 0, Counter()
        number *= common
        powers.update(dict(own))
    return number, powers


def quotient(dividend: Iterable[Size], divisor: Iterable[Size]) -> Size | None:
    """One product divided by another, if that leaves no remainder whatever the symbols are."""
    (number, powers), (by, by_powers) = factors(dividend), factors(divisor)
    if not by or number % by or by_powers - powers:
        return None
    return _sum(_terms(_product(number // by, powers - by_powers)))


def _is_simple(size: Any) -> bool:
    """Whether it may be rearranged: floats round differently then, and long expressions would take too long."""
    return type(size) is int or (
        isinstance(size, Expr) and len(str(size)) <= _MAX_SIMPLIFIED_LENGTH and _is_whole(size)
    )


def _is_whole(size: Any) -> bool:
    match size:
        case Expr("**", (base, int() as exponent)):
            return exponent > 0 and _is_whole(base)
        case Expr(op, args):
            return op in ("symbol", *_ROUNDINGS) or (op in _KEEP_WHOLE and all(map(_is_whole, args)))
    return type(size) is int


def _terms(size: Any) -> dict[_Powers, int]:
    """How many times each product occurs in a sum."""
    terms = Counter[_Powers]()
    match size:
        case int():
            terms[frozenset()] = size
        case Expr("+", args):
            for arg in args:
                terms.update(_terms(arg))
        case Expr("-", (a, b)):
            terms.update(_terms(a))
            terms.subtract(_terms(b))
        case Expr("*", (int() as number, other)):
            terms.update({term: number * count for term, count in _terms(other).items()})
        case Expr("*", args):
            number, powers = factors(args)
            terms[frozenset(powers.items())] = number
        case Expr("**", (Expr() as base, int() as exponent)) if exponent > 0:
            terms[frozenset([(base, exponent)])] = 1
        case _:
            terms[frozenset([(size, 1)])] = 1
    return {term: count for term, count in terms.items() if count}


def _product(number: int, powers: Mapping[Expr, int]) -> Size:
    rest = sorted((base if power == 1 else Expr("**", (base, power)) for base, power in powers.items()), key=str)
    return _joined("*", rest if number == 1 else [number, *rest])


def _sum(terms: Mapping[_Powers, int]) -> Any:
    ordered = sorted(terms, key=lambda term: (not term, sorted(map(str, term))))
    added = [_product(terms[term], dict(term)) for term in ordered if terms[term] > 0]
    taken = [_product(terms[term] * (-1 if added else 1), dict(term)) for term in ordered if terms[term] < 0]
    return Expr("-", (_joined("+", added), _joined("+", taken))) if added and taken else _joined("+", added + taken)


def _joined(op: str, args: list[Any]) -> Size:
    return Expr(op, tuple(args)) if len(args) > 1 else args[0] if args else FUNCTIONS[op]()
