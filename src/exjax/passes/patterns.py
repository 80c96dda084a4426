"""The one way to recognise a few nodes: a pattern of ops, which gives names to the parts that it finds.

    op("aten.mm.default", self=Var("input"), mat2=op(Trait.PERMUTE).named("transpose"))

An argument is matched by a pattern for the node that gives it, by a `Var`, by a predicate, or by a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from exjax_ir.graph import Node, Value
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait

Found = dict[str, Any]


class Scope(Protocol):
    """What a pass knows of the graph around a pattern."""

    def uses(self, value: Value) -> int: ...

    def may_look_through(self, node: Node) -> bool: ...


class Var(NamedTuple):
    """Matches any argument, and names it."""

    name: str


@dataclass(frozen=True, eq=False)
class Pattern:
    kinds: tuple[str | Trait, ...]
    args: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    test: Callable[[Node], object] | None = None
    is_private: bool = False
    is_optional: bool = False

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def where(self, test: Callable[[Node], object]) -> Pattern:
        return replace(self, test=test)

    def used_once(self) -> Pattern:
        """Nothing else may read the node's result."""
        return replace(self, is_private=True)

    def if_any(self) -> Pattern:
        """The node may be absent, with its `self` in its place. Its name then stands for `None`."""
        return replace(self, is_optional=True)

    def takes(self, op: str) -> bool:
        return not self.kinds or op in self.kinds or not op_def(op).traits.isdisjoint(self.kinds)

    def match(self, subject: object, scope: Scope | None = None) -> Found | None:
        """The named parts, if `subject` is such a node or the result of one."""
        node = subject.node if isinstance(subject, Value) else subject
        found = None
        if isinstance(node, Node) and self.takes(node.op) and self._is_open(subject, node, scope):
            found = self._match_arguments(node, scope)
        if found is None and self.is_optional:
            node, found = None, _match(self.args["self"], subject, scope)
        return found if found is None or not self.name else {**found, self.name: node}

    def matches(self, subject: object, scope: Scope | None = None) -> bool:
        return self.match(subject, scope) is not None

    def _is_open(self, subject: object, node: Node, scope: Scope | None) -> bool:
        if scope is None or not isinstance(subject, Value):
            return True
        return scope.may_look_through(node) and not (self.is_private and scope.uses(subject) > 1)

    def _match_arguments(self, node: Node, scope: Scope | None) -> Found | None:
        found: Found = {}
        for name, wanted in self.args.items():
            if name not in node.args or (parts := _match(wanted, node.args[name], scope)) is None:
                return None
            found |= parts
        return found if self.test is None or self.test(node) else None


def op(*kinds: str | Trait, **args: Any) -> Pattern:
    """A node of one of these ops or with one of these traits, or any node, whose arguments match `args`."""
    return Pattern(kinds, args)


def _match(wanted: Any, argument: object, scope: Scope | None) -> Found | None:
    if isinstance(wanted, Pattern):
        return wanted.match(argument, scope)
    if isinstance(wanted, Var):
        return {wanted.name: argument}
    return {} if (wanted(argument) if callable(wanted) else wanted == argument) else None
