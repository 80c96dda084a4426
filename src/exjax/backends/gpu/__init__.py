"""GPUs. XLA compiles every op. Our kernels give it products in forms that it fuses, and call cuDNN for attention."""

from exjax.backends.xla import XlaBackend
from exjax.lowering.backend import Backend, Passes
from exjax_ir.graph import Node
from exjax_ir.quantization import Quantization
from exjax_ir.traits import Trait
from exjax_kernels.registry import Ability, Registry


class GpuBackend(XlaBackend):
    multiplies_halves = True

    def offers(self, feature: str) -> bool:
        return feature == "ampere" or super().offers(feature)

    def passes(self, needs: Ability) -> Passes:
        from exjax.backends.gpu.transposes import transpose_weights

        return Passes(fusion=[transpose_weights, *super().passes(needs).fusion])

    def kernels(self, needs: Ability) -> Registry:
        from exjax.backends.gpu import attention, experts, linear

        return attention.registry.over(linear.registry).over(experts.registry)

    def reads_narrow(self, needs: Ability, layer: Node, weight: Quantization, depth: int) -> bool:
        return Ability.DIFFERENTIATE not in needs and not layer.has(Trait.CONVOLUTION)


def choose(native: bool, needs: Ability) -> Backend:
    """It has no code of exjax's own for `native=False` to leave out."""
    return GpuBackend()
