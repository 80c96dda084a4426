"""The kernel registry, and JAX kernels for PyTorch's ops."""

import importlib
import pkgutil

from exjax_kernels import xla

for _family in pkgutil.walk_packages(xla.__path__, f"{xla.__name__}."):
    importlib.import_module(_family.name)
