"""Op schemas: PyTorch's names, arguments and defaults, from the table that `scripts/write_schemas.py` writes."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from exjax_ir.errors import SpecViolationError

REQUIRED: Any = object()

_SCHEMA = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?\((.*)\) -> (.*)")
_COMMA = re.compile(r", (?![^\[]*\])")
_PARAMETER = re.compile(
    r"(?P<type>\w+)(?:\((?P<alias>[^)]*)\))?(?P<suffix>\S*)(?: (?P<name>\w+)(?:=(?P<default>.*))?)?"
)
# Enums print their defaults as the numbers of PyTorch's C++ core.
_ENUM_DEFAULTS: dict[str, dict[int, Any]] = {
    "ScalarType": {4: np.dtype("int64"), 6: np.dtype("float32"), 24: "float8_e4m3fn"},  # NumPy lacks the last
    "MemoryFormat": {0: "contiguous_format"},
    "Layout": {0: "strided"},
}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    default: Any = REQUIRED
    keyword_only: bool = False
    alias: str = ""

    @property
    def is_written(self) -> bool:
        return "!" in self.alias

    def normalize(self, value: Any) -> Any:
        """Lists become tuples, and one number stands for all the items of an `int[2]`."""
        if isinstance(value, list | tuple):
            return tuple(value)
        sized = re.search(r"\[(\d)\]", self.type) if isinstance(value, int) else None
        return (value,) * int(sized[1]) if sized else value


@dataclass(frozen=True)
class Schema:
    op: str
    parameters: Mapping[str, Parameter]
    returns: tuple[Parameter, ...]
    tags: frozenset[str] = frozenset()

    @property
    def written(self) -> list[str]:
        """The arguments that the op changes in place."""
        return [name for name, parameter in self.parameters.items() if parameter.is_written]

    @property
    def is_view(self) -> bool:
        return bool(self.returns) and bool(self.returns[0].alias) and not self.returns[0].is_written

    def is_default(self, name: str, value: Any) -> bool:
        return name in self.parameters and repr(self.parameters[name].default) == repr(value)

    def bind(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every argument by name, in the schema's order, with defaults filled in."""
        positional = [name for name, parameter in self.parameters.items() if not parameter.keyword_only]
        if len(args) > len(positional):
            raise SpecViolationError(f"{self.op} takes {len(positional)} positional arguments, not {len(args)}")
        given = dict(zip(positional, args))
        for name, value in (kwargs or {}).items():
            if name not in self.parameters:
                raise SpecViolationError(f"{self.op} has no argument {name!r}; it takes {', '.join(self.parameters)}")
            if name in given:
                raise SpecViolationError(f"{self.op} got the argument {name!r} twice")
            given[name] = value
        bound = {name: p.normalize(given[name]) if name in given else p.default for name, p in self.parameters.items()}
        if missing := [name for name, value in bound.items() if value is REQUIRED]:
            raise SpecViolationError(f"{self.op} needs the argument {missing[0]!r}")
        return bound


def parse_schema(text: str, tags: Sequence[str] = ()) -> Schema:
    match = _SCHEMA.fullmatch(text)
    if not match:
        raise SpecViolationError(f"{text!r} is not an op schema")
    namespace, name, overload, parameters, returns = match.groups()
    returns = returns[1:-1] if returns.startswith("(") and returns.endswith(")") else returns
    return Schema(
        f"{namespace}.{name}.{overload or 'default'}",
        {parameter.name: parameter for parameter in _parse_parameters(parameters)},
        tuple(_parse_parameters(returns)),
        frozenset(tags),
    )


def _parse_parameters(text: str) -> list[Parameter]:
    parameters, keyword_only = [], False
    for item in _COMMA.split(text):
        keyword_only |= item == "*"
        if match := _PARAMETER.fullmatch(item):
            type, default = match["type"] + match["suffix"], REQUIRED
            if match["default"]:
                default = ast.literal_eval(match["default"])
                default = _ENUM_DEFAULTS.get(type.rstrip("?"), {}).get(default, default) if "[" not in type else default
                default = Parameter("", type).normalize(default)
            parameters.append(Parameter(match["name"] or "", type, default, keyword_only, match["alias"] or ""))
    return parameters


@cache
def _table() -> dict[str, dict[str, str]]:
    """Unparsed lines by op name and overload: a program uses few of them."""
    table: dict[str, dict[str, str]] = {}
    for line in resources.files("exjax_ir").joinpath("schemas.txt").read_text("utf-8").splitlines():
        name, _, overload = line.partition("(")[0].partition(".")
        table.setdefault(name.replace("::", "."), {})[overload or "default"] = line
    return table


def op_names() -> list[str]:
    return [f"{name}.{overload}" for name, overloads in _table().items() for overload in overloads]


def overloads(name: str) -> list[str]:
    return [f"{name}.{overload}" for overload in _table().get(name, {})]


@cache
def _parsed(line: str) -> Schema:
    text, _, tags = line.partition("  # ")
    return parse_schema(text, tags.split())


def torch_schema(op: str) -> Schema | None:
    name, _, overload = op.rpartition(".")
    line = _table().get(name, {}).get(overload)
    return _parsed(line) if line else None


def functional_schema(schema: Schema) -> Schema | None:
    """The op that returns what an in-place op or an out-variant writes: the one with the same other arguments."""
    name, _, overload = schema.op.rpartition(".")
    stem = re.sub(r"\.__i(\w+__)$", r".__\1", name) if name.endswith("__") else name.removesuffix("_")
    inputs = [p for p in schema.parameters.values() if not (p.is_written and p.keyword_only)]
    lines = [_table().get(stem, {}), _table().get(f"{stem}_functional", {})]
    candidates = [_parsed(line) for overloads in lines for line in overloads.values()]
    candidates.sort(key=lambda candidate: (len(candidate.parameters), not candidate.op.endswith(f".{overload}")))
    for candidate in candidates:
        rest = dict(candidate.parameters)
        same = all(p.name in rest and _plain(rest.pop(p.name).type) == _plain(p.type) for p in inputs)
        # An out-variant takes its dtype and device from `out`, so the functional op may have more, optional arguments.
        if same and not candidate.written and all(p.keyword_only and p.default is not REQUIRED for p in rest.values()):
            return candidate
    return None


def _plain(type: str) -> str:
    return re.sub(r"Sym|\d|\?$", "", type).lower()
