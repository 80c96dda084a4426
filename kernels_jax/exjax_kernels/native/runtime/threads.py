"""Runs a kernel's items on XLA's threads.

The caller describes its job on its own stack, posts it on a board, and starts on it. Helpers are tasks in XLA's pool,
each with a seat that no other has. They work on whatever is posted, wait a moment for more, and leave. A helper counts
itself as a visitor of a place on the board before it reads the job there, and the caller returns only when its job is
taken down and has no visitors. So a late helper costs nothing, and touches only the board, which is never freed.

Seat s starts on the s-th share of the items, so a core tends to read what it wrote in the layer before. Then it takes
from the far end of the other shares.
"""

import functools
import mmap

from exjax_kernels.native.language.addresses import (
    WORD,
    atomic_add,
    atomic_read,
    atomic_write,
    call,
    claim,
    libc,
    nanoseconds,
    pause,
    read,
    read_int32,
    stack,
    static,
    symbol,
    write,
    write_int32,
)
from exjax_kernels.native.language.control import branch, fold, loop, repeat, when
from exjax_kernels.native.language.emitter import Module
from exjax_kernels.native.language.functions import smaller, where
from exjax_kernels.native.language.kernel import Kernel
from exjax_kernels.native.language.scratch import scratch_floats
from exjax_kernels.native.language.values import Bool, Int
from exjax_kernels.native.runtime import cpu, ffi, frames, jit, table

# About what it costs to wake a thread. While a helper waits, XLA's own ops cannot have its thread.
_LINGER_NANOSECONDS = 50_000
_HUGE_BYTES = 4 << 20  # from which NumPy asks for them too
_PLACES = 8  # a caller that finds them all taken works alone
_APART = 128  # bytes between words that different threads write
_SCRATCH_GAP = 1024  # floats after a thread's scratch; without them its core prefetches what the next thread writes
_CLOSED = 1  # in place of a job that has no items left; zero is a free place
_FROM_END = 1 << 32  # a share counts the items taken from its start in the low half of a word, and the rest above

# The words of a job, in bytes. Its shares follow it.
_WORK, _ITEMS, _THREADS, _SCRATCH_BYTES, _BUFFERS, _SCRATCH = range(0, 6 * WORD, WORD)


def scratch_shape(kernel: Kernel) -> tuple[int, int]:
    """Of the result that a call has after the kernel's own, if the kernel needs scratch."""
    floats = scratch_floats(kernel.scratch)
    return kernel.threads, floats + _SCRATCH_GAP if floats else 0


def plan(kernel: Kernel) -> tuple[int, int, int]:
    """The kernel's items, its threads and a thread's scratch bytes."""
    if not 0 < kernel.items < _FROM_END // 2:
        raise ValueError(f"A kernel cannot have {kernel.items} items")
    return kernel.items, kernel.threads, 4 * scratch_shape(kernel)[1]


@functools.cache
def object_code() -> bytes:
    host = cpu.supported_host()
    return jit.compile_text(source(host), host)


def source(processor: cpu.Cpu) -> str:
    """The runtime's text for LLVM."""
    code = Module(processor)
    with code.function("work", "i64", "i64") as (job, seat):
        _work(Int(job), Int(seat))
    with code.function("help", "i64") as (seat,):
        _help(Int(seat))
    frames.define_handler(code, "execute", _execute)
    table.define_functions(code)
    return str(code)


def _place(number: Int) -> Int:
    """A job's address, and then the number of its visitors."""
    return static("board", _PLACES * _APART) + number * _APART


def _occupied(seat: Int) -> Int:
    return static("seats", cpu.MAX_THREADS * WORD) + seat * WORD


def _work(job: Int, seat: Int) -> None:
    work, items, threads, buffers = (read(job + field) for field in (_WORK, _ITEMS, _THREADS, _BUFFERS))
    scratch = read(job + _SCRATCH) + seat * read(job + _SCRATCH_BYTES)
    with when(read(job + _SCRATCH_BYTES) > 0):
        write_int32(scratch, -1)  # the scratch holds no number yet
    for turn in loop(0, threads):
        share, is_own = (seat + turn) % threads, turn.equals(0)
        start, stop = share * items // threads, (share + 1) * items // threads

        def take(share: Int = share, is_own: Bool = is_own, start: Int = start, stop: Int = stop) -> Bool:
            taken = atomic_add(job + (share + 1) * _APART, where(is_own, 1, _FROM_END))
            first, last = start + taken % _FROM_END, stop - 1 - taken // _FROM_END
            with when(first <= last):
                call(work, buffers, where(is_own, first, last), scratch)
            return first < last

        repeat(take)


def _help(seat: Int) -> None:
    clock, deadline = stack(2 * WORD), stack(WORD)
    write(deadline, nanoseconds(clock) + _LINGER_NANOSECONDS)

    def look() -> Bool:
        for number in loop(0, _PLACES):
            place = _place(number)
            with when(atomic_read(place) > _CLOSED):
                atomic_add(place + WORD, 1)
                job = atomic_read(place)
                with when(job > _CLOSED), when(seat < read(job + _THREADS)):
                    call(symbol("work"), job, seat)
                    atomic_write(place, _CLOSED)
                    write(deadline, nanoseconds(clock) + _LINGER_NANOSECONDS)
                atomic_add(place + WORD, -1)
        pause()
        return nanoseconds(clock) < read(deadline)

    repeat(look)
    atomic_write(_occupied(seat), 0)


def _execute(frame: Int) -> Int:
    error, entry = table.entry_of_call(frame)
    with when(error.equals(0)):
        _run(frame, entry)
    return error


def _run(frame: Int, entry: Int) -> None:
    operands, results = (read(frame + ffi.offset("CallFrame", side, "size")) for side in ("args", "rets"))
    buffers = stack((operands + results) * WORD)
    for side, count, addresses in [("args", operands, buffers), ("rets", results, buffers + operands * WORD)]:
        for i in loop(0, count):
            buffer = read(read(frame + ffi.offset("CallFrame", side, side)) + i * WORD)
            write(addresses + i * WORD, read(buffer + ffi.offset("Buffer", "data")))
            if side == "rets" and hasattr(mmap, "MADV_HUGEPAGE"):
                _ask_for_huge_pages(buffer)

    threads = read(entry + table.THREADS)
    job = stack((threads + 1) * _APART)
    for field, planned in zip((_WORK, _ITEMS, _THREADS, _SCRATCH_BYTES), table.PLAN):
        write(job + field, read(entry + planned))
    write(job + _BUFFERS, buffers)
    write(job + _SCRATCH, read(buffers + (operands + results - 1) * WORD))
    for share in loop(0, threads):
        write(job + (share + 1) * _APART, 0)

    def post(number: Int, place: Int) -> Int:
        return branch(place > 0, lambda: place, lambda: where(claim(_place(number), job), _place(number), 0))

    place = fold(0, where(threads > 1, _PLACES, 0), post, 0)
    with when(place > 0):
        _wake(frame, threads)
    call(symbol("work"), job, 0)
    with when(place > 0):
        atomic_write(place, _CLOSED)
        _wait_for_zero(place + WORD)
        atomic_write(place, 0)


def _ask_for_huge_pages(buffer: Int) -> None:
    """XLA takes large buffers fresh from the system in every call, and each small page would cost a fault."""
    start, rank, dims = (read(buffer + ffi.offset("Buffer", field)) for field in ("data", "rank", "dims"))
    dtype, itemsize = read_int32(buffer + ffi.offset("Buffer", "dtype")), Int.of(4)
    for name in ("S8", "U8", "S16", "U16", "F16", "BF16"):
        itemsize = where(dtype.equals(ffi.constant(f"DataType_{name}")), 1 if "8" in name else 2, itemsize)
    size = fold(0, rank, lambda axis, size: size * read(dims + axis * WORD), itemsize)
    with when(size >= _HUGE_BYTES):
        first = (start + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        call(libc("madvise"), first, (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def _wake(frame: Int, threads: Int) -> None:
    size = stack(WORD)
    write(size, 0)  # stays so if XLA has no pool
    frames.ask(frame, "ThreadPool_NumThreads", num_threads=size)
    for seat in loop(1, smaller(threads, read(size))):
        with when(atomic_read(_occupied(seat)).equals(0)), when(claim(_occupied(seat), 1)):
            failed = frames.ask(frame, "ThreadPool_Schedule", task=symbol("help"), data=seat)
            with when(failed):
                atomic_write(_occupied(seat), 0)


def _wait_for_zero(address: Int) -> None:
    """A helper is finishing an item. If that takes long, it may be waiting for this very core."""
    clock = stack(2 * WORD)
    deadline = nanoseconds(clock) + _LINGER_NANOSECONDS

    def wait() -> Bool:
        pause()
        with when(nanoseconds(clock) > deadline):
            call(libc("sched_yield"))
        return atomic_read(address) > 0

    with when(atomic_read(address) > 0):
        repeat(wait)
