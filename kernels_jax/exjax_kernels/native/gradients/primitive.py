"""The native layers of a training step. Native code serves the value and the gradient of each, on one CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from exjax_kernels import jax_private
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.primitive import FastLayer, Gradients, Wanted

__all__ = ["Gradients", "TrainingLayer", "Wanted"]


@dataclass(frozen=True)
class TrainingLayer(FastLayer):
    """It keeps nothing for its gradient but its inputs."""

    cpu: Cpu

    def takes(self, arrays: Sequence[Array]) -> bool:
        return all(jax.typeof(array).sharding.mesh.empty for array in arrays)

    def runs_in(self, lowering: Any) -> bool:
        """XLA cannot split a native call between devices, and an export cannot hold one."""
        return jax_private.runs_here_on_one_cpu(lowering)
