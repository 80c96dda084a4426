"""The kernel registry, JAX kernels for PyTorch's ops, and native ones for a CPU."""

import importlib
import pkgutil

from exjax_kernels import xla
from exjax_kernels.native import bindings

for _package in (xla, bindings):
    for _family in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_family.name)
