"""The host's memory, which is the one limit on what a program may allocate, a device's, and Python's collector."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exjax_ir.errors import ExecutionError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Anything smaller is not worth the system calls.
_SMALL_BYTES = 2**26


def host_memory() -> float:
    """The least of the machine's memory, its container's, and this process's own limits."""
    if sys.platform == "win32":  # which does not overcommit, so too large an allocation just fails
        return math.inf
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def require_memory(size: int, what: str) -> None:
    if size > _SMALL_BYTES and size > (limit := host_memory()):
        raise ExecutionError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and there are only {limit / 2**30:.1f} GiB; "
            "use smaller inputs or a quantized model, and check that the file is not damaged"
        )


def free_device_memory(device: Any) -> int | None:
    """What JAX may still allocate there; `None` for a device that does not tell, such as a CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if stats.get("bytes_limit") else None


def is_out_of_memory(error: Exception) -> bool:
    """JAX raises XLA's status as a `JaxRuntimeError`, or from some calls as a `ValueError`."""
    return "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For building many objects that stay alive, which Python's collector would search for cycles again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
