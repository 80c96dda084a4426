"""What a kernel may need of the machine, beyond its platform. Each is looked for only when a kernel asks."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from exjax_ir.errors import warn


@functools.cache
def has_vnni() -> bool:
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return not {"AVX512_CLX", "AVX512_ICL"}.isdisjoint(found)


def compute_capability() -> float:
    """0 without an NVIDIA GPU: JAX asks cuDNN for its version while tracing, so it cannot be lowered elsewhere."""
    device = jax.devices()[0]
    return float(device.compute_capability) if "nvidia" in device.device_kind.lower() else 0


@functools.cache
def runs_native_code() -> bool:
    from exjax_kernels.native.runtime import launch

    if reason := launch.why_unavailable():
        warn(f"exjax's native kernels are off, and XLA's serve in their place: {reason}")
    return not reason


FEATURES: dict[str, Callable[[], bool]] = {
    "native": runs_native_code,
    "vnni": has_vnni,
    "ampere": lambda: compute_capability() >= 8,
}
