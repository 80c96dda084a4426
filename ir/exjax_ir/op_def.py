"""The one definition of each op: its schema, its traits and the roles of its operands."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import TypeVar

from exjax_ir.errors import SpecViolationError
from exjax_ir.schema import Schema, op_names, overloads, parse_schema, torch_schema
from exjax_ir.traits import MEMBERS, NAMESPACES, OPERATORS, OWN_SCHEMAS, ROLES, Roles, Trait

Label = TypeVar("Label")

_OUR_NAMESPACES = ("aten", "exjax", "operator", "shape")
_TAGS = {"pointwise": Trait.POINTWISE, "random": Trait.RANDOM}


@dataclass(frozen=True)
class OpDef:
    """`schema` is `None` for Python's arithmetic, and for a custom op, of which only the name is known."""

    name: str
    schema: Schema | None = None
    traits: frozenset[Trait] = frozenset()
    roles: Roles | None = None

    @property
    def is_custom(self) -> bool:
        return self.schema is None and Trait.ARITHMETIC not in self.traits

    def has(self, *traits: Trait) -> bool:
        """Whether it has any of them."""
        return not self.traits.isdisjoint(traits)


@lru_cache(maxsize=8192)
def op_def(op: str) -> OpDef:
    own = _own_schemas()
    schema = own[op] if op in own else torch_schema(op)
    if schema is None and op not in own:
        return OpDef(op)
    namespace, name, *_ = op.split(".")
    names = op, f"{namespace}.{name}"
    traits = {trait for name in names for trait in _traits().get(name, ())}
    if namespace in NAMESPACES:
        traits.add(NAMESPACES[namespace])
    if schema:
        implied = {Trait.VIEW: schema.is_view, Trait.MUTATING: bool(schema.written)}
        implied[Trait.FOR_EACH] = name.startswith("_foreach_")
        traits |= {_TAGS[tag] for tag in schema.tags if tag in _TAGS} | {t for t, holds in implied.items() if holds}
    roles = next((roles for name in names for roles in _roles().get(name, ())), None)
    return OpDef(op, schema, frozenset(traits), roles)


def is_listed(op: str, trait: Trait) -> bool:
    """Whether `traits` lists the op for it, which is known without parsing its schema."""
    return any(trait in _traits().get(name, ()) for name in (op, ".".join(op.split(".")[:2])))


def find_schema(op: str) -> Schema | None:
    return op_def(op).schema


def check_not_misspelled(op: str) -> None:
    """A custom op has a namespace of its own, unless it comes from a file of a newer PyTorch."""
    if op_def(op).is_custom and op.partition(".")[0] in _OUR_NAMESPACES:
        raise unknown_op(op)


def unknown_op(op: str) -> SpecViolationError:
    near = difflib.get_close_matches(op, [*op_names(), *_own_schemas()])
    return SpecViolationError(f"{op} is not a known op" + (f"; near names are {', '.join(near)}" if near else ""))


def ops_with(trait: Trait) -> list[str]:
    """The functional ops that `traits` lists for it."""
    names = (op for name in listed(MEMBERS[trait]) for op in (name, *overloads(name)))
    return [op for op in names if op_def(op).has(trait) and not op_def(op).has(Trait.MUTATING)]


def listed(names: str) -> list[str]:
    """The ops of a list in `traits`, with their namespaces."""
    return [name.replace("::", ".") if "::" in name else f"aten.{name}" for name in names.split()]


@cache
def _own_schemas() -> dict[str, Schema | None]:
    schemas = [replace(schema, op=schema.op.removesuffix(".default")) for schema in map(parse_schema, OWN_SCHEMAS)]
    return {schema.op: schema for schema in schemas} | {f"operator.{name}": None for name in OPERATORS.split()}


@cache
def _traits() -> Mapping[str, list[Trait]]:
    return _by_op(MEMBERS)


@cache
def _roles() -> Mapping[str, list[Roles]]:
    return _by_op(ROLES)


def _by_op(lists: Mapping[Label, str]) -> Mapping[str, list[Label]]:
    labels = defaultdict(list)
    for label, names in lists.items():
        for name in listed(names):
            labels[name].append(label)
    return labels
