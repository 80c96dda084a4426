"""Kernels, and the registry that chooses one for a node by dtype and dim order."""

from __future__ import annotations

import difflib
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from exjax_ir.arrays import to_dtype
from exjax_ir.errors import RegistryError
from exjax_ir.graph import Node
from exjax_ir.ops import OpName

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


@dataclass(frozen=True)
class Kernel:
    """`fn` takes the op's arguments by schema name, and a `Context` if it has a parameter `ctx` or `context`.

    A keyed kernel gets arrays whose axes are in the key's dim orders, and returns results in the order of its first
    tensor. A `host` kernel gets NumPy arrays and runs between delegates, so its result's size may depend on them.
    """

    name: str
    fn: Callable[..., Any]
    key: KernelKey = FALLBACK
    variant: str = ""
    condition: Callable[[Node], bool] | None = None
    platforms: tuple[str, ...] = ()
    host: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))
        object.__setattr__(self, "key", KernelKey(self.key))
        object.__setattr__(self, "platforms", tuple(self.platforms))

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.fn).parameters)

    @property
    def specificity(self) -> tuple[bool, ...]:
        # A variant with no condition and no platform is only a candidate for tuning.
        return bool(self.key), self.condition is not None, bool(self.platforms), not self.variant

    def applies(self, node: Node | None, platform: str | None) -> bool:
        if self.platforms and platform not in self.platforms:
            return False
        return self.condition is None or (node is not None and self.condition(node))

    def __repr__(self) -> str:
        return " ".join(filter(None, [self.name, repr(self.key), self.variant, "on the host" * self.host]))


class Registry:
    """Kernels by op name. A lookup that finds nothing here goes on to `parent`."""

    def __init__(self, parent: Registry | None = None) -> None:
        self.parent = parent
        self._kernels: dict[str, dict[KernelKey, list[Kernel]]] = {}

    def register_kernels(self, kernels: Iterable[Kernel]) -> None:
        """Register all of `kernels`, or none of them."""
        batch: dict[tuple[str, KernelKey, str], Kernel] = {}
        for kernel in kernels:
            identity = kernel.name, kernel.key, kernel.variant
            peers = self._kernels.get(kernel.name, {}).get(kernel.key, [])
            if identity in batch or any(peer.variant == kernel.variant for peer in peers):
                raise RegistryError(f"the kernel {kernel} is registered twice; give it another key or variant")
            batch[identity] = kernel
        for kernel in batch.values():
            self._kernels.setdefault(kernel.name, {}).setdefault(kernel.key, []).append(kernel)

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
        layered._kernels = {name: {k: list(v) for k, v in keyed.items()} for name, keyed in self._kernels.items()}
        return layered

    def names(self) -> set[str]:
        return {*self._kernels, *(self.parent.names() if self.parent else ())}

    def kernels(self, name: str) -> list[Kernel]:
        own = [kernel for peers in self._kernels.get(name, {}).values() for kernel in peers]
        return own + (self.parent.kernels(name) if self.parent else [])

    def candidates(
        self, name: str, meta: Sequence[TensorMeta] = (), node: Node | None = None, platform: str | None = None
    ) -> list[Kernel]:
        """The kernels that apply, the most specific first."""
        keyed = self._kernels.get(str(name), {})
        found = [k for key in {KernelKey(meta), FALLBACK} for k in keyed.get(key, ()) if k.applies(node, platform)]
        if not found and self.parent:
            return self.parent.candidates(name, meta, node, platform)
        return sorted(found, key=lambda kernel: kernel.specificity, reverse=True)

    def select(self, node: Node, platform: str) -> Kernel | None:
        return next(iter(self.candidates(node.op, KernelKey.of(node), node, platform)), None)

    def has_op_function(self, name: str, meta: Sequence[TensorMeta] = ()) -> bool:
        return bool(self.candidates(name, meta))

    def get_op_function(self, name: str, meta: Sequence[TensorMeta] = ()) -> Callable[..., Any]:
        if found := self.candidates(name, meta):
            return found[0].fn
        if keys := dict.fromkeys(repr(kernel.key) for kernel in self.kernels(str(name))):
            raise RegistryError(f"{name} has no kernel for {KernelKey(meta)}; its keys are {', '.join(keys)}")
        near = difflib.get_close_matches(str(name), self.names())
        raise RegistryError(f"no kernel is named {name}" + (f"; near names are {', '.join(near)}" if near else ""))


default_registry = Registry()
kernel = default_registry.register


def keys(dtypes: Iterable[Any], *signatures: Sequence[Sequence[int]]) -> list[KernelKey]:
    """A key for each dtype and each signature, which gives the dim order of every tensor argument."""
    return [KernelKey(TensorMeta(dtype, tuple(order)) for order in orders) for dtype in dtypes for orders in signatures]
