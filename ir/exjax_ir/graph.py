"""Graphs: flat, immutable lists of nodes over typed values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from exjax_ir.errors import SpecViolationError
from exjax_ir.op_def import OpDef, op_def
from exjax_ir.paths import short_path
from exjax_ir.quantization import Quantization
from exjax_ir.shape.sizes import Expr
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type

DELEGATE = "higher_order.executorch_call_delegate"
CHECKPOINT = "exjax.checkpoint"
SCAN = "exjax.scan"
# A custom op's node lists under one of these the arguments whose new values it gives, after the op's own results.
WRITES, MAY_WRITE = "_writes", "_may_write"
# Ops that are tagged as random draw nothing when one of these arguments is false or zero.
RANDOM_SWITCHES = ("train", "training", "dropout", "dropout_p")

Constant: TypeAlias = bool | int | float | complex | str | np.dtype | Quantization | Expr | None
Argument: TypeAlias = "Value | Graph | Constant | tuple[Argument, ...]"


@dataclass(frozen=True, slots=True)
class Source:
    """Where in the user's model a node comes from. `origin` is the name that it had in torch's graph.

    Programs are shared, so `file` keeps only the part of a path that lies within its package or project.
    """

    file: str = ""
    line: int = 0
    code: str = ""
    module: str = ""
    origin: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", short_path(self.file))

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        return " ".join(filter(None, [place, self.module and f"in {self.module}", self.code and f"`{self.code}`"]))


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An input of a graph, or a result of `node`."""

    name: str
    type: Type
    node: Node | None = None

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise SpecViolationError(f"{self!r} is {self.type}, where a tensor is needed")
        return self.type

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One op, with its arguments by schema name. Its results are flat: a list of tensors gives one value each.

    The schema says which kind of `Argument` each one is. `custom` declares an op that has no definition.
    """

    name: str
    op: str
    args: Mapping[str, Any]
    types: Sequence[Type]
    source: Source = field(default_factory=Source)
    edge: bool = False
    custom: bool = False
    held_plan: Any = None  # the plan, or a function that gives it
    outputs: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        names = [self.name] if len(self.types) == 1 else [f"{self.name}#{i}" for i in range(len(self.types))]
        object.__setattr__(self, "args", MappingProxyType(dict(self.args)))
        object.__setattr__(self, "types", tuple(self.types))
        object.__setattr__(self, "outputs", tuple(Value(name, type, self) for name, type in zip(names, self.types)))

    @property
    def plan(self) -> Any:
        """What a backend's pass tells its own kernel about the node, as a frozen dataclass; or None.

        It never changes what the node computes. Like a packing it suits one machine, so it is not saved.
        """
        return self.held_plan() if callable(self.held_plan) else self.held_plan

    @property
    def definition(self) -> OpDef:
        return op_def(self.op)

    def has(self, *traits: Trait) -> bool:
        """Whether the op has any of them."""
        if Trait.POINTWISE in traits and self.definition.has(Trait.CONVERTS):
            quantization = self.args["quantization"]
            if quantization.is_fixed and not quantization.is_packed:
                return True
        return self.definition.has(*traits)

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return self.has(Trait.RANDOM) and all(self.args.get(name, True) not in (False, 0) for name in RANDOM_SWITCHES)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Value]:
        return values_in(tuple(self.args.values()))

    @property
    def tensors(self) -> list[Value]:
        return [value for value in self.inputs if isinstance(value.type, TensorType)]

    @property
    def subgraphs(self) -> list[Graph]:
        return [arg for arg in self.args.values() if isinstance(arg, Graph)]

    def __repr__(self) -> str:
        return f"{self.op} (node {', at '.join(filter(None, [self.name, str(self.source)]))})"


@dataclass(frozen=True, eq=False, slots=True)
class Graph:
    """A closed graph: its nodes use only its inputs and each other's results."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Argument, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def users(self) -> dict[Value, list[Node | None]]:
        """The node of each use of a value, with `None` for a use as an output."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in values_in(self.outputs):
            users[value].append(None)
        return users

    def __reduce__(self) -> tuple[Any, ...]:
        """Flat, with values by number: following each to its node would recurse as deep as the graph is long."""
        values = (*self.inputs, *(value for node in self.nodes for value in node.outputs))
        numbers = {value: _Number(number) for number, value in enumerate(values)}
        nodes = [
            (n.name, n.op, map_args(numbers.__getitem__, n.args), n.types, n.source, n.edge, n.custom, n.plan)
            for n in self.nodes
        ]
        return _unflatten, (
            [(v.name, v.type) for v in self.inputs],
            nodes,
            map_values(numbers.__getitem__, self.outputs),
        )

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"


class _Number(int):
    """Stands for a value in a pickled graph."""


def _unflatten(inputs: list[tuple[str, Type]], flat_nodes: list[tuple[Any, ...]], outputs: tuple[Any, ...]) -> Graph:
    values, nodes = [Value(*item) for item in inputs], []

    def linked(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(linked, item))
        return values[item] if isinstance(item, _Number) else item

    for name, op, args, *rest in flat_nodes:
        nodes.append(Node(name, op, {key: linked(item) for key, item in args.items()}, *rest))
        values += nodes[-1].outputs
    return Graph(tuple(values[: len(inputs)]), tuple(nodes), linked(outputs))


def needed_nodes(
    nodes: Sequence[Node], outputs: Sequence[Argument], is_kept: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """Those that are kept, and those that they or the outputs depend on, in their order."""
    live, found = set(values_in(tuple(outputs))), []
    for node in reversed(nodes):
        if is_kept(node) or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            found.append(node)
    return found[::-1]


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Value) and isinstance(argument.type, TensorType)


def stated(argument: Any) -> Any:
    """A constant, or the expression that the graph states for a number, or `None`."""
    return getattr(argument.type, "expr", None) if isinstance(argument, Value) else argument


def values_in(argument: Argument) -> list[Value]:
    values: list[Value] = []
    for item in argument if isinstance(argument, tuple) else (argument,):
        if isinstance(item, Value):
            values.append(item)
        elif isinstance(item, tuple):
            values += values_in(item)
    return values


def map_values(fn: Callable[[Value], Any], argument: Argument) -> Any:
    if isinstance(argument, tuple | list):
        return tuple(map_values(fn, item) for item in argument)
    return fn(argument) if isinstance(argument, Value) else argument


def map_args(fn: Callable[[Value], Any], args: Mapping[str, Argument]) -> dict[str, Any]:
    return {name: map_values(fn, argument) for name, argument in args.items()}
