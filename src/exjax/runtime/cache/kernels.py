"""Describing a user's kernels by their code and by all that it can reach, so that a change to either is seen."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from importlib import metadata
from typing import Any

import jax
import numpy as np

from exjax.runtime.cache.codec import OUR_PACKAGES, NotCacheable
from exjax.runtime.cache.keys import array_key
from exjax_kernels.registry import Kernel

_VALUES = (bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, enum.Enum, type(None), type(...))
_NOT_CODE = ("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__firstlineno__", "_abc_impl")
# Code that has one of these names may read any environment variable.
_ENVIRONMENT = ("environ", "environb", "getenv", "getenvb")
_MOST_OBJECTS = 20_000


def describe_kernels(kernels: Sequence[Kernel]) -> Any:
    """A host kernel is called afresh in each process, so only what it declares matters."""
    describe = _Describer()
    try:
        return [
            [describe(getattr(kernel, f.name)) for f in dataclasses.fields(kernel) if f.name != "fn" or not kernel.host]
            for kernel in kernels
        ]
    except RecursionError as error:
        raise NotCacheable("a kernel reaches objects that nest too deep to compare") from error


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, Set[str]], tuple[int, Any]] = {}

    def __call__(self, item: Any, names: Set[str] = frozenset()) -> Any:
        """`names` are those that the code in hand reads, which may be attributes of a module."""
        if isinstance(item, _VALUES):
            return repr(item)
        key = id(item), names if isinstance(item, types.ModuleType) else frozenset[str]()
        if key in self._seen:
            return self._seen[key][0]
        if len(self._seen) == _MOST_OBJECTS:
            raise NotCacheable(f"a kernel reaches more than {_MOST_OBJECTS:,} objects")
        self._seen[key] = len(self._seen), item
        return _installed(item) or [type(item).__name__, *(self(part, names) for part in self._parts(item, names))]

    def _parts(self, item: Any, names: Set[str]) -> Iterator[Any]:
        match item:
            case np.ndarray() | jax.Array() if item.dtype != object:
                yield from (item.dtype, item.shape, array_key(item))
            case Mapping():
                yield from item.items()
            case tuple() | list():
                yield from item
            case Set():
                yield from sorted(item, key=repr)
            case types.CodeType():
                yield from (item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_exceptiontable)
            case types.FunctionType():
                used = frozenset(_names(item.__code__))
                cells = [_content(cell) for cell in item.__closure__ or ()]
                shared = {} if _library(item.__globals__.get("__name__")) else item.__globals__
                # What it imports for itself counts as well, if that can be seen without importing it.
                reached = [scope[name] for name in sorted(used) for scope in (shared, sys.modules) if name in scope]
                if not used.isdisjoint(_ENVIRONMENT) and shared:
                    reached.append(os.environ)
                yield from (item.__code__, item.__defaults__, item.__kwdefaults__, vars(item))
                yield repr([self(part, used) for part in (*cells, *reached)])
            case types.ModuleType():
                yield {name: vars(item)[name] for name in sorted(names & vars(item).keys())}
            case types.MethodType():
                yield from (item.__func__, item.__self__)
            case functools.partial():
                yield from (item.func, item.args, item.keywords)
            case property():
                yield item.fget
            case type():
                yield item.__bases__
                yield {name: part for name, part in vars(item).items() if name not in _NOT_CODE}
            case types.MemberDescriptorType() | dataclasses.Field():
                pass
            case _ if dataclasses.is_dataclass(item):
                yield from (type(item), *(getattr(item, field.name) for field in dataclasses.fields(item)))
            case _ if hasattr(item, "__wrapped__"):  # as by `jax.jit`
                yield from (item.__wrapped__, getattr(item, "__dict__", None))
            case _ if hasattr(item, "__dict__") and not _library(type(item).__module__):
                yield from (type(item), vars(item))
            case _:
                raise NotCacheable(f"a kernel reaches a {type(item).__name__}, whose changes cannot be seen")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _installed(item: Any) -> tuple[str, ...] | None:
    """A module of an installed package, or what it exports, is known by its name and the package's version."""
    if isinstance(item, types.ModuleType):
        module, name = item.__name__, ""
    else:
        module, name = getattr(item, "__module__", ""), getattr(item, "__name__", "")
        if not isinstance(name, str) or getattr(sys.modules.get(module), name, None) is not item:
            return None
    return (module, name, version) if (version := _library(module)) else None


@functools.cache
def _library(module: str | None) -> str | None:
    """The version of the module's package; `None` for the user's own code, which may change at any time."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package in (*OUR_PACKAGES, "jax", "jaxlib", "numpy"):
        return sys.version  # the key has the others' versions anyway
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    if not path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))):
        return None
    return " ".join(map(metadata.version, metadata.packages_distributions().get(package, ()))) or None
