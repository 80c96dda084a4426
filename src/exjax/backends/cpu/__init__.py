"""One CPU, with exjax's native kernels: `passes/` and `fusion/` make the nodes that `kernels/` serves."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from exjax.backends.xla import XLA, XlaBackend
from exjax.lowering.backend import Backend, Passes
from exjax_ir.errors import warn
from exjax_ir.graph import Node
from exjax_ir.quantization import Quantization
from exjax_ir.traits import Trait
from exjax_kernels.native.runtime import cpu
from exjax_kernels.registry import Ability, Registry


class CpuBackend(XlaBackend):
    """`machine` is a `Cpu`.

    Whether the process may run generated code shows only by compiling some, which a start from the cache cannot
    afford. So that is tried when passes or kernels are first asked for, and XLA's serve if it fails.
    """

    def offers(self, feature: str) -> bool:
        return runs_native_code() if feature == "native" else super().offers(feature)

    def passes(self, needs: Ability) -> Passes:
        if not runs_native_code():
            return super().passes(needs)
        from exjax.backends.cpu.passes import FOR_INFERENCE, FOR_TRAINING

        return FOR_TRAINING if Ability.DIFFERENTIATE in needs else FOR_INFERENCE

    def kernels(self, needs: Ability) -> Registry:
        """One that has a gradient packs its weights at every call, which pays only in training."""
        if not runs_native_code():
            return super().kernels(needs)
        if Ability.DIFFERENTIATE in needs:  # only then, since importing these would slow every first start
            from exjax.backends.cpu.kernels import training  # noqa: F401
        from exjax.backends.cpu.kernels import FOR_INFERENCE, FOR_TRAINING

        return FOR_TRAINING if Ability.DIFFERENTIATE in needs else FOR_INFERENCE

    def reads_narrow(self, needs: Ability, layer: Node, weight: Quantization, depth: int) -> bool:
        if Ability.DIFFERENTIATE in needs or not runs_native_code():
            return False
        from exjax_kernels.native.gemm.formats import is_known

        if layer.has(Trait.CONVOLUTION):
            return layer.output.tensor.rank <= 4
        return is_known(weight, depth) and (weight.is_fixed or bool(self.input_groups(weight, depth)))

    def input_groups(self, weight: Quantization, depth: int) -> Sequence[int]:
        from exjax_kernels.native.gemm.microkernels.rounded import input_groups

        return input_groups(weight, depth)

    @property
    def cache_key(self) -> str:
        """Plans and packed weights suit any number of threads."""
        return repr(replace(self.machine, threads=1))


def choose(native: bool, needs: Ability) -> Backend:
    """Native code can be neither sharded nor exported. In training, that shows only when the function is lowered."""
    if not native or needs in (Ability.SHARD, Ability.EXPORT):
        return XLA
    if isinstance(host := cpu.host(), str):
        _warn_once(host)
        return XLA
    return CpuBackend(host)


def runs_native_code() -> bool:
    from exjax_kernels.native.runtime import launch

    if reason := launch.why_unavailable():
        _warn_once(reason)
    return not reason


@functools.cache
def _warn_once(reason: str) -> None:
    warn(f"exjax's native kernels are off, and XLA's serve in their place: {reason}")
