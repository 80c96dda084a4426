"""Between a call's nested arguments and results, and a graph's flat lists."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.frontends import torch_private
from exjax_ir.errors import InputError
from exjax_ir.graph import Value, is_tensor
from exjax_ir.program import Program, Tree
from exjax_ir.types import FixedType, TensorType

_ABSENT: Any = object()


@jax.tree_util.register_pytree_with_keys_class
class Record(dict[Any, Any]):
    """Stands for a container class that is not installed here: readable by key, attribute and position."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if by_position else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field {name!r}; the fields are {', '.join(map(str, self))}")
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Sequence[Any]) -> Record:
        return cls(zip(keys, values))


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    items = [unflatten(child, leaves) for child in tree.children]
    if tree.kind == "namedtuple":
        return _namedtuple(tree.type_name, tree.keys)(*items)
    if tree.kind in ("dict", "record"):
        return (dict if tree.kind == "dict" else Record)(zip(tree.keys, items))
    return items if tree.kind == "list" else tuple(items)


def flatten(tree: Tree, value: Any) -> list[Any]:
    """The leaves of what `unflatten` made, in the graph's order: JAX would sort a dict's keys."""
    if tree.kind == "leaf":
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for child, item in zip(tree.children, items) for leaf in flatten(child, item)]


@functools.lru_cache(maxsize=256)
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    cls = collections.namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    cls.__name__ = name or cls.__name__
    return cls


def leaf_names(tree: Tree, prefix: str = "") -> Iterator[str]:
    """A name for each leaf, from the keys and positions that lead to it."""
    if tree.kind == "leaf":
        yield prefix
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children):
        yield from leaf_names(child, f"{prefix}.{key}" if prefix else str(key))


def left_out(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Value, int]:
    """The inputs for which a call takes the defaults, each with the number that it is full of."""
    arguments, defaults = program.call.arguments, program.call.defaults
    if not defaults:
        return {}
    given: dict[Any, Any] = {**dict(zip(arguments.keys, args)), **kwargs}
    absent = {name for name in arguments.keys if name in defaults and given.get(name) is None}
    inputs = zip(leaf_names(arguments), program.user_inputs.values())
    return {value: defaults[name] for name, value in inputs if name in absent and is_tensor(value)}


def argument_types(program: Program) -> dict[str, Any]:
    """The type of each argument by its name, nested as in a call."""
    return unflatten(program.call.arguments, (value.type for value in program.user_inputs.values()))


def output_names(program: Program) -> list[str]:
    result = program.call.result
    return list(leaf_names(result, "" if result.keys else "output"))


class Binder:
    """Flattens a call into one leaf for each user input. An argument that is fixed or has a default may be left out."""

    def __init__(self, program: Program) -> None:
        self._tree, self._positional = program.call.arguments, program.call.positional
        self._types = [value.type for value in program.user_inputs.values()]
        is_flat = all(child.kind == "leaf" for child in self._tree.children)
        self._defaults = program.call.defaults
        is_plain = is_flat and not self._defaults and self._positional == len(self._types)
        self.flat_count = self._positional if is_plain else None

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if len(args) == self.flat_count and not kwargs:
            return args
        names = self._tree.keys
        if len(args) > self._positional:
            keywords = f"; pass {_listed(names[self._positional :])} by keyword" * (len(names) > self._positional)
            raise InputError(f"the program takes {self._positional} positional arguments, not {len(args)}{keywords}")
        given = dict(zip(names, args))
        if twice := given.keys() & kwargs.keys():
            raise InputError(f"{_listed(twice)} is given both by position and by keyword")
        leaves: list[Any] = []
        self._flatten(self._tree, {**given, **kwargs}, "", leaves)
        return self._with_defaults(leaves) if self._defaults else leaves

    def _with_defaults(self, leaves: list[Any]) -> list[Any]:
        sizes = {
            size: actual
            for type, leaf in zip(self._types, leaves)
            if isinstance(type, TensorType) and leaf is not _ABSENT
            for size, actual in zip(type.shape, _shape(leaf))
        }

        def default(name: str, type: Any) -> Any:
            # A size is unknown only if an argument is misshapen, which the check of the inputs then says.
            shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in type.shape]
            library = jnp if any(map(jax.export.is_symbolic_dim, shape)) else np
            return library.full(shape, self._defaults[name], type.dtype)

        named = zip(leaf_names(self._tree), self._types, leaves)
        return [default(name, type) if leaf is _ABSENT else leaf for name, type, leaf in named]

    def _flatten(self, tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
        if tree.kind == "leaf":
            type = self._types[len(leaves)]
            if path in self._defaults and isinstance(type, TensorType):
                leaves.append(_ABSENT if value is None else value)
                return
            if value is _ABSENT and not isinstance(type, FixedType):
                raise InputError(f"the input `{path}`, {type}, is missing")
            leaves.append(type.value if value is _ABSENT and isinstance(type, FixedType) else value)
            return
        keys = tree.keys or range(len(tree.children))
        for key, child, item in zip(keys, tree.children, _items(tree, value, path)):
            self._flatten(child, item, f"{path}[{key!r}]" if path else str(key), leaves)


def _shape(leaf: Any) -> Sequence[Any]:
    """Also of nested lists, whether or not they are ragged."""
    if isinstance(leaf, list | tuple):
        return len(leaf), *(_shape(leaf[0]) if leaf else ())
    return getattr(leaf, "shape", ())


def _items(tree: Tree, value: Any, path: str) -> Sequence[Any]:
    if value is _ABSENT:
        return [_ABSENT] * len(tree.children)
    if given := [name for name in tree.unset if _field(value, name) is not None]:
        raise InputError(f"the export fixed `{path}.{given[0]}` at None, but it is given; export again with it")
    if not isinstance(value, Mapping | tuple | list):
        value = _contents(tree, value)
    if isinstance(value, Mapping) and tree.kind not in ("tuple", "list"):
        if unknown := [
            key for key in value if key not in tree.keys and not (tree.kind == "record" and value[key] is None)
        ]:
            owner = f"`{path}` has no key" if path else "the program has no argument"
            raise InputError(f"{owner} {_listed(unknown)}; it takes {_listed(tree.keys) or 'none'}")
        return [value.get(key, _ABSENT) for key in tree.keys]
    if isinstance(value, tuple | list) and tree.kind != "dict" and len(value) == len(tree.children):
        return value
    if tree.kind == "record":
        return [getattr(value, str(key), _ABSENT) for key in tree.keys]
    wanted = (
        f"a dict with the keys {_listed(tree.keys)}"
        if tree.kind == "dict"
        else f"a {tree.kind} of {len(tree.children)}"
    )
    found = f"{type(value).__name__} of {len(value)}" if isinstance(value, tuple | list) else type(value).__name__
    raise InputError(f"`{path}` must be {wanted}, not a {found}")


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _contents(tree: Tree, value: Any) -> Any:
    """What an object holds, where its attributes do not show that."""
    if tree.type_name == "DynamicCache" and hasattr(value, "layers"):
        layers = [layer for layer in value.layers if layer.keys is not None]
        return {"key_cache": [layer.keys for layer in layers], "value_cache": [layer.values for layer in layers]}
    registered = torch_private.pytree_nodes.get(type(value)) if "torch" in sys.modules else None
    if registered is None or (tree.kind == "record" and all(hasattr(value, str(key)) for key in tree.keys)):
        return value
    return registered.flatten_fn(value)[0]


def _listed(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)
