"""The kernel registry, and JAX kernels for PyTorch's ops."""

import importlib
import pkgutil

from exjax_kernels import ops

for _family in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)
