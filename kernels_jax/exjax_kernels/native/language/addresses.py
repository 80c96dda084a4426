"""What the runtime needs beyond the kernel language: words in memory, atomics, and calls. Addresses are integers."""

import time

from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.values import Bool, Index, Int

WORD = 8


def _pointer(address: Int) -> str:
    return "ptr " + module().assign(f"inttoptr {address} to ptr")


def symbol(name: str) -> Int:
    return Int.emit(f"ptrtoint ptr @{name} to i64")


def static(name: str, size: int) -> Int:
    """Bytes that start as zeros, and are never freed."""
    module().declarations[name] = f"@{name} = dso_local global [{size} x i8] zeroinitializer, align 128"
    return symbol(name)


def text(name: str, characters: str) -> Int:
    """A C string."""
    module().declarations[name] = f'@{name} = internal constant [{len(characters) + 1} x i8] c"{characters}\\00"'
    return symbol(name)


def stack(size: Index) -> Int:
    """Bytes that last until the function returns."""
    return Int.emit(f"ptrtoint ptr {module().assign(f'alloca i8, {Int.of(size)}, align 64')} to i64")


def read(address: Int) -> Int:
    return Int.emit(f"load i64, {_pointer(address)}")


def write(address: Int, value: Index) -> None:
    module().do(f"store {Int.of(value)}, {_pointer(address)}")


def read_int32(address: Int) -> Int:
    return Int.emit(f"sext i32 {module().assign(f'load i32, {_pointer(address)}')} to i64")


def write_int32(address: Int, value: int) -> None:
    module().do(f"store i32 {value:d}, {_pointer(address)}")


def atomic_read(address: Int) -> Int:
    return Int.emit(f"load atomic i64, {_pointer(address)} seq_cst, align 8")


def atomic_write(address: Int, value: Index) -> None:
    module().do(f"store atomic {Int.of(value)}, {_pointer(address)} seq_cst, align 8")


def atomic_add(address: Int, value: Index) -> Int:
    """Gives the value before."""
    return Int.emit(f"atomicrmw add {_pointer(address)}, {Int.of(value)} seq_cst")


def claim(address: Int, value: Index) -> Bool:
    """Writes the value if the word is zero, and says whether it was."""
    outcome = module().assign(f"cmpxchg {_pointer(address)}, i64 0, {Int.of(value)} seq_cst seq_cst")
    return Bool.emit(f"extractvalue {{i64, i1}} {outcome}, 1")


def call(function: Int, *arguments: Index) -> Int:
    """The result means nothing if the function has none."""
    return Int.emit(f"call i64 {_pointer(function)[4:]}({', '.join(str(Int.of(value)) for value in arguments)})")


def libc(name: str) -> Int:
    """The address lies with the object's own data. A linker would give it a table, and that a memory map of its own."""
    module().declarations[name] = f"declare i64 @{name}()\n@{name}.address = internal global ptr @{name}"
    return read(symbol(f"{name}.address"))


def nanoseconds(timespec: Int) -> Int:
    """`timespec` is room for two words."""
    call(libc("clock_gettime"), time.CLOCK_MONOTONIC, timespec)
    return read(timespec) * 10**9 + read(timespec + WORD)


def pause() -> None:
    """Tells the core that this thread is waiting."""
    if module().cpu.is_x86:
        module().intrinsic("void", "x86.sse2.pause")
    else:
        module().intrinsic("void", "aarch64.isb", "i32 15")
