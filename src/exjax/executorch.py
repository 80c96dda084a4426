"""exjax as an ExecuTorch backend. Importing this module imports torch and executorch."""

from exjax.interop.executorch import JaxBackend as JaxBackend
from exjax.interop.executorch import JaxPartitioner

__all__ = ["JaxPartitioner"]
