"""What a program is lowered for: a registry, a platform and a precision."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from jax import lax

from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.graph import DELEGATE, Graph, Node
from exjax_kernels.context import Context, Effects
from exjax_kernels.registry import Kernel, KernelKey, Registry, default_registry

_PLACES_SHOWN = 5
_PRECISIONS = {"highest": lax.Precision.HIGHEST, "tf32": lax.Precision.HIGH, "bfloat16": lax.Precision.DEFAULT}


@dataclass(frozen=True)
class Target:
    """`variants` holds the choices of tuning: the variant of kernel for a node, by the node's name."""

    registry: Registry = default_registry
    platform: str = "cpu"
    precision: str = "highest"
    variants: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, registry: Registry | None, platform: str, precision: str = "highest") -> Target:
        """A user's kernels come first, and ours serve the rest."""
        if not isinstance(registry, Registry | None):
            raise InputError(f"registry= must be an exjax.kernels.Registry, not {type(registry).__name__}")
        name = "highest" if precision in (None, "float32") else precision
        if not isinstance(name, str) or name not in _PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
        return cls(registry.over(default_registry) if registry else default_registry, platform, name)

    def context(self, effects: Effects | None = None) -> Context:
        return Context(self.platform, _PRECISIONS[self.precision], effects or Effects())

    def candidates(self, node: Node) -> list[Kernel]:
        """The kernels that can stand for each other on the node, the default first."""
        kernels = self.registry.candidates(node.op, KernelKey.of(node), node, self.platform)
        return [kernel for kernel in kernels if (kernel.key, kernel.host) == (kernels[0].key, kernels[0].host)]

    def kernel(self, node: Node) -> Kernel:
        if kernels := self.candidates(node):
            return next((kernel for kernel in kernels if kernel.variant == self.variants.get(node.name)), kernels[0])
        raise _missing([node])

    def is_overridden(self, node: Node) -> bool:
        """Whether a user's kernel serves the node. Passes leave it as it is, or that kernel would not be called."""
        if self.registry is default_registry:
            return False
        return self.registry.select(node, self.platform) is not default_registry.select(node, self.platform)

    def needs_host(self, node: Node) -> bool:
        nested = any(self.needs_host(inner) for graph in node.subgraphs for inner in graph.nodes)
        return nested or (node.op != DELEGATE and self.kernel(node).host)

    def check_supported(self, graph: Graph) -> None:
        nodes = (node for node in graph.walk() if node.op != DELEGATE)
        if missing := [node for node in nodes if self.registry.select(node, self.platform) is None]:
            raise _missing(missing)


def _missing(nodes: list[Node]) -> UnsupportedError:
    by_op = defaultdict(list)
    for node in nodes:
        by_op[node.op].append(node)
    lines = [f"there is no kernel for {len(by_op)} of the program's ops:"]
    for op, uses in by_op.items():
        places = list(dict.fromkeys(str(node.source) or f"node {node.name}" for node in uses))
        lines.append(f"  {op} on {KernelKey.of(uses[0]) or 'no tensors'}, used {len(uses)}×")
        lines += [f"    {place}" for place in places[:_PLACES_SHOWN]]
        lines += [f"    and {len(places) - _PLACES_SHOWN} more places"] * (len(places) > _PLACES_SHOWN)
    parameters = ", ".join(re.sub(r"^from$", "from_", name) for name in nodes[0].args)
    example = f"""Register a JAX function for each, like this:
    registry = exjax.kernels.Registry()

    @registry.register("{nodes[0].op}")
    def my_kernel({parameters}): ...

    run = exjax.compile(program, registry=registry)"""
    return UnsupportedError("\n".join([*lines, example]))
