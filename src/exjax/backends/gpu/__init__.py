"""GPUs. XLA compiles every op, and calls cuDNN for attention where it can."""

import jax

from exjax.backends.xla import XlaBackend
from exjax.lowering.backend import Backend
from exjax_kernels.features import FEATURES
from exjax_kernels.registry import Ability, Registry


class GpuBackend(XlaBackend):
    features = XlaBackend.features | {"ampere"}

    def kernels(self, needs: Ability) -> Registry:
        from exjax.backends.gpu.attention import registry

        return registry


def choose(native: bool, needs: Ability) -> Backend:
    """It has no code of exjax's own for `native=False` to leave out."""
    return GpuBackend()


def compute_capability() -> float:
    """0 without an NVIDIA GPU: JAX asks cuDNN for its version while tracing, so it cannot be lowered elsewhere."""
    device = jax.devices()[0]
    return float(device.compute_capability) if "nvidia" in device.device_kind.lower() else 0


FEATURES["ampere"] = lambda: compute_capability() >= 8
