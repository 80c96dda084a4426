"""Which symbolic dims are equal, and what follows from that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Node, Value
from exjax_ir.shape import nodes
from exjax_ir.shape.dims import SymbolicDim, SymbolicDimProduct, SymbolTable
from exjax_ir.shape.sizes import Expr, Size


class SymbolicDimManager:
    def __init__(self, owner: object = None) -> None:
        self.table = SymbolTable(owner)
        self._parents: dict[SymbolicDim, SymbolicDim] = {}
        self._fresh_names = (f"S{number}" for number in itertools.count())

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
        ties = [self.sides(tie) for tie in self.table.lookup("tie_product_equal") or ()]
        return lhs == rhs or (lhs, rhs) in ties or (rhs, lhs) in ties

    def resolve_reshape(self, shape: Sequence[Size], target: Sequence[Size]) -> tuple[Size, ...] | None:
        """`target` with its -1 worked out; `None` where sizes are more than products, and so cannot be compared."""
        have, want = self.factors(shape), self.factors([size for size in target if size != -1])
        if have is None or want is None:
            return None
        total, known = self.product(have), self.product(want)
        if -1 not in target and self.is_product_equal(total, known):
            return tuple(target)
        if target.count(-1) != 1 or Counter(known.symbols) - Counter(total.symbols) or not known.factor:
            raise SpecViolationError(f"{tuple(shape)} cannot be reshaped to {tuple(target)}")
        if total.factor % known.factor:
            return None
        rest = list((Counter(total.symbols) - Counter(known.symbols)).elements())
        return tuple(SymbolicDimProduct(rest, total.factor // known.factor).size if s == -1 else s for s in target)

    def factors(self, sizes: Iterable[Size]) -> list[SymbolicDim] | None:
        """The dims whose product is that of `sizes`, if there are such."""
        dims: list[SymbolicDim] = []
        for size in sizes:
            if type(size) is int or (isinstance(size, Expr) and size.name):
                dims += self.dims_for([size])
            elif isinstance(size, Expr) and size.op == "*" and (inner := self.factors(size.args)) is not None:
                dims += inner
            else:
                return None
        return dims
