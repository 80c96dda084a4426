"""The layout of XLA's foreign function interface, read from the header that jaxlib ships."""

import contextlib
import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import jax

TARGET = "exjax_kernel"  # of every call. Its attribute "kernel" has the name

_SCALARS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64}
_SCALARS |= dict.fromkeys(["int", "int32_t", "uint32_t"], ctypes.c_int32)


class UnknownInterface(Exception):
    """This jaxlib's interface is not one that the runtime can use."""


@functools.cache
def _header() -> str:
    text = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    text = re.sub(r"void \(\*(\w+)\)\([^)]*\);", r"void* \1;", text)  # a pointer to a function
    return re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text).replace("XLA_FFI_", "")


def _find(pattern: str, what: str) -> str:
    found = re.search(pattern, _header())
    if not found:
        raise UnknownInterface(f"XLA's header lacks {what}")
    return found[1]


def constant(name: str) -> int:
    return int(_find(rf"\b{name}\s*=?\s*(\d+)", name))


@functools.cache
def struct(name: str) -> Any:
    """The ctypes type of `XLA_FFI_<name>`."""
    if name in _SCALARS:
        return _SCALARS[name]
    if re.search(rf"typedef (enum \w*\s*\{{[^}}]*\}}|u?int32_t) {name};", _header()):
        return ctypes.c_int32
    members = re.findall(r"(\w+)([\s*]+)(\w+);", _find(rf"struct {name} \{{([^}}]*)\}}", f"the type {name}"))
    fields = [(field, ctypes.c_void_p if "*" in stars else struct(kind)) for kind, stars, field in members]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def offset(name: str, *path: str) -> int:
    """In bytes, of a field, or of a field's field."""
    kind, total = struct(name), 0
    for field in path:
        if not hasattr(kind, field):
            raise UnknownInterface(f"XLA's {kind.__name__} lacks {field}")
        total, kind = total + getattr(kind, field).offset, dict(kind._fields_)[field]
    return total


def size(name: str) -> int:
    """What XLA expects in `struct_size`: up to the end of the field that the header names."""
    last = _find(rf"DEFINE_STRUCT_TRAITS\(\s*{name},\s*(\w+)\)", f"the size of {name}")
    return offset(name, last) + getattr(struct(name), last).size


def version() -> tuple[int, int]:
    return constant("API_MAJOR"), constant("API_MINOR")


_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_probes: list[Any] = []  # XLA keeps their addresses


def check() -> None:
    """Compares the header with the XLA that is running, which shows a handler its structs on registering it."""
    if version()[0] != 0:
        raise UnknownInterface(f"XLA's interface has version {version()}")
    expected = {name: size(name) for name in ("CallFrame", "Metadata_Extension", "Metadata", "Api")}
    seen: dict[str, Any] = {}

    def fits(name: str, address: int) -> bool:
        """Every struct starts with its size. In one of another size, the header's pointers could be anything."""
        seen[name] = ctypes.c_size_t.from_address(address).value
        return seen[name] == expected[name]

    def probe(address: int) -> None:
        frame = struct("CallFrame").from_address(address)
        if not (fits("CallFrame", address) and fits("Metadata_Extension", frame.extension_start)):
            return
        metadata = struct("Metadata_Extension").from_address(frame.extension_start).metadata
        if fits("Metadata", metadata) and fits("Api", frame.api):
            ours = struct("Metadata").from_address(metadata).api_version
            theirs = struct("Api").from_address(frame.api).api_version
            ours.major_version, ours.minor_version = seen["version"] = theirs.major_version, theirs.minor_version

    jax.devices("cpu")  # until there is a backend, JAX puts registrations off
    _probes.append(_Handler(probe))
    with contextlib.suppress(RuntimeError):  # XLA refuses a probe that gave up, and `seen` says why
        register(f"exjax_probe{len(_probes)}", execute=ctypes.cast(_probes[-1], ctypes.c_void_p).value or 0)
    if seen != (header := expected | {"version": version()}):
        raise UnknownInterface(f"XLA's interface is {seen}, but its header says {header}")


def register(name: str, **handlers: int) -> None:
    """`handlers` has the address of one for each stage."""
    capsules = {stage: jax.ffi.pycapsule(address) for stage, address in handlers.items()}
    jax.ffi.register_ffi_target(name, capsules, platform="cpu")


def register_type(name: str, type_id: int, deleter: int) -> None:
    """For a call's state. XLA writes the type's number at `type_id`, and calls `deleter` with each state that ends."""
    info = struct("TypeInfo")(struct_size=size("TypeInfo"), deleter=deleter)
    capsules: Any = {"type_id": jax.ffi.pycapsule(type_id), "type_info": jax.ffi.pycapsule(ctypes.addressof(info))}
    jax.ffi.register_ffi_type(name, capsules, platform="cpu")
