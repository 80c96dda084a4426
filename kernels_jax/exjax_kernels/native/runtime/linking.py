"""Loads object code for XLA to call, and frees it once nothing can. Code from the cache needs nothing but this."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import llvmlite.binding as llvm

from exjax_kernels.native.runtime import ffi

# An engine keeps some 25 KB for each library that it has ever linked, and ends with the last of them.
_LIBRARIES_PER_ENGINE = 32


@dataclass(frozen=True)
class KernelCode:
    """A kernel's object code, and its plan: its items, its threads and a thread's scratch bytes."""

    name: str
    data: bytes
    plan: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Hold:
    """The code stays loaded while this lives, and after that for as long as any of XLA's executables calls it."""

    code: KernelCode


class _Loader:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runtime: llvm.orcjit.ResourceTracker | None = None
        self.libraries: dict[str, llvm.orcjit.ResourceTracker] = {}
        self.holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self.dropped: set[str] = set()  # the libraries whose holds have ended
        self.engine: llvm.LLJIT | None = None
        self.linked = 0


_loader = _Loader()
# It must outlast Python, which may exit while XLA's threads are running its code.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_loader))


def start(runtime: bytes) -> None:
    """Gives XLA, once and for good, the target through which it calls every kernel. `runtime` is its object code."""
    jax.devices("cpu")  # until there is a backend, JAX puts registrations off
    with _loader.lock:
        if _loader.runtime is None:
            exports = ["instantiate", "execute", "release", "state_type", "add_entry", "remove_entry"]
            library = _loader.runtime = link(runtime, exports)
            ffi.register_type(ffi.TARGET, library["state_type"], library["release"])
            ffi.register(ffi.TARGET, instantiate=library["instantiate"], execute=library["execute"])


def load(codes: Sequence[KernelCode]) -> list[Hold]:
    """Lets XLA compile calls of these kernels. This is also when the code that nothing can call is freed."""
    with _loader.lock:
        holds = [_loader.holds.get(code.name) or _load(code) for code in codes]
        for name in list(_loader.dropped):
            if name not in _loader.holds and not _call_runtime("remove_entry", name):
                _loader.dropped.remove(name)
                _loader.libraries.pop(name, None)
    return holds


def find(name: str) -> Hold | None:
    return _loader.holds.get(name)


def _load(code: KernelCode) -> Hold:
    if code.name not in _loader.libraries:
        _loader.libraries[code.name] = link(_all_executable(code.data), [code.name])
    _call_runtime("add_entry", code.name, _loader.libraries[code.name][code.name], *code.plan)
    _loader.dropped.discard(code.name)
    hold = _loader.holds[code.name] = Hold(code)
    weakref.finalize(hold, _loader.dropped.add, code.name)
    return hold


def _call_runtime(function: str, name: str, *words: int) -> int:
    assert _loader.runtime is not None
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * len(words))
    return prototype(_loader.runtime[function])(name.encode(), *words)


def link(data: bytes, exports: Sequence[str]) -> llvm.orcjit.ResourceTracker:
    """A library, which gives each export's address by its name. Its code is freed with it."""
    builder = llvm.JITLibraryBuilder().add_object_img(data).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    with _loader.lock:
        if _loader.engine is None or _loader.linked % _LIBRARIES_PER_ENGINE == 0:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            _loader.engine = llvm.create_lljit_compiler(use_jit_link=True)
        _loader.linked += 1
        return builder.link(_loader.engine, f"library{_loader.linked}")


def _all_executable(data: bytes) -> bytes:
    """Gives a kernel's constants the rights of its code. It has nothing to write.

    Linux allows a process 65,530 memory maps, and counts neighbours with equal rights as one. So kernels then share a
    map, where each would take two.
    """
    if not data.startswith(b"\x7fELF"):
        return data
    writable, allocated, executable = 1, 2, 4
    first_header, header_size, sections = struct.unpack_from("<40xQ10xHH", data)
    changed = bytearray(data)
    for header in range(first_header, first_header + sections * header_size, header_size):
        flags = header + 8
        if changed[flags] & allocated:
            changed[flags] = changed[flags] & ~writable | executable
    return bytes(changed)
