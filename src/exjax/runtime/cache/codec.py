"""Dataclasses, graphs and arrays as JSON, and back.

Unlike an `.exjax` file, this holds a program exactly as the passes left it, and is read by the very code that wrote it.
So it follows every dataclass's fields, and checks nothing.
"""

from __future__ import annotations

import dataclasses
import enum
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


class NotCacheable(Exception):
    """Its message says what cannot be kept, or cannot be told from its like."""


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
            case tuple() | list():
                return ["tuple", *map(self, item)]
            case Value():
                return ["value", self._numbers[item]]
            case Graph():
                return self._graph(item)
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
        if dataclasses.is_dataclass(item):
            cls = Program if isinstance(item, Program) else type(item)
            return ["object", *_name(cls), *(self(getattr(item, f.name)) for f in dataclasses.fields(cls) if f.init)]  # type: ignore[arg-type]
        if (other := self._substitute(item)) is None:
            raise NotCacheable(f"it holds a {type(item).__name__}")
        return ["substitute", self(other)]

    def _graph(self, graph: Graph) -> Any:
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        outer, self._numbers = self._numbers, {value: number for number, value in enumerate(values)}
        nodes = [[self(getattr(node, f.name)) for f in dataclasses.fields(Node) if f.init] for node in graph.nodes]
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
        return self._restore(self(item[1]))

    def _graph(self, declared: list[Any], flat_nodes: list[Any], outputs: Any) -> Graph:
        inputs, nodes = tuple(Value(name, self(type)) for name, type in declared), []
        outer, self._values = self._values, list(inputs)
        for fields in flat_nodes:
            nodes.append(Node(*map(self, fields)))
            self._values += nodes[-1].outputs
        graph = Graph(inputs, tuple(nodes), self(outputs))
        self._values = outer
        return graph


def _name(cls: type) -> tuple[str, str]:
    if getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls:
        raise NotCacheable(f"its class {cls.__qualname__} is not at the top of a module")
    return cls.__module__, cls.__qualname__


def _find(module: str, name: str) -> Any:
    """A user's packing comes with their kernels, so only our own modules may need importing."""
    if module not in sys.modules and module.partition(".")[0] in ("exjax", "exjax_ir", "exjax_kernels"):
        importlib.import_module(module)
    cls = getattr(sys.modules[module], name)
    if not dataclasses.is_dataclass(cls) and not isinstance(cls, enum.EnumType):
        raise TypeError(f"{name} is neither a dataclass nor an enum")
    return cls
