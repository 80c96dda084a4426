"""The kernel registry."""

import exjax.backends  # noqa: F401 - they add the features that a kernel may ask for
from exjax_kernels.context import Context
from exjax_kernels.out_variant import Dynamism, Out, call_out_variant
from exjax_kernels.registry import Ability, Kernel, KernelKey, Registry, TensorMeta, default_registry

__all__ = [
    "Ability",
    "Context",
    "Dynamism",
    "Kernel",
    "KernelKey",
    "Out",
    "Registry",
    "TensorMeta",
    "call_out_variant",
    "default_registry",
]
