"""GPUs. XLA compiles every op, and calls cuDNN for attention where it can."""

from exjax.backends.xla import XlaBackend
from exjax.lowering.backend import Backend
from exjax_kernels.registry import Ability, Registry


class GpuBackend(XlaBackend):
    def offers(self, feature: str) -> bool:
        return feature == "ampere" or super().offers(feature)

    def kernels(self, needs: Ability) -> Registry:
        from exjax.backends.gpu.attention import registry

        return registry


def choose(native: bool, needs: Ability) -> Backend:
    """It has no code of exjax's own for `native=False` to leave out."""
    return GpuBackend()
