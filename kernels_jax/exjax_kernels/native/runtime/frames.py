"""Native code's side of XLA's foreign function interface. A frame is what XLA passes to a handler."""

from collections.abc import Callable

from exjax_kernels.native.language.addresses import WORD, call, read, read_int32, stack, write, write_int32
from exjax_kernels.native.language.control import branch, when
from exjax_kernels.native.language.emitter import Module
from exjax_kernels.native.language.values import Bool, Index, Int
from exjax_kernels.native.runtime import ffi


def define_handler(code: Module, name: str, body: Callable[[Int], Int]) -> None:
    """`body` takes the frame, and gives an error for XLA, or zero."""
    with code.function(name, "i64", result="i64") as (parameter,):
        frame = Int(parameter)
        code.do(f"ret {branch(_is_question(frame), lambda: _answer(frame), lambda: body(frame))}")


def _is_question(frame: Int) -> Bool:
    """On registering a handler, XLA calls it to ask which version of the interface it was written for."""
    extension = read(frame + ffi.offset("CallFrame", "extension_start"))
    kind = extension + ffi.offset("Metadata_Extension", "extension_base", "type")
    return branch(
        extension.equals(0), lambda: False, lambda: read_int32(kind).equals(ffi.constant("Extension_Metadata"))
    )


def _answer(frame: Int) -> int:
    extension = read(frame + ffi.offset("CallFrame", "extension_start"))
    metadata = read(extension + ffi.offset("Metadata_Extension", "metadata"))
    for field, number in zip(["major_version", "minor_version"], ffi.version()):
        write_int32(metadata + ffi.offset("Metadata", "api_version", field), number)
    return 0


def context(frame: Int) -> Int:
    return read(frame + ffi.offset("CallFrame", "ctx"))


def call_api(frame: Int, function: str, **arguments: Index) -> tuple[Int, Int]:
    """Calls one of XLA's functions. Gives its error, or zero, and the struct of arguments, which has any answer."""
    name = f"{function}_Args"
    request = stack(ffi.size(name) + WORD)
    for at in range(0, ffi.size(name), WORD):
        write(request + at, 0)
    for field, value in {"struct_size": ffi.size(name), **arguments}.items():
        write(request + ffi.offset(name, field), value)
    api = read(frame + ffi.offset("CallFrame", "api"))
    return call(read(api + ffi.offset("Api", function)), request), request


def ask(frame: Int, function: str, **arguments: Index) -> Bool:
    """For a function that may fail without harm. Says whether it did."""
    error, _ = call_api(frame, function, ctx=context(frame), **arguments)
    with when(error > 0):
        call_api(frame, "Error_Destroy", error=error)
    return error > 0
