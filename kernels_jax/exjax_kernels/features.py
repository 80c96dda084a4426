"""What a kernel may need of the machine, beyond its platform. Each is looked for only when a kernel asks."""

import functools
from collections.abc import Callable

import jax
import numpy as np


@functools.cache
def has_vnni() -> bool:
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return not {"AVX512_CLX", "AVX512_ICL"}.isdisjoint(found)


def compute_capability() -> float:
    """0 without an NVIDIA GPU: JAX asks cuDNN for its version while tracing, so it cannot be lowered elsewhere."""
    device = jax.devices()[0]
    return float(device.compute_capability) if "nvidia" in device.device_kind.lower() else 0


# Whether the machine has each. In a program, the backend must offer it too: see `Backend.offers`.
FEATURES: dict[str, Callable[[], bool]] = {
    "vnni": has_vnni,
    "ampere": lambda: compute_capability() >= 8,
    "native": lambda: True,  # only a backend knows whether its native kernels are in use
}
