"""From object code to functions that XLA can call. Code from the cache needs nothing but this."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import llvmlite.binding as llvm

from exjax_kernels.native import ffi


@dataclass(frozen=True)
class Handler:
    """A kernel's object code, and the last words of its plan: its items, its threads and a thread's scratch bytes."""

    name: str
    data: bytes
    plan: tuple[int, int, int]


installed: dict[str, Handler] = {}
_lock = threading.RLock()
_library_numbers = itertools.count()


def install(handlers: Sequence[Handler], runtime: bytes) -> None:
    """Lets `jax.ffi` call each by its name. `runtime` is the object code that spreads their items over threads."""
    jax.devices("cpu")  # until there is a backend, JAX puts registrations off
    with _lock:
        for handler in handlers:
            if (name := handler.name) not in installed:
                work, entry, plan = link(handler.data, [name, f"{name}_handler", f"{name}_plan"])
                words = (ctypes.c_int64 * 5)(dispatcher(runtime), work, *handler.plan)
                ctypes.memmove(plan, words, ctypes.sizeof(words))
                ffi.register(name, entry)
                installed[name] = handler


@functools.cache
def dispatcher(runtime: bytes) -> int:
    """The address of the function that every kernel's handler calls."""
    return link(runtime, ["dispatch"])[0]


def link(data: bytes, exports: Sequence[str], imports: Mapping[str, int] = {}) -> list[int]:
    """Loads object code for good, since XLA keeps its handlers for good, and gives the exports' addresses."""
    builder = llvm.JITLibraryBuilder().add_object_img(data).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    with _lock:
        library = builder.link(_engine(), f"library{next(_library_numbers)}")
    library.detach()
    return [library[name] for name in exports]


@functools.cache
def _engine() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    engine._dispose = lambda: None  # a helper thread may still be running its code while Python exits
    return engine
