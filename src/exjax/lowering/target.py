"""What a program is lowered for: the kernels, the platform and its backend, and what the caller needs of the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax import lax

from exjax.lowering.backend import Backend
from exjax.lowering.missing import missing_kernels
from exjax.lowering.shardings import Shardings
from exjax_ir.graph import DELEGATE, Graph, Node
from exjax_ir.traits import Trait
from exjax_kernels.context import Context, Effects
from exjax_kernels.dtypes import FLOATS
from exjax_kernels.registry import Ability, Kernel, KernelKey, Registry, default_registry, is_ours

PRECISIONS = {"highest": lax.Precision.HIGHEST, "tf32": lax.Precision.HIGH, "bfloat16": lax.Precision.DEFAULT}


@dataclass(frozen=True)
class Target:
    """`needs` is what the caller will do with the result. `exjax.backends.make_target` chooses the backend.

    The weights in `kept` stay as they are, neither folded nor rearranged; for training, all do. With `delegates`, exjax
    owns the `jit`. `variants` holds the choices of tuning: the variant of kernel for a node, by the node's name.
    Methods that are lowered with one `folded` keep there what they fold or widen, and so share it. `dtype` is the
    floating type to compute in, if not the export's, and `checkpointed` has the modules that a gradient computes
    again. If those are the repeated blocks, `policy` says what it saves of them. With `forward_derivative`, a gradient
    passes where a backward is lost. `shardings` is for `to_jax`.
    """

    registry: Registry = default_registry
    platform: str = "cpu"
    backend: Backend = field(default_factory=Backend)
    precision: str = "highest"
    needs: Ability = Ability.NONE
    kept: frozenset[str] = frozenset()
    delegates: bool = True
    variants: Mapping[str, str] = field(default_factory=dict)
    folded: dict[Any, Any] | None = field(default=None, compare=False, repr=False)
    dtype: np.dtype | None = None
    checkpointed: frozenset[str] = frozenset()
    policy: Callable[..., Any] | None = None
    forward_derivative: bool = False
    shardings: Shardings | None = None

    @property
    def is_trainable(self) -> bool:
        return Ability.DIFFERENTIATE in self.needs

    def inside(self, node: Node) -> Target:
        """The target for the node's nested graphs."""
        return replace(self, needs=Ability.ALL) if node.has(Trait.TRANSFORMS) else self

    def context(self, effects: Effects | None = None) -> Context:
        precision, machine = PRECISIONS[self.precision], self.backend.machine
        return Context(self.platform, precision, effects or Effects(), machine=machine, policy=self.policy)

    @cached_property
    def _backend_kernels(self) -> Registry:
        return self.backend.kernels(self.needs)

    def _suitable(self, node: Node, key: KernelKey) -> Iterator[Kernel]:
        """The best first. The backend's kernels go before the first of ours in the registry."""
        general = self.registry.candidates(node.op, key, node, self.platform)
        special = self._backend_kernels.candidates(node.op, key, node, self.platform)
        first_of_ours = next((index for index, kernel in enumerate(general) if is_ours(kernel)), len(general))
        return filter(self._can_use, [*general[:first_of_ours], *special, *general[first_of_ours:]])

    def _can_use(self, kernel: Kernel) -> bool:
        has_features = all(map(self.backend.offers, kernel.features)) and kernel.runs_here()
        return self.needs in kernel.abilities and has_features

    def select(self, node: Node) -> Kernel | None:
        return next(self._suitable(node, KernelKey.of(node)), None)

    def in_any_layout(self, node: Node) -> list[Kernel]:
        """The best kernel for each way to lay out the node's operands, the best of them first."""
        own = KernelKey.of(node)
        kernels = *self._backend_kernels.kernels(node.op), *self.registry.kernels(node.op)
        keys = (kernel.key for kernel in kernels if _kinds(kernel.key) == _kinds(own))
        best = filter(None, (next(self._suitable(node, key), None) for key in dict.fromkeys([own, *keys])))
        return sorted(best, key=lambda kernel: (not is_ours(kernel), kernel.specificity), reverse=True)

    def candidates(self, node: Node) -> list[Kernel]:
        """The kernels that can stand for each other on the node, the default first. A user's replaces its namesake."""
        first, *others = self._suitable(node, KernelKey.of(node))
        alike = {first.variant: first}
        for kernel in others:
            if (kernel.key, kernel.layout, kernel.host) == (first.key, first.layout, first.host):
                alike.setdefault(kernel.variant, kernel)
        return list(alike.values())

    def kernel(self, node: Node) -> Kernel:
        if (default := self.select(node)) is None:
            raise missing_kernels([node])
        if node.name not in self.variants:
            return default
        return next((kernel for kernel in self.candidates(node) if kernel.variant == self.variants[node.name]), default)

    def is_overridden(self, node: Node) -> bool:
        """Whether a user's kernel serves the node, or will in `dtype`. Passes leave it, or that would not be called."""
        if not self._has_users_kernel(node):
            return False
        keys = [KernelKey.of(node)]
        if self.dtype is not None:
            keys.append(KernelKey(replace(m, dtype=self.dtype) if m.dtype in FLOATS else m for m in keys[0]))
        best = (next(self._suitable(node, key), None) for key in keys)
        return any(kernel and not is_ours(kernel) for kernel in best)

    def may_be_overridden(self, node: Node) -> bool:
        """Whether a user's kernel might serve the node once its operands are laid out."""
        return self._has_users_kernel(node) and not all(map(is_ours, self.in_any_layout(node)))

    def _has_users_kernel(self, node: Node) -> bool:
        return not all(map(is_ours, self.registry.kernels(node.op)))

    def needs_host(self, node: Node) -> bool:
        nested = any(self.needs_host(inner) for graph in node.subgraphs for inner in graph.nodes)
        return nested or (node.op != DELEGATE and self.kernel(node).host)

    def check_supported(self, graph: Graph, is_retyped: bool = False) -> None:
        """With a `dtype`, a user's kernel may be only for the new types, so its ops wait for the graph to have them."""
        nodes = (node for node in graph.walk() if node.op != DELEGATE)
        due = (node for node in nodes if is_retyped == (self.dtype is not None and self._has_users_kernel(node)))
        if missing := [node for node in due if self.select(node) is None]:
            raise missing_kernels(missing)


def _kinds(key: KernelKey) -> list[tuple[Any, int]]:
    return [(meta.dtype, len(meta.dim_order)) for meta in key]
