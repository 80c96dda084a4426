"""The backends, and the one place where a target gets one. Importing this package loads no pass and no kernel."""

from collections.abc import Callable
from typing import Any

from exjax.backends import cpu, gpu
from exjax.backends.xla import XLA, TpuBackend
from exjax.lowering.backend import Backend
from exjax.lowering.target import PRECISIONS, Target
from exjax_ir.errors import InputError
from exjax_kernels.registry import Ability, Registry, default_registry

# By JAX's name for the platform. Each gets the caller's `native=` and needs, and gives the backend that suits them.
_CHOOSERS: dict[str, Callable[[bool, Ability], Backend]] = {
    "cpu": cpu.choose,
    "gpu": gpu.choose,
    "tpu": lambda native, needs: TpuBackend(),
}


def make_target(
    registry: Registry | None,
    platform: str,
    precision: str = "highest",
    native: bool = True,
    needs: Ability = Ability.NONE,
    **options: Any,
) -> Target:
    """Checks what a user gave. Their kernels come first, and ours serve the rest. `options` are `Target`'s."""
    if not isinstance(registry, Registry | None):
        raise InputError(f"registry= must be an exjax.kernels.Registry, not {type(registry).__name__}")
    name = "highest" if precision in (None, "float32") else precision
    if not isinstance(name, str) or name not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if not isinstance(native, bool):
        raise InputError(f"native= must be True or False, not {native!r}")
    layered = registry.over(default_registry) if registry and registry is not default_registry else default_registry
    backend = _CHOOSERS[platform](native, needs) if platform in _CHOOSERS else XLA
    return Target(layered, platform, backend, name, needs, **options)
