"""All that decides what a program compiles to: its content, the user's kernels, the software and the machine."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jaxlib
import llvmlite
import numpy as np
import xxhash

from exjax._support.deferred import blocks
from exjax._support.jax_settings import current_settings
from exjax._support.mapped import file_of, unchecked
from exjax._support.memory import collector_paused
from exjax._support.store import NOTE, Store, digest, own_version
from exjax.runtime.cache.codec import Encoder, NotCacheable, as_bytes
from exjax_ir.program import Program
from exjax_kernels.jax_private import compiler_state
from exjax_kernels.native.runtime import cpu
from exjax_kernels.registry import Registry, users_kernels

_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")


@collector_paused()
def content_key(program: Program, store: Store) -> str:
    """The same for equal programs, wherever they come from. Attachments change no code, and may be megabytes long."""
    encode = Encoder()
    structure, arrays = json.dumps(encode(replace(unchecked(program), attachments={}))), encode.arrays
    mapped = iter(_mapped_keys([array for array in arrays if file_of(array)], store))
    return digest(structure, [next(mapped) if file_of(array) else array_key(array) for array in arrays])


def _mapped_keys(arrays: Sequence[np.ndarray], store: Store) -> list[str]:
    """The keys of arrays that lie in files. A note in the cache spares reading them again until a file changes."""
    homes: list[Any] = [file_of(array) for array in arrays]
    identities = {file: file.identity() for file in homes}
    for file in identities:
        file.check_unchanged()
    places = [(identities[file], file.offset_of(x), x.shape, x.strides, x.itemsize) for file, x in zip(homes, arrays)]
    name = digest(own_version(), places) + NOTE
    can_note = bool(arrays) and all(identities.values())
    if can_note and (note := store.read(name)):
        for file in identities:
            file.is_checked = True
        return note.header
    for file in identities:
        file.check()
    keys = [array_key(array) for array in arrays]
    if can_note and all(file.identity() == identity for file, identity in identities.items()):
        with contextlib.suppress(OSError):  # which writing the program itself reports
            store.write(name, keys)
    return keys


def array_key(array: Any) -> str:
    hasher = xxhash.xxh3_128()
    for _, block in blocks(array):
        hasher.update(as_bytes(block).data)
    return hasher.hexdigest()


def kernels_key(registry: Registry) -> Any:
    if not (kernels := users_kernels(registry)):
        return None
    from exjax.runtime.cache.kernels import describe_kernels

    return describe_kernels(kernels)


def machine_key(device: jax.Device) -> str:
    """The software, its settings at this moment, and the hardware. It leaves out how many threads there are."""
    versions = own_version(), jax.__version__, jaxlib.__version__, llvmlite.__version__, np.__version__
    # XLA reads its flags only once, so the variable may no longer say what they are.
    if (compiler := compiler_state(device)) is None:
        raise NotCacheable("this JAX does not tell how it compiles")
    settings = sorted(current_settings().items()), compiler, [os.environ.get(name) for name in _VARIABLES]
    hardware = device.platform, device.device_kind, device.id, platform.machine()
    return digest(versions, settings, hardware, _processor() if device.platform == "cpu" else None)


def thread_count(device: jax.Device) -> int | None:
    """Code for a CPU splits its work among so many threads. Packed weights suit any number."""
    if device.platform != "cpu":
        return None
    host = cpu.host()
    return host.threads if isinstance(host, cpu.Cpu) else cpu.available_threads()


def _processor() -> Any:
    """XLA's code is for all that the processor can do. A backend's own key has what its kernels use."""
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
