"""Kernels, and the registry that chooses one for a node by dtype and dim order."""

from __future__ import annotations

import difflib
import enum
import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from exjax_ir.arrays import to_dtype
from exjax_ir.errors import RegistryError
from exjax_ir.graph import Node
from exjax_ir.layout import Layout, Order
from exjax_ir.op_def import is_listed
from exjax_ir.ops import OpName
from exjax_ir.traits import Trait
from exjax_kernels.features import FEATURES

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class TensorMeta:
    dtype: np.dtype
    dim_order: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", to_dtype(self.dtype))
        object.__setattr__(self, "dim_order", tuple(self.dim_order))

    def __repr__(self) -> str:
        return f"{self.dtype.name}@{''.join(map(str, self.dim_order))}"


class KernelKey(tuple[TensorMeta, ...]):
    """One `TensorMeta` for each tensor argument that is present. The empty key marks the fallback."""

    @classmethod
    def of(cls, node: Node) -> KernelKey:
        return cls(TensorMeta(value.tensor.dtype, value.tensor.dim_order) for value in node.tensors)

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self))})" if self else "fallback"


FALLBACK = KernelKey()


class Ability(enum.Flag):
    """What JAX can do with a kernel besides run it: what a kernel has, and what a caller needs."""

    NONE = 0
    DIFFERENTIATE = enum.auto()
    BATCH = enum.auto()
    SHARD = enum.auto()
    EXPORT = enum.auto()
    ALL = DIFFERENTIATE | BATCH | SHARD | EXPORT


# The layout of each argument by name, a list of them for a list of tensors; and the dim order of the results.
Declared = tuple[Mapping[str, Layout | list[Layout]], Order]


@dataclass(frozen=True)
class Kernel:
    """`fn` takes the op's arguments by schema name, and a `Context` if it has a parameter `ctx` or `context`.

    A keyed kernel gets arrays whose axes are in the key's dim orders, and returns results in the order of its first
    tensor. In place of a key, `layout` may declare orders and packed forms for each node. A `host` kernel gets NumPy
    arrays and runs between delegates, so its result's size may depend on them; the arguments that it only `moves` may
    be JAX's tracers too. A kernel serves only where the machine has all its `features`, and the caller needs no more
    than its `abilities`.

    The kernel of a custom op that `writes` to arguments returns their new values, after the op's own results.
    """

    name: str
    fn: Callable[..., Any]
    key: KernelKey = FALLBACK
    variant: str = ""
    condition: Callable[[Node], bool] | None = None
    platforms: tuple[str, ...] = ()
    host: bool = False
    layout: Callable[[Node], Declared] | None = None
    features: tuple[str, ...] = ()
    abilities: Ability = Ability.ALL
    moves: tuple[str, ...] = ()
    writes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))
        object.__setattr__(self, "key", KernelKey(self.key))
        object.__setattr__(self, "platforms", tuple(self.platforms))
        object.__setattr__(self, "features", tuple(self.features))
        if self.writes is not None:
            object.__setattr__(self, "writes", (self.writes,) if isinstance(self.writes, str) else tuple(self.writes))
        if unknown := set(self.features) - FEATURES.keys():
            raise RegistryError(f"{self.name} needs {unknown.pop()!r}, but the features are {', '.join(FEATURES)}")

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.fn).parameters)

    @property
    def specificity(self) -> tuple[bool, ...]:
        # A variant that asks for nothing is only a candidate for tuning.
        asks = self.layout, self.key, self.condition, self.platforms, self.features
        return *map(bool, asks), not self.variant

    def applies(self, node: Node | None, platform: str | None) -> bool:
        if self.platforms and platform not in self.platforms:
            return False
        return self.condition is None or (node is not None and self.condition(node))

    def runs_here(self) -> bool:
        return all(FEATURES[feature]() for feature in self.features)

    def __repr__(self) -> str:
        return " ".join(
            filter(None, [self.name, "" if self.layout else repr(self.key), self.variant, "on the host" * self.host])
        )


Table = dict[str, list[Kernel]]


class Registry:
    """Kernels by op name. They come before those of `parent`, and hide none of them."""

    def __init__(self, parent: Registry | None = None) -> None:
        self.parent = parent
        self._table: Table = {}

    @cached_property
    def _kernels(self) -> Table:
        return self._table

    def register_kernels(self, kernels: Iterable[Kernel]) -> None:
        """Register all of `kernels`, or none of them."""
        _add(self._kernels, kernels)

    def register(
        self, *names: str | OpName, key: Sequence[TensorMeta] = (), keys: Iterable[KernelKey] = (), **options: Any
    ) -> Callable[[Function], Function]:
        """Decorate the kernel of each op in `names`, for one `key` or several `keys`; `options` are `Kernel`'s."""
        pairs = list(itertools.product(names, list(keys) or [KernelKey(key)]))

        def decorate(fn: Function) -> Function:
            self.register_kernels(Kernel(str(name), fn, key, **options) for name, key in pairs)
            return fn

        return decorate

    def over(self, parent: Registry) -> Registry:
        """These kernels, backed by those of `parent`."""
        layered = Registry(self.parent.over(parent) if self.parent else parent)
        layered._table = {name: list(kernels) for name, kernels in self._kernels.items()}
        return layered

    def names(self) -> set[str]:
        return {*self._kernels, *(self.parent.names() if self.parent else ())}

    def kernels(self, name: str) -> list[Kernel]:
        return self._kernels.get(name, []) + (self.parent.kernels(name) if self.parent else [])

    def candidates(
        self, name: str, meta: Sequence[TensorMeta] = (), node: Node | None = None, platform: str | None = None
    ) -> list[Kernel]:
        """The kernels that apply: these, the most specific first, and then the parent's."""
        keys = KernelKey(meta), FALLBACK
        found = [k for k in self._kernels.get(str(name), ()) if k.key in keys and k.applies(node, platform)]
        found.sort(key=lambda kernel: kernel.specificity, reverse=True)
        return found + (self.parent.candidates(name, meta, node, platform) if self.parent else [])

    def best(self, name: str, meta: Sequence[TensorMeta] = ()) -> Kernel | None:
        """For a call outside any graph. For a node, a `Target` chooses."""
        return next((kernel for kernel in self.candidates(name, meta) if kernel.runs_here()), None)

    def has_op_function(self, name: str, meta: Sequence[TensorMeta] = ()) -> bool:
        return self.best(name, meta) is not None

    def get_op_function(self, name: str, meta: Sequence[TensorMeta] = ()) -> Callable[..., Any]:
        if best := self.best(name, meta):
            return best.fn
        if keys := dict.fromkeys(repr(kernel.key) for kernel in self.kernels(str(name))):
            raise RegistryError(f"{name} has no kernel for {KernelKey(meta)}; its keys are {', '.join(keys)}")
        near = difflib.get_close_matches(str(name), self.names())
        raise RegistryError(f"no kernel is named {name}" + (f"; near names are {', '.join(near)}" if near else ""))


def _add(table: Table, kernels: Iterable[Kernel]) -> None:
    changed: Table = {}
    for kernel in kernels:
        peers = changed.setdefault(kernel.name, list(table.get(kernel.name, ())))
        if any(peer.variant == kernel.variant and peer.key == kernel.key for peer in peers):
            raise RegistryError(f"the kernel {kernel} is registered twice; give it another key or variant")
        peers.append(kernel)
    table.update(changed)


class _DefaultRegistry(Registry):
    """Imports our kernels when it is first used, which a start from the cache never does."""

    @cached_property
    def _kernels(self) -> Table:
        package = importlib.import_module("exjax_kernels.xla")
        for family in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(family.name)
        return self._table


default_registry: Registry = _DefaultRegistry()


class _Ours(Kernel):
    pass


def is_ours(kernel: Kernel) -> bool:
    """A user may register in the default registry too."""
    return isinstance(kernel, _Ours)


def users_kernels(registry: Registry | None) -> list[Kernel]:
    """All that are not ours, which it does not import."""
    if registry is None:
        return []
    own = itertools.chain.from_iterable(registry._table.values())
    return [*itertools.filterfalse(is_ours, own), *users_kernels(registry.parent)]


def kernel(
    *names: str, keys: Iterable[KernelKey] = (), registry: Registry = default_registry, **options: Any
) -> Callable[[Function], Function]:
    """Decorate one of our kernels. It runs on the host if its op does. A backend gives a `registry` of its own."""
    pairs = list(itertools.product(names, list(keys) or [FALLBACK]))

    def decorate(fn: Function) -> Function:
        ours = (_Ours(name, fn, key, **{"host": is_listed(name, Trait.HOST), **options}) for name, key in pairs)
        _add(registry._table, ours)
        return fn

    return decorate


def keys(dtypes: Iterable[Any], *signatures: Sequence[Sequence[int]]) -> list[KernelKey]:
    """A key for each dtype and each signature, which gives the dim order of every tensor argument."""
    return [KernelKey(TensorMeta(dtype, tuple(order)) for order in orders) for dtype in dtypes for orders in signatures]
