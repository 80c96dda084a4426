"""What a rule works with: one node, the facts of its operands, and a record of what the proof rests on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from exjax.runtime.sizes.proof.facts import READS_PADDING, Axis, Facts, Unproven
from exjax.runtime.sizes.proof.intervals import ANYTHING, Interval, exactly
from exjax_ir.graph import Node, Value, is_tensor, stated
from exjax_ir.op_def import listed
from exjax_ir.shape.sizes import Expr, Size, call, symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType


class Demand(NamedTuple):
    """What only a run can show of a value: that it holds no NaN, or for an index that it lies from 0 to `last`.

    `extents` says how far along each dim that must hold, with `None` for all the way.
    """

    value: Value
    extents: tuple[Size | None, ...]
    last: Size | None = None


class Hiding(NamedTuple):
    """The places of a value from `real` on along `dim` are to be filled with an infinity.

    If the change `lasts`, later nodes see it too.
    """

    value: Value
    dim: int
    real: Size
    fill: float
    lasts: bool


@dataclass
class Ledger:
    """What is `known` of each value, and what the proof rests on.

    There are `conditions` on the unpadded sizes, each with what goes wrong without it, and `demands` on values.
    `hidings` are changes to the graph, by the name of the first node that is to see each.
    """

    padded: frozenset[str]
    weights: Mapping[Value, Any]
    known: dict[Value, Any] = field(default_factory=dict)
    conditions: dict[Expr, Unproven] = field(default_factory=dict)
    demands: dict[Demand, None] = field(default_factory=dict)
    hidings: dict[str, list[Hiding]] = field(default_factory=dict)

    def varies(self, size: Any) -> bool:
        return isinstance(size, Expr) and not self.padded.isdisjoint(symbols_of(size))

    def padded_dims(self, value: Value) -> list[int]:
        return [dim for dim, size in enumerate(value.tensor.shape) if self.varies(size)]

    def filled(self, value: Value, held: Interval) -> Facts:
        """Of a tensor whose elements do not depend on how far it goes."""
        shape = value.tensor.shape
        return Facts.of((Axis(dim, shape[dim], shape[dim]) for dim in self.padded_dims(value)), held)

    def require(self, smaller: Size, larger: Size, failure: Unproven) -> None:
        holds = call("<=", smaller, larger)
        if holds is False:
            raise failure
        if holds is not True:
            self.conditions.setdefault(holds, failure)

    def demand(self, demand: Demand) -> None:
        self.demands[demand] = None


@dataclass
class Step:
    """A rule sets `risks_nan` if it counts on padding that may be NaN, as zero times an unknown number may."""

    node: Node
    ledger: Ledger
    free_of_nan: Collection[Value] = ()
    risks_nan: bool = False

    @property
    def args(self) -> Mapping[str, Any]:
        return self.node.args

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.node.output.tensor.shape

    def facts(self, argument: Any) -> Facts:
        """Of a tensor, or of a number in its stead."""
        if is_tensor(argument):
            facts: Facts = self.ledger.known[argument]
            return facts.mapped(lambda held: replace(held, nan=False)) if argument in self.free_of_nan else facts
        if isinstance(argument, Value):
            is_size = isinstance(argument.type, ScalarType) and argument.type.kind == "int"
            size = stated(argument) if is_size else None
            return Facts.of((), ANYTHING if size is None else exactly(size))
        return Facts.of((), exactly(argument))

    def broadcast(self, argument: Any, rank: int) -> Facts:
        facts = self.facts(argument)
        return facts.shifted(rank - argument.tensor.rank) if facts.axes else facts

    def number(self, argument: Any) -> Any:
        """An integer argument, as a number or an expression."""
        if (number := stated(argument)) is None:
            raise Unproven("takes a position that depends on data")
        return number

    def dims(self, value: Value, dims: Any) -> list[int]:
        """Counted from the first. None, or an empty list, stands for all."""
        rank = value.tensor.rank
        dims = (dims,) if isinstance(dims, int) else dims or range(rank)
        return [dim % rank for dim in dims] if rank else []

    def require(self, smaller: Size, larger: Size, reason: str = READS_PADDING, cause: Node | None = None) -> None:
        self.ledger.require(smaller, larger, Unproven(reason, cause or self.node))

    def require_whole(self, facts: Facts, dims: Collection[int]) -> None:
        for axis in facts.axes:
            if axis.dim in dims:
                self.require(axis.size, axis.real, cause=axis.cause)

    def require_unpadded(self, facts: Facts, dims: Collection[int]) -> None:
        if facts.places(dims):
            raise Unproven(READS_PADDING)


# For each result its facts, or why it may differ between the runs.
Results = Facts | Sequence[Facts | Unproven]
Apply = Callable[[Step], Results]


class Rule(NamedTuple):
    """The arguments in `sizes` may depend on a padded size, since they only state how far the result goes."""

    apply: Apply
    sizes: tuple[str, ...]


class Rules:
    """Rules by trait, or by op in the notation of `traits.py`. One for an op comes before one for its trait."""

    def __init__(self) -> None:
        self._by_op: dict[str, Rule] = {}
        self._by_trait: dict[Trait, Rule] = {}

    def on(self, *keys: Trait | str, sizes: tuple[str, ...] = ()) -> Callable[[Apply], Apply]:
        def register(apply: Apply) -> Apply:
            rule = Rule(apply, sizes)
            for key in keys:
                if isinstance(key, Trait):
                    self._by_trait[key] = rule
                else:
                    self._by_op |= dict.fromkeys(listed(key), rule)
            return apply

        return register

    def for_op(self, node: Node) -> Rule | None:
        return entry_for(node, self._by_op)

    def for_traits(self, node: Node) -> Rule | None:
        return next((rule for trait, rule in self._by_trait.items() if node.has(trait)), None)


def by_op(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table whose keys are lists of ops, with an entry for each op."""
    return {name: entry for names, entry in table.items() for name in listed(names)}


def entry_for(node: Node, table: Mapping[str, Any]) -> Any:
    return table.get(node.op, table.get(node.op.rpartition(".")[0]))


def is_one_of(node: Node, ops: str) -> bool:
    return not {node.op, node.op.rpartition(".")[0]}.isdisjoint(listed(ops))


def real_extents(value: Value, facts: Facts) -> tuple[Size | None, ...]:
    """For a demand that holds only of the real part. Along a dim that merges axes, it must hold everywhere."""
    alone = {axis.dim: axis.real for axis in facts.axes if facts.places([axis.dim]) == [(axis.dim, 1)]}
    return tuple(alone.get(dim) for dim in range(value.tensor.rank))
