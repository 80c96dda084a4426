"""Checking the sizes of a call against a program's symbols, ranges and guards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_ir.shape.dims import SymbolicDim
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Expr, may_hold, substitute, symbols_of
from exjax_ir.types import ScalarType, TensorType


def check_sizes(program: Program, given: Mapping[str, Any]) -> dict[str, int]:
    """`given` has the shape of each tensor input and the value of each integer one. Returns each symbol's value."""
    sizes = []
    for name, value in program.user_inputs.items():
        if isinstance(value.type, TensorType):
            pairs = enumerate(zip(value.type.shape, given[name]))
            sizes += [(f"dim {dim} of `{name}`", expected, actual) for dim, (expected, actual) in pairs]
        elif isinstance(value.type, ScalarType) and value.type.kind == "int" and value.type.expr is not None:
            sizes.append((f"`{name}`", value.type.expr, given[name]))
    solver = _Solver(program)
    # Bare symbols first, since derived sizes follow from them.
    for place, expected, actual in sorted(sizes, key=lambda size: isinstance(size[1], Expr) and not size[1].name):
        if isinstance(actual, int):  # not so under jax.export
            solver.bind(place, expected, actual)
    solver.check_guards()
    return solver.values


class _Solver:
    def __init__(self, program: Program) -> None:
        self.manager = SymbolicDimManager.of(program)
        self.guards = self.manager.guards()
        self.values: dict[str, int] = {}
        self.places: dict[str, str] = {}

    def bind(self, place: str, expected: Any, actual: int) -> None:
        problem = f"{place} is {actual}, but must"
        unknown = symbols_of(expected) - self.values.keys()
        if not unknown and substitute(expected, self.values) != actual:
            if isinstance(expected, Expr) and expected.name:
                raise InputError(f"{problem} equal {self.places[expected.name]}, {self.values[expected.name]}")
            raise InputError(f"{problem} be {expected}{self._where(expected)}")
        if len(unknown) == 1:
            (name,) = unknown

            def size_at(value: float) -> Any:
                return substitute(expected, {**self.values, name: value})

            # Exports derive a size from a symbol only as a·n + b.
            value = (actual - size_at(0)) // (size_at(1) - size_at(0) or 1)
            if size_at(value) != actual:
                raise InputError(f"{problem} be {expected} for a whole number {name}")
            dim = self.manager.named(name)
            if not dim.merge(SymbolicDim(place, value)):
                bound = f"at least {size_at(dim.lower)}" if value < dim.lower else f"at most {size_at(dim.upper)}"
                raise InputError(f"{problem} be {bound}")
            self.values[name] = value
            self.places[name] = place if expected.name else f"found from {place}"

    def check_guards(self) -> None:
        for guard in self.guards:
            if not may_hold(guard, self.values):
                raise InputError(f"the export requires {guard}{self._where(guard)}")

    def _where(self, size: Any) -> str:
        known = [
            f"{name} is {self.places[name]}, {self.values[name]}" for name in sorted(symbols_of(size) & {*self.values})
        ]
        return f", where {' and '.join(known)}" if known else ""
