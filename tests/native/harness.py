"""Runs the kernels that a function launches in a driver, where a wrong access is a fault."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from exjax_kernels.native.language.kernel import dtype_of
from exjax_kernels.native.language.scratch import scratch_floats
from exjax_kernels.native.runtime import cpu, jit, launch, threads

# Shapes of vectors, one of which is this machine's own. `make test-aarch64` has "qemu" in their place.
TARGETS = os.environ.get("NATIVE_TARGETS", "avx2 avx512 neon").split()
HOST = cpu.host()
FOLDER = Path(__file__).parent
_UNWRITTEN = 0x7FC0DEAD  # a NaN that no arithmetic makes
_LEFT_OVER = 0x7FC0BAD0, 0x7E000000  # in scratch: a NaN, which sums keep, and a huge number, which maxima keep


def processor(shape):
    """This machine with the vectors and dot products of `shape`, made of those that it has. AVX2's mask AVX-512 off."""
    like = {"avx2": cpu.AVX2, "avx512": cpu.AVX512_VNNI, "neon": cpu.NEON_DOT}[shape]
    with mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_max_isa=AVX2" if like is cpu.AVX2 else ""):
        return replace(cpu.host.__wrapped__(), lanes=like.lanes, registers=like.registers, byte_dot=like.byte_dot)


def intercept(launcher):
    """Has `launcher(kernel, *arrays)` give the results of every launch."""
    return mock.patch.object(launch, "call_through_xla", launcher)


def compile_kernel(kernel):
    """Its name and its object file, for the kernel's processor, which need not be this one."""
    name, text = jit.source(kernel)
    return name, jit.compile_text(text, kernel.cpu)


def assembly(kernel):
    with jit._parse(jit.source(kernel)[1]) as parsed:
        return jit._machine(kernel.cpu.triple, kernel.cpu.baseline, kernel.cpu.features).emit_assembly(parsed)


def _poisoned(shape, at_end):
    """Any byte can be a result, so narrow ones start differently in each run."""
    size = dtype_of(shape).itemsize
    return np.full(tuple(shape), _UNWRITTEN if size == 4 else 0x55 << at_end, f"u{size}")


class Machine:
    """A processor, and a driver for it that starts again after a fault."""

    # Whether the buffers end or start at a guard, which also reverses the items; and the threads, or 0 for no runtime.
    runs = ((True, 0), (False, 0))

    def __init__(self, processor, folder):
        self.cpu, self.folder, self.process = processor, folder, None
        self.command = [sys.executable, FOLDER / "driver.py"]

    @contextlib.contextmanager
    def running(self, same_for_threads=None, **changes):
        """Gives a list of the kernels that are launched. `self.cpu` has the `changes` meanwhile."""
        kernels = []

        def launcher(kernel, *arrays):
            kernels.append(kernel)
            results = self.launch(kernel, *arrays)
            if same_for_threads:
                others = self.launch(replace(kernel, cpu=replace(kernel.cpu, threads=same_for_threads)), *arrays)
                for result, other in zip(results, others):  # a NaN's sign is up to the order of LLVM's operands
                    np.testing.assert_array_equal(result, other, f"{same_for_threads} threads differ in {kernel}")
            return results

        with mock.patch.object(self, "cpu", replace(self.cpu, **changes)), intercept(launcher):
            yield kernels

    def launch(self, kernel, *arrays):
        name, code = compile_kernel(kernel)
        path = self.loadable(name, code)
        first, *others = (self.run(kernel, name, path, arrays, *run) for run in self.runs)
        path.unlink()
        for number, bits in enumerate(first):
            assert not (bits == np.uint32(_UNWRITTEN)).any(), f"result {number} of {kernel} is not all written"
            is_same = all(np.array_equal(bits, other[number]) for other in others)
            assert is_same, f"result {number} of {kernel} depends on what memory held, or on the order of the items"
        return [bits.view(dtype_of(shape)) for bits, shape in zip(first, kernel.results)]

    def loadable(self, name, data):
        path = self.folder / f"{name}.o"
        path.write_bytes(data)
        return path

    def run(self, kernel, name, path, arrays, at_end, threads):
        results = [_poisoned(shape, at_end) for shape in kernel.results]
        if kernel.is_in_place:
            results[0][...] = np.asarray(arrays[0]).view(results[0].dtype)
        scratch = np.full(scratch_floats(kernel.scratch) * max(threads, 1), _LEFT_OVER[at_end], np.uint32)
        scratch[:1] = 0 if threads else _LEFT_OVER[0]  # no block has this number; the runtime writes its own
        buffers = [np.asarray(array).tobytes() for array in (*arrays, *results, scratch)]
        words = path.name, name, kernel.items, threads, int(at_end), len(arrays), *map(len, buffers)
        if not self.process:
            self.process = subprocess.Popen(self.command, -1, None, subprocess.PIPE, subprocess.PIPE, cwd=self.folder)
        self.process.stdin.writelines([f"./{' '.join(map(str, words))}\n".encode(), *buffers])
        self.process.stdin.flush()
        if any(self.process.stdout.readinto(result.reshape(-1)) < result.nbytes for result in results):
            status = self.close()
            ending = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise AssertionError(f"{ending} with guards at the buffers' {'ends' if at_end else 'starts'} in {kernel}")
        return results

    def close(self):
        process, self.process = self.process, None
        if process:
            process.communicate()
            return process.returncode


class Emulated(Machine):
    """AArch64 under qemu-user. Each kernel also runs through the thread runtime."""

    runs = (*Machine.runs, (True, 3))
    compiler = "aarch64-linux-gnu-gcc"

    def __init__(self, folder, has_dot=True):
        super().__init__(cpu.NEON_DOT if has_dot else cpu.NEON, folder)
        include = f"-I{jax.ffi.include_dir()}"
        subprocess.run([self.compiler, "-O1", include, FOLDER / "driver.c", "-o", folder / "driver"], check=True)
        library = self.loadable("runtime", jit.compile_text(threads.source(self.cpu), self.cpu))
        model = "neoverse-n1" if has_dot else "cortex-a72"
        self.command = ["qemu-aarch64", "-cpu", model, "-L", "/usr/aarch64-linux-gnu", "driver", library]

    def loadable(self, name, data):
        path, library = super().loadable(name, data), self.folder / f"{name}.so"
        subprocess.run(["aarch64-linux-gnu-ld", "-shared", "-Bsymbolic", path, "-o", library], check=True)
        path.unlink()
        return library


def assert_close(actual, expected, tolerance=3e-5):
    """Within the tolerance times the largest finite value, or one. NaN and infinities must be in the same places."""
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    largest = np.abs(expected).max(initial=1, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), np.asarray(expected).view(np.uint32), strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, math.prod(shape)]).standard_normal(shape, np.float32)


@contextlib.contextmanager
def new_process():
    """Gives `call(function, *arguments)`, which runs in another Python. It raises if that one crashes or hangs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu", PJRT_NPROC="8"):  # XLA's threads, whatever the cores
            pool.submit(faulthandler.enable).result()
        yield lambda function, *arguments: pool.submit(_watched, function, *arguments).result()


def _watched(function, *arguments):
    faulthandler.dump_traceback_later(600, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
