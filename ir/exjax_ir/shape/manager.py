"""What is known of a program's sizes: their ranges, which are equal, and the conditions that they meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Node, Value
from exjax_ir.limits import MAX_RANK
from exjax_ir.program import Program, ShapeConstraints
from exjax_ir.shape import nodes
from exjax_ir.shape.dims import TIES, SymbolicDim, SymbolicDimProduct, SymbolTable
from exjax_ir.shape.sizes import Expr, Size, call, factors, quotient, substitute, symbol, symbols_of


class SymbolicDimManager:
    def __init__(self, owner: object = None) -> None:
        self.table = SymbolTable(owner)
        self._parents: dict[SymbolicDim, SymbolicDim] = {}
        self._bounded: list[SymbolicDim] = []
        self._guards: list[Expr] = []
        self._fresh_names = (f"S{number}" for number in itertools.count())

    @classmethod
    def of(cls, program: Program) -> SymbolicDimManager:
        manager = cls(program)
        for name, (lower, upper) in program.constraints.ranges.items():
            manager.bound(manager.named(name), lower, upper)
        for guard in program.constraints.guards:
            manager.require(guard)
        return manager

    def new_dim(self) -> SymbolicDim:
        return self.named(next(name for name in self._fresh_names if self.table.lookup(name) is None))

    def named(self, name: str, value: int | None = None) -> SymbolicDim:
        """The dim of this name, made if it is new."""
        return self.table.lookup(name) or self.table.lookup(self.table.insert(SymbolicDim(name, value)))

    def constant(self, value: int) -> SymbolicDim:
        return self.named(f"C{value}", value)

    def dims_for(self, shape: Iterable[Size | None] | Value) -> list[SymbolicDim]:
        """A dim for each size; `None`, or an expression that is not a bare symbol, gets a new one."""
        sizes = shape.tensor.shape if isinstance(shape, Value) else shape
        return [
            self.constant(size)
            if isinstance(size, int)
            else self.named(size.name)
            if size and size.name
            else self.new_dim()
            for size in sizes
        ]

    def root(self, dim: SymbolicDim) -> SymbolicDim:
        while dim in self._parents:
            dim = self._parents[dim]
        return dim

    def map_equal(self, first: SymbolicDim, second: SymbolicDim) -> bool:
        """Make two dims one, with the root of `first`. Returns False, and changes nothing, if they cannot be equal."""
        first, second = self.root(first), self.root(second)
        if first is not second:
            if not first.merge(second):
                return False
            self._parents[second] = first
        return True

    def is_equal(self, first: SymbolicDim, second: SymbolicDim) -> bool:
        return self.product([first]) == self.product([second])

    def product(self, dims: Iterable[SymbolicDim]) -> SymbolicDimProduct:
        """The product of the dims' roots, with known values gathered in its factor."""
        product = SymbolicDimProduct()
        for root in map(self.root, dims):
            if root.value is None:
                product.symbols.append(root)
            else:
                product.factor *= root.value
        return product

    def tie(self, lhs: Sequence[SymbolicDim], rhs: Sequence[SymbolicDim]) -> Node:
        """Record that two products are equal."""
        node = nodes.tie_product_equal(len(lhs), len(rhs), [nodes.dim(dim.name).output for dim in (*lhs, *rhs)])
        self.table.insert(node)
        return node

    def sides(self, tie: Node) -> tuple[SymbolicDimProduct, SymbolicDimProduct]:
        lhs, rhs = (self.product(self.named(value.name) for value in tie.args[side]) for side in ("lhs", "rhs"))
        return lhs, rhs

    def is_product_equal(self, lhs: SymbolicDimProduct, rhs: SymbolicDimProduct) -> bool:
        ties = [self.sides(tie) for tie in self.table.lookup(TIES) or ()]
        return lhs == rhs or (lhs, rhs) in ties or (rhs, lhs) in ties

    def bound(self, dim: SymbolicDim, lower: int | None, upper: int | None) -> None:
        """As in PyTorch, a lower bound of 2 or less is not enforced: its tracing assumes 2, yet a batch of 1 runs."""
        dim.lower = lower if lower is not None and lower > 2 else -math.inf
        dim.upper = math.inf if upper is None else upper
        self._bounded.append(dim)

    def require(self, condition: Any) -> None:
        """Record a condition that every call must meet, unless a range says as much."""
        match condition:
            case Expr("<=", (Expr("symbol", (name,)), int() as upper)) if self.named(name).upper <= upper:
                pass
            case Expr("==", (a, b)) if (lhs := self._dims(a)) and (rhs := self._dims(b)):
                self.tie(lhs, rhs)
            case Expr():
                self._guards.append(condition)

    def bounds(self) -> list[Expr]:
        """The ranges, as conditions."""
        ends = ((op, dim.name, end) for dim in self._bounded for op, end in ((">=", dim.lower), ("<=", dim.upper)))
        return [call(op, symbol(name), end) for op, name, end in ends if isinstance(end, int)]

    def guards(self) -> list[Expr]:
        """All that is required beyond the ranges."""

        def side(dims: Sequence[Value]) -> Size:
            return math.prod(self.named(dim.name).size for dim in dims)

        ties = (Expr("==", tuple(map(side, tie.args.values()))) for tie in self.table.lookup(TIES) or ())
        return list(dict.fromkeys([*ties, *self._guards]))

    def constraints(self) -> ShapeConstraints:
        """What a call can be checked against: the bounded dims that still vary, and the guards on them alone.

        Dims that have been made equal go by the name of their root.
        """
        roots = map(self.root, self._bounded)
        ranges = {dim.name: (_finite(dim.lower), _finite(dim.upper)) for dim in roots if dim.is_dynamic}
        guards = (guard for guard in map(self.simplify, self.guards()) if set() < symbols_of(guard) <= ranges.keys())
        return ShapeConstraints(ranges, tuple(guards))

    def simplify(self, size: Any) -> Any:
        """`size` with what is known of its symbols put in."""
        return substitute(size, {name: self.root(self.named(name)).size for name in symbols_of(size)})

    def resolve_reshape(self, shape: Sequence[Size], target: Sequence[Size | None]) -> tuple[Size, ...] | None:
        """`target` with its -1 worked out; `None` where sizes are more than products, and so cannot be compared."""
        sizes = [size for size in target if size is not None]
        have, want = ([self.simplify(size) for size in side if size != -1] for side in (shape, sizes))
        if len(sizes) < len(target):
            return None
        if sizes.count(-1) == 1 and (rest := quotient(have, want)) is not None:
            return tuple(rest if size == -1 else size for size in sizes)
        total, known = (self.product(dims) if (dims := self._dims(*side)) else None for side in (have, want))
        if total is None or known is None:
            return None
        if -1 not in sizes and self.is_product_equal(total, known):
            return tuple(sizes)
        if sizes.count(-1) != 1 or not known.factor or factors(want)[1] - factors(have)[1]:
            raise SpecViolationError(f"{tuple(shape)} cannot be reshaped to {tuple(target)}")
        return None

    def _dims(self, *sizes: Any) -> list[SymbolicDim] | None:
        """The dims whose product is that of `sizes`, if there are such."""
        number, powers = factors(sizes)
        if powers.total() > MAX_RANK or not all(isinstance(base, Expr) and base.name for base in powers):
            return None
        return self.dims_for([number, *powers.elements()])


def _finite(end: float) -> int | None:
    return end if isinstance(end, int) else None
