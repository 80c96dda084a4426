"""Runs kernels for this processor between unreadable pages. It is a process of its own, so a fault ends only itself.

A request is a line, `path name items threads at_end operands size...`, and then the bytes of every buffer: the
operands, the results and the scratch. The reply is the results' bytes. `driver.c` does the same for AArch64, and only
it uses `threads`.

With `at_end` the items run in order and share the scratch. Otherwise they run backwards, each as a thread's first.
"""

import ctypes
import mmap
import signal
import sys

import llvmlite.binding as llvm

GUARD = 1 << 26  # bytes on either side: a wrong row is further away than one page
SECONDS = 120  # after which a kernel counts as hung

libc = ctypes.CDLL(None)
libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Buffer:
    def __init__(self, content, at_end, is_writable):
        self.content, room = content, len(content) + -len(content) % mmap.PAGESIZE
        self.memory = mmap.mmap(-1, room + 2 * GUARD, mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.address = base + GUARD + (room - len(content) if at_end else 0)
        self.fill()
        assert libc.mprotect(base, len(self.memory), 0) == 0
        assert libc.mprotect(base + GUARD, room, mmap.PROT_READ | mmap.PROT_WRITE * is_writable) == 0

    def fill(self):
        ctypes.memmove(self.address, self.content, len(self.content))


def serve(engine, number, path, name, *numbers):
    items, _, at_end, operands, *sizes = map(int, numbers)
    *buffers, scratch = (Buffer(sys.stdin.buffer.read(size), at_end, i >= operands) for i, size in enumerate(sizes))
    builder = llvm.JITLibraryBuilder().add_object_file(path).add_current_process().export_symbol(name)
    library = builder.link(engine, f"library{number}")
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(library[name])
    table = (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers))
    for item in range(items) if at_end else reversed(range(items)):
        if not at_end:
            scratch.fill()
        work(table, item, scratch.address)
    for result in buffers[operands:]:
        sys.stdout.buffer.write(ctypes.string_at(result.address, len(result.content)))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    for number, line in enumerate(sys.stdin.buffer):
        signal.alarm(SECONDS)
        serve(engine, number, *line.decode().split())
        signal.alarm(0)
