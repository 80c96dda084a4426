"""Dataclasses, graphs and arrays as JSON, and back.

Unlike an `.exjax` file, this holds a program exactly as the passes left it, and is read by the very code that wrote it.
So it follows every dataclass's fields, and checks nothing. What cannot be kept or read by design raises `NotCacheable`
or `Stale`; any other exception is a bug.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax_ir.graph import Graph, Node, Value
from exjax_ir.program import Program

_PLAIN = (bool, int, float, str, type(None))
_OUR_PACKAGES = ("exjax", "exjax_ir", "exjax_kernels")


class NotCacheable(Exception):
    """Its message says what cannot be kept, or cannot be told from its like."""


class Stale(Exception):
    """An entry is sound, but this process lacks something that the one that wrote it had."""


class Encoder:
    """Anything but a plain value becomes a list that starts with a tag. `blob` gives what stands for an array's bytes.

    `substitute` may give something to encode in place of an object of an unknown class.
    """

    def __init__(self, blob: Callable[[Any], Any], substitute: Callable[[Any], Any] = lambda _: None) -> None:
        self._blob, self._substitute = blob, substitute
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._numbers: dict[Value, int] = {}

    def __call__(self, item: Any) -> Any:
        if item.__class__ in _PLAIN:
            return item
        match item:
            case tuple() if hasattr(item, "_fields"):
                return ["object", *_name(type(item)), *map(self, item)]
            case tuple() | list():
                return ["tuple", *map(self, item)]
            case Value():
                return ["value", self._numbers[item]]
            case Graph():
                return self._graph(item)
            case _ if dataclasses.is_dataclass(item):
                cls: Any = Program if isinstance(item, Program) else type(item)
                return ["object", *_name(cls), *[self(getattr(item, name)) for name in _field_names(cls)]]
            case Mapping():
                return ["dict", self(tuple(item)), self(tuple(item.values()))]
            case np.dtype():
                return ["dtype", item.name]
            case np.generic():
                return ["scalar", item.dtype.name, self(item.item())]
            case complex():
                return ["complex", item.real, item.imag]
            case bytes():
                return ["bytes", self._blob(np.frombuffer(item, np.uint8))]
            case np.ndarray() | jax.Array():
                if id(item) in self._arrays:  # methods share a weight by holding the same array
                    return ["same", self._arrays[id(item)][0]]
                self._arrays[id(item)] = len(self._arrays), item
                return ["array", item.dtype.name, list(item.shape), self._blob(item)]
            case enum.Enum():
                return ["object", *_name(type(item)), self(item.value)]
        if (other := self._substitute(item)) is None:
            raise _refusal(type(item), f"it holds a {type(item).__name__}")
        return ["substitute", self(other)]

    def _graph(self, graph: Graph) -> Any:
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        outer, self._numbers = self._numbers, {value: number for number, value in enumerate(values)}
        names = [name for name in _field_names(Node) if name != "held_plan"]
        nodes = [[self(getattr(node, name)) for name in (*names, "plan")] for node in graph.nodes]
        encoded = ["graph", [[value.name, self(value.type)] for value in graph.inputs], nodes, self(graph.outputs)]
        self._numbers = outer
        return encoded


class Decoder:
    """`blob` and `restore` undo the encoder's `blob` and `substitute`. `place` gets each array."""

    def __init__(
        self, blob: Callable[[Any], np.ndarray], place: Callable[[np.ndarray], Any], restore: Callable[[Any], Any]
    ) -> None:
        self._blob, self._place, self._restore = blob, place, restore
        self._arrays: list[Any] = []
        self._values: list[Value] = []

    def __call__(self, item: Any) -> Any:
        if item.__class__ is not list:
            return item
        match item:
            case ["tuple", *items]:
                return tuple([self(part) if part.__class__ is list else part for part in items])
            case ["object", module, name, *fields]:
                return _find(module, name)(*map(self, fields))
            case ["value", number]:
                return self._values[number]
            case ["dtype", name]:
                return jnp.dtype(name)
            case ["dict", keys, values]:
                return dict(zip(self(keys), self(values)))
            case ["array", dtype, shape, blob]:
                self._arrays.append(self._place(self._blob(blob).view(jnp.dtype(dtype)).reshape(shape)))
                return self._arrays[-1]
            case ["same", number]:
                return self._arrays[number]
            case ["graph", inputs, nodes, outputs]:
                return self._graph(inputs, nodes, outputs)
            case ["bytes", blob]:
                return self._blob(blob).tobytes()
            case ["scalar", dtype, value]:
                return jnp.dtype(dtype).type(self(value))
            case ["complex", real, imag]:
                return complex(real, imag)
            case ["substitute", other]:
                return self._restore(self(other))
        raise ValueError(f"the cache's encoder wrote the tag {item[0]!r}, which its decoder does not know")

    def _graph(self, declared: list[Any], flat_nodes: list[Any], outputs: Any) -> Graph:
        inputs, nodes = tuple(Value(name, self(type)) for name, type in declared), []
        outer, self._values = self._values, list(inputs)
        for *fields, plan in flat_nodes:
            nodes.append(Node(*map(self, fields), held_plan=plan and self._later(plan)))  # type: ignore[misc]
            self._values += nodes[-1].outputs
        graph = Graph(inputs, tuple(nodes), self(outputs))
        self._values = outer
        return graph

    def _later(self, plan: Any) -> Callable[[], Any]:
        """Only a new trace reads a plan. Decoding one imports the backend's kernels, which a start has no time for."""
        return functools.cache(functools.partial(Decoder(self._blob, self._place, self._restore), plan))


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _name(cls: type) -> tuple[str, str]:
    if getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls:
        raise _refusal(cls, f"its class {cls.__qualname__} is not at the top of a module")
    return cls.__module__, cls.__qualname__


def _refusal(cls: type, reason: str) -> Exception:
    """A user may bring any object, but we must be able to keep our own."""
    return (
        TypeError(f"the cache cannot encode a program: {reason}") if _is_ours(cls.__module__) else NotCacheable(reason)
    )


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in _OUR_PACKAGES


def _find(module: str, name: str) -> Any:
    """A user's packing comes with their kernels, so only our own modules may need importing."""
    if _is_ours(module):
        return getattr(sys.modules.get(module) or importlib.import_module(module), name)
    cls = getattr(sys.modules.get(module), name, None)
    if not (dataclasses.is_dataclass(cls) or isinstance(cls, enum.EnumType) or hasattr(cls, "_fields")):
        raise Stale(f"there is no class {module}.{name}")
    return cls
