"""The backend that leaves every op to XLA, and so serves any platform."""

from exjax.lowering.backend import Backend, Passes
from exjax_kernels.registry import Ability


class XlaBackend(Backend):
    def passes(self, needs: Ability) -> Passes:
        from exjax.passes.fuse.precision import lower_precision

        return Passes(fusion=[lower_precision])


class TpuBackend(XlaBackend):
    multiplies_halves = True


XLA = XlaBackend()
