"""The table of loaded kernels, which counts the calls of each in XLA's executables.

XLA never forgets a target, so all kernels share one, and a call names its kernel in an attribute. When XLA makes an
executable, it instantiates each call, which finds the kernel's entry and keeps it as its state. XLA releases that state
with the executable, which a running call keeps alive. An entry that is in use cannot be removed.

This is native code since XLA calls it on any thread, and also while Python exits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from exjax_kernels.native.language.addresses import (
    WORD,
    atomic_add,
    atomic_read,
    atomic_write,
    call,
    claim,
    libc,
    read,
    static,
    symbol,
    text,
    write,
)
from exjax_kernels.native.language.control import branch, repeat, when
from exjax_kernels.native.language.emitter import Module
from exjax_kernels.native.language.values import Bool, Int
from exjax_kernels.native.runtime import ffi, frames

NAME_BYTES = 40
# An entry is a kernel's name, the number of its users, and its plan: the words from `WORK` on. All are in bytes.
_USERS, WORK, ITEMS, THREADS, SCRATCH_BYTES, _ENTRY_BYTES = range(NAME_BYTES, NAME_BYTES + 6 * WORD, WORD)
PLAN = WORK, ITEMS, THREADS, SCRATCH_BYTES


def define_functions(code: Module) -> None:
    """Python calls the first two, XLA the next two, and the C library's search tree the last."""
    with code.function("add_entry", "i64", *["i64"] * len(PLAN)) as (name, *plan):
        _add(Int(name), [Int(word) for word in plan])
    with code.function("remove_entry", "i64", result="i64") as (name,):
        code.do(f"ret {_remove(Int(name))}")
    frames.define_handler(code, "instantiate", _instantiate)
    with code.function("release", "i64") as (entry,):
        atomic_add(Int(entry) + _USERS, -1)
    with code.function("compare", "i64", "i64", result="i64") as (first, second):
        code.do(f"ret {call(libc('memcmp'), Int(first), Int(second), NAME_BYTES)}")


def entry_of_call(frame: Int) -> tuple[Int, Int]:
    """XLA's error, or else zero and the entry that `instantiate` found."""
    error, request = frames.call_api(frame, "State_Get", **_which_state(frame))
    return error, read(request + ffi.offset("State_Get_Args", "state"))


def _which_state(frame: Int) -> dict[str, Int]:
    stage = Int.of(ffi.constant("ExecutionStage_INSTANTIATE"))
    return {"ctx": frames.context(frame), "stage": stage, "type_id": static("state_type", WORD)}


def _add(name: Int, plan: list[Int]) -> None:
    """Does nothing if the name is there."""
    with _locked(), when(_find(name).equals(0)):
        entry = call(libc("calloc"), 1, _ENTRY_BYTES)
        with when(entry > 0):
            call(libc("memcpy"), entry, name, NAME_BYTES)
            for field, word in zip(PLAN, plan, strict=True):
                write(entry + field, word)
            _search("tsearch", entry)


def _remove(name: Int) -> Int:
    """Gives the number of the entry's users, and removes it only if that is zero."""
    with _locked():
        entry = _find(name)
        users = branch(entry > 0, lambda: atomic_read(entry + _USERS), lambda: 0)
        with when((entry > 0) & users.equals(0)):
            _search("tdelete", entry)
            call(libc("free"), entry)
    return users


def _instantiate(frame: Int) -> Int:
    attributes = read(frame + ffi.offset("CallFrame", "attrs", "attrs"))
    name = read(read(attributes) + ffi.offset("ByteSpan", "ptr"))
    with _locked():
        entry = _find(name)
        with when(entry > 0):
            atomic_add(entry + _USERS, 1)

    def keep() -> Int:
        return frames.call_api(frame, "State_Set", **_which_state(frame), state=entry)[0]

    def refuse() -> Int:
        message = text("not_loaded", "this code calls a native kernel of exjax that is not loaded: lower it again")
        return frames.call_api(frame, "Error_Create", message=message, errc=ffi.constant("Error_Code_NOT_FOUND"))[0]

    return branch(entry > 0, keep, refuse)


def _find(name: Int) -> Int:
    """The entry, or zero."""
    node = _search("tfind", name)
    return branch(node > 0, lambda: read(node), lambda: 0)


def _search(function: str, name: Int) -> Int:
    return call(libc(function), name, static("root", WORD), symbol("compare"))


@contextmanager
def _locked() -> Iterator[None]:
    def is_taken() -> Bool:
        is_ours = claim(static("lock", WORD), 1)
        with when(~is_ours):
            call(libc("sched_yield"))
        return ~is_ours

    repeat(is_taken)
    yield
    atomic_write(static("lock", WORD), 0)
