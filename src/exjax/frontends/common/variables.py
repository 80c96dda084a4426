"""PyTorch's mutable tensors, which may share memory, over the IR's immutable values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, overload

from exjax.frontends.common.strides import Strides
from exjax.frontends.common.views import DETACH, View, is_differentiable, with_derivative_of, write_by_position
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.types import Type

next_serial = itertools.count().__next__


@dataclass(eq=False, repr=False)
class Variable:
    """A tensor as PyTorch sees it. A view's `value` is current while its `version` is that of its root.

    `is_written`: a write has reached it at every size. `successor` is the same tensor after `t_` or its kin.
    A root has `peers` that it may share memory with, each with the op at fault, and is in `doubt` once one is written.
    `layout_readers` are the ops whose meaning has depended on its strides. A later variable has a higher `serial`.
    """

    value: Value
    strides: Strides | None = None
    base: Variable | None = None
    view: View | None = None
    version: int = 0
    is_written: bool = False
    successor: Variable | None = None
    peers: dict[Variable, str] = field(default_factory=dict)
    doubt: str = ""
    layout_readers: set[str] = field(default_factory=set)
    serial: int = field(default_factory=next_serial)
    root: Variable = field(init=False)
    is_lazy: bool = field(init=False)

    def __post_init__(self) -> None:
        self.root = self.base.root if self.base else self
        self.version = self.root.version
        self.is_lazy = bool(self.base and self.view and (self.base.is_lazy or self.view.is_lazy))

    def lineage(self) -> Iterator[Variable]:
        """Itself, and each base up to its root."""
        variable: Variable | None = self
        while variable:
            yield variable
            variable = variable.base

    @property
    def owner(self) -> Variable:
        """Whose memory it had in the export."""
        return next(variable for variable in self.lineage() if not variable.view or variable.view.only_at)

    @property
    def latest(self) -> Variable:
        variable = self
        while variable.successor:
            variable = variable.successor
        return variable

    def may_share_with(self, other: Variable, op: str) -> None:
        self.root.peers[other.root] = other.root.peers[self.root] = op


Operand: TypeAlias = "Variable | Argument | tuple[Operand, ...]"


def variables_in(operand: Any) -> list[Variable]:
    if isinstance(operand, tuple | list):
        return [variable for item in operand for variable in variables_in(item)]
    return [operand] if isinstance(operand, Variable) else []


class Variables:
    """Reads and writes variables, and adds the nodes that this takes. `writes` has the root of each write so far."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.writes: list[Variable] = []
        # For the result of an op that gave back its very operand, as `float()` does a float: the tensor's first value.
        self.originals: dict[Value, Value] = {}
        self._refreshed: list[tuple[Variable, Value, int]] = []

    @contextmanager
    def nested(self) -> Iterator[None]:
        """While the builder makes a nested graph. A view that is taken again in there is still stale afterwards."""
        outer, self._refreshed = self._refreshed, []
        yield
        for variable, value, version in reversed(self._refreshed):
            variable.value, variable.version = value, version
        self._refreshed = outer

    @overload
    def read(self, argument: Variable) -> Value: ...
    @overload
    def read(self, argument: Operand) -> Argument: ...
    def read(self, argument: Operand) -> Argument:
        """The current value of every variable in `argument`; stale views are taken from their base again."""
        if isinstance(argument, tuple):
            return tuple(map(self.read, argument))
        if not isinstance(argument, Variable):
            return argument
        if op := argument.root.doubt:
            raise UnsupportedError(
                f"the export does not tell whether the result of {op} shares memory with its operand, and one of them "
                "is used after a write to the other; call .clone() on that result"
            )
        return self._refresh(argument)

    def _refresh(self, argument: Variable) -> Value:
        stale, current = [], argument
        while current.base and current.version != current.root.version:
            stale.append(current)
            current = current.base
        for variable in reversed(stale):
            assert variable.view and variable.base
            self._refreshed.append((variable, variable.value, variable.version))
            own = variable.value if variable.is_written or variable.view.only_at else None
            variable.value = variable.view.take_again(self.builder, variable.base.value, own)
            variable.version = variable.root.version
        return argument.value

    def write(self, variable: Variable, value: Value, mask: Value | None = None) -> None:
        """For a view that repeats elements, `mask` may tell which of them are written."""
        self.read(variable)
        root, written, is_sure = variable.root, value, True
        root.version += 1
        chain = [(item, item.view, item.base.value) for item in variable.lineage() if item.view and item.base]
        # Written back step by step, one copy of a repeated element would compete with its stale twins.
        depth = max((place for place, (_, view, _) in enumerate(chain) if view.may_repeat), default=0)
        for place, (item, view, base) in enumerate(chain):
            if view.only_at:
                item.value, item.version, is_sure = value, root.version, False
            elif view.stops_gradient:
                item.value, item.is_written = value, True
            if place == depth and (depth > 0 or mask is not None):
                value = write_by_position(self.builder, [link[1:] for link in chain[depth::-1]], written, mask)
            else:
                value = view.write_back(self.builder, base, value)
        root.value = value
        root.is_written |= is_sure
        self.writes.append(root)
        _cast_doubt(root)

    def view(self, base: Variable, op: str, type: Type, strides: Strides | None = None, **args: Argument) -> Variable:
        """For what is known to be a view."""
        view = View(op, "self", args, (type,))
        return Variable(view.apply(self.builder, self.read(base)), strides, base, view)

    def detach(self, variable: Variable) -> Variable:
        return self.view(variable, DETACH, variable.value.type, variable.strides)

    def with_derivative(self, base: Variable, value: Value) -> Variable:
        """A tensor in the memory of `base`, whose derivative is that of `value`."""
        return Variable(value, base.strides, base, View(DETACH, "self", {}, (value.type,)), is_written=True)

    def history(self, operands: Sequence[Variable]) -> dict[Variable, tuple[Value, int]]:
        """Before a region without gradients: the value and version of all that keeps a derivative, bases first."""
        holders = (
            v for operand in operands for v in reversed([*operand.lineage()]) if not v.view or v.view.holds_value
        )
        return {holder: (self._refresh(holder), holder.root.version) for holder in holders}

    def restore_derivatives(self, history: dict[Variable, tuple[Value, int]]) -> None:
        """After that region. Autograd has not seen its writes, so what they reached keeps its old derivative."""
        for holder, (before, version) in history.items():
            if holder.root.version != version and is_differentiable(before):
                holder.value = with_derivative_of(self.builder, before, self._refresh(holder))
                holder.version = holder.root.version = holder.root.version + 1


def _cast_doubt(written: Variable) -> None:
    pending = [written]
    while pending:
        for peer, op in pending.pop().peers.items():
            if peer is not written and not peer.doubt:
                peer.doubt = op
                pending.append(peer)
