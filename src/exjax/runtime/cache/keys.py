"""All that decides what a program compiles to: its content, the user's kernels, the software and the machine."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from typing import Any

import jax
import jaxlib
import llvmlite
import numpy as np
import xxhash

from exjax._support.mapped import file_of, origin_of
from exjax._support.store import Store, digest, own_version
from exjax.runtime.cache.codec import Encoder
from exjax_ir.program import Program
from exjax_kernels.native import cpu

# The settings of JAX that reach the code of a kernel.
_SETTINGS = ("default_matmul_precision", "threefry_partitionable", "disable_most_optimizations")
_CHUNK_BYTES = 2**23


def content_key(program: Program, store: Store) -> str:
    """The same for equal programs, wherever they come from. A note spares reading a file again that has not changed."""
    origin = origin_of(program)
    if origin and (note := store.read(origin)):
        return note.header
    key = digest(json.dumps(Encoder(array_key)(program)))
    if origin:
        with contextlib.suppress(OSError):  # which writing the program itself reports
            store.write(origin, key)
    return key


def array_key(array: Any) -> str:
    hasher, array = xxhash.xxh3_128(), np.atleast_1d(np.asarray(array))
    file, rows = file_of(array), max(len(array) * _CHUNK_BYTES // max(array.nbytes, 1), 1)
    # Some rows at a time, so that neither a copy nor the file's pages add up.
    for start in range(0, len(array) if array.size else 0, rows):
        part = array[start : start + rows]
        hasher.update(np.ascontiguousarray(part, part.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data)
        if file and part.nbytes > _CHUNK_BYTES // 128:
            file.release()
    return hasher.hexdigest()


def machine_key(device: jax.Device) -> str:
    versions = own_version(), jax.__version__, jaxlib.__version__, llvmlite.__version__, np.__version__
    settings = os.environ.get("XLA_FLAGS", ""), [getattr(jax.config, f"jax_{name}", None) for name in _SETTINGS]
    hardware = device.platform, device.device_kind, device.id, device.client.platform_version, platform.machine()
    return digest(versions, settings, hardware, _processor() if device.platform == "cpu" else None)


def _processor() -> Any:
    """XLA's code, too, is for all that the processor can do, which native kernels may not use or not support."""
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), cpu.host()
