"""Dataclasses, graphs, arrays and machine code as JSON and a list of arrays, and back.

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
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax._support.deferred import Deferred
from exjax.runtime.execution.code import Code
from exjax_ir.graph import Graph, Node, Value
from exjax_ir.program import Program
from exjax_kernels.jax_private import adopt

_PLAIN = frozenset({bool, int, float, str, type(None)})
OUR_PACKAGES = ("exjax", "exjax_ir", "exjax_kernels")


class NotCacheable(Exception):
    """Its message says what cannot be kept, or cannot be told from its like."""


class OnlyInThisProcess(Exception):
    """Machine code cannot be stored, as when it calls back into Python."""


class Stale(Exception):
    """An entry is sound, but this process lacks something that the one that wrote it had."""


class Encoder:
    """Anything but a plain value becomes a list that starts with a tag. An array becomes its index in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._indices: dict[int, int] = {}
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
            case np.dtype():
                return ["dtype", _dtype_name(item)]
            case Graph():
                return self._graph(item)
            case Code():
                if (stored := item.stored()) is None:
                    raise OnlyInThisProcess
                return ["code", self(stored)]
            case np.ndarray() | jax.Array() | Deferred():
                return ["array", _dtype_name(item.dtype), list(item.shape), self._index(item)]
            case _ if dataclasses.is_dataclass(item):
                cls: Any = Program if isinstance(item, Program) else type(item)
                return ["object", *_name(cls), *[self(getattr(item, name)) for name in _field_names(cls)]]
            case Mapping():
                return ["dict", self(tuple(item)), self(tuple(item.values()))]
            case np.generic():
                return ["scalar", item.dtype.name, self(item.item())]
            case complex():
                return ["complex", item.real, item.imag]
            case bytes():
                return ["bytes", self._index(np.frombuffer(item, np.uint8))]
            case enum.Enum():
                return ["object", *_name(type(item)), self(item.value)]
        raise _refusal(type(item), f"it holds a {type(item).__name__}")

    def _index(self, array: Any) -> int:
        """Methods share a weight by holding the same array, so that is listed once."""
        if id(array) not in self._indices:
            self._indices[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._indices[id(array)]

    def _graph(self, graph: Graph) -> Any:
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        outer, self._numbers = self._numbers, {value: number for number, value in enumerate(values)}
        names = [name for name in _field_names(Node) if name != "held_plan"]
        nodes = [[self(getattr(node, name)) for name in (*names, "plan")] for node in graph.nodes]
        encoded = ["graph", [[value.name, self(value.type)] for value in graph.inputs], nodes, self(graph.outputs)]
        self._numbers = outer
        return encoded


class Decoder:
    """`blobs` have the bytes of the encoder's arrays. Arrays and code go to the device of `sharding`."""

    def __init__(self, blobs: Sequence[np.ndarray], sharding: jax.sharding.Sharding) -> None:
        self._blobs, self._sharding = blobs, sharding
        self._arrays: dict[int, jax.Array] = {}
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
            case ["array", dtype, shape, index]:
                if index not in self._arrays:
                    self._arrays[index] = adopt(
                        self._blobs[index].view(jnp.dtype(dtype)).reshape(shape), self._sharding
                    )
                return self._arrays[index]
            case ["graph", inputs, nodes, outputs]:
                return self._graph(inputs, nodes, outputs)
            case ["bytes", index]:
                return self._blobs[index].tobytes()
            case ["scalar", dtype, value]:
                return jnp.dtype(dtype).type(self(value))
            case ["complex", real, imag]:
                return complex(real, imag)
            case ["code", stored]:
                if (code := Code.restore(self(stored), self._sharding)) is None:
                    raise Stale("XLA cannot load the code")
                return code
        raise ValueError(f"the cache's encoder wrote the tag {item[0]!r}, which its decoder does not know")

    def _graph(self, declared: list[Any], flat_nodes: list[Any], outputs: Any) -> Graph:
        inputs, nodes = tuple(Value(name, self(type)) for name, type in declared), []
        outer, self._values = self._values, list(inputs)
        for *fields, plan in flat_nodes:
            # Only a new trace reads a plan. Decoding one imports the backend's kernels, which a start has no time for.
            later = plan and functools.cache(functools.partial(self, plan))
            nodes.append(Node(*map(self, fields), held_plan=later))  # type: ignore[misc]
            self._values += nodes[-1].outputs
        graph = Graph(inputs, tuple(nodes), self(outputs))
        self._values = outer
        return graph


def as_bytes(array: Any) -> np.ndarray:
    """In the order of its elements, and in this machine's order of bytes."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    """NumPy works the name out anew each time, and a graph asks for it thousands of times."""
    return dtype.name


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
    return module.partition(".")[0] in OUR_PACKAGES


def _find(module: str, name: str) -> Any:
    """A user's packing comes with their kernels, so only our own modules may need importing."""
    if _is_ours(module):
        return getattr(sys.modules.get(module) or importlib.import_module(module), name)
    cls = getattr(sys.modules.get(module), name, None)
    if not (dataclasses.is_dataclass(cls) or isinstance(cls, enum.EnumType) or hasattr(cls, "_fields")):
        raise Stale(f"there is no class {module}.{name}")
    return cls
