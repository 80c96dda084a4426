"""The nodes that the native kernels serve, and the layouts in which they take them."""

from exjax.backends.cpu.kernels import attention, cache, fused, single  # noqa: F401
from exjax.backends.cpu.kernels.registries import FOR_INFERENCE, FOR_TRAINING

__all__ = ["FOR_INFERENCE", "FOR_TRAINING"]
