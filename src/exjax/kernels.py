"""The kernel registry."""

from exjax_kernels.context import Context
from exjax_kernels.registry import Kernel, KernelKey, Registry, TensorMeta, default_registry

__all__ = ["Context", "Kernel", "KernelKey", "Registry", "TensorMeta", "default_registry"]
