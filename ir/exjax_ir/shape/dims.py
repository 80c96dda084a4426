"""Symbolic dims, their products, and the table that holds them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from exjax_ir.errors import SpecViolationError
from exjax_ir.shape.sizes import Size, symbol

TIES = "tie_product_equal"

# Each fact about a dim, and the test that a value must pass for the fact to be true.
_FACTS = {
    "known_non_negative": lambda value: value >= 0,
    "known_negative_one": lambda value: value == -1,
    "known_not_one": lambda value: value != 1,
    "known_not_zero": lambda value: value != 0,
}


@dataclass(eq=False)
class SymbolicDim:
    """A size, dynamic while `value` is `None`. Any field may be set, unchecked: only `merge` checks."""

    name: str
    value: int | None = None
    known_non_negative: bool = False
    known_negative_one: bool = False
    known_not_one: bool = False
    known_not_zero: bool = False
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def is_dynamic(self) -> bool:
        return self.value is None

    @property
    def size(self) -> Size:
        return symbol(self.name) if self.value is None else self.value

    def merge(self, other: SymbolicDim) -> bool:
        """Learn all that is known of `other`. If that is a contradiction, return False and change nothing."""
        values = {dim.value for dim in (self, other) if dim.value is not None}
        facts = {fact for fact in _FACTS if getattr(self, fact) or getattr(other, fact)}
        lower, upper = max(self.lower, other.lower), min(self.upper, other.upper)
        implied = values | ({-1} if "known_negative_one" in facts else set())
        if len(implied) > 1 or lower > upper:
            return False
        if not all(lower <= value <= upper and all(_FACTS[fact](value) for fact in facts) for value in implied):
            return False
        self.value, self.lower, self.upper = next(iter(values), None), lower, upper
        for fact in facts:
            setattr(self, fact, True)
        return True


@dataclass(eq=False)
class SymbolicDimProduct:
    symbols: list[SymbolicDim] = field(default_factory=list)
    factor: int = 1

    @property
    def is_empty(self) -> bool:
        return not self.symbols and self.factor == 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SymbolicDimProduct):
            return NotImplemented
        return self.factor == other.factor and Counter(self.symbols) == Counter(other.symbols)


class SymbolTable:
    """Dims by name, and under `tie_product_equal` the list of ties. It is an analysis of `owner`, not a part of it."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self._entries: dict[str, Any] = {}

    def insert(self, entry: Any) -> str:
        """Add a `SymbolicDim` or a `shape.tie_product_equal` node, and return the name that finds it."""
        if not isinstance(entry, SymbolicDim):
            self._entries.setdefault(TIES, []).append(entry)
            return TIES
        if self._entries.setdefault(entry.name, entry) is not entry:
            raise SpecViolationError(f"the symbol {entry.name!r} is defined twice")
        return entry.name

    def lookup(self, name: str) -> Any:
        return self._entries.get(name)
