"""Calls kernels on JAX arrays."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from exjax_kernels.native import cpu, ffi
from exjax_kernels.native.kernel import Kernel, check_sizes, dtype_of, shape_of

Launcher = Callable[..., Sequence[Any]]

_MOST_FLOATS = 2**46  # more than an address space holds, and far from overflowing an offset
_lock = threading.RLock()
_pending: ContextVar[list[Future[None]] | None] = ContextVar("pending", default=None)


def launch(kernel: Kernel, *arrays: Any) -> list[jax.Array]:
    """The kernel's results. It works eagerly, and under `jit`, `vmap` and `scan`."""
    for shape in (*kernel.operands, *kernel.results):
        check_sizes("An array's sizes", *shape, math.prod(shape), most=_MOST_FLOATS)
    if (given := [shape_of(array) for array in arrays]) != list(kernel.operands):
        raise TypeError(
            f"{type(kernel).__name__} takes arrays, float32 unless named, of {kernel.operands}, not {given}"
        )
    if not any(math.prod(shape) for shape in kernel.results):
        return [jnp.zeros(tuple(shape), dtype_of(shape)) for shape in kernel.results]
    return list(_launcher.get()(kernel, *arrays))


@contextlib.contextmanager
def intercept(launcher: Launcher) -> Iterator[None]:
    """Has `launcher(kernel, *arrays)` give the results of every launch, in place of `call_through_xla`."""
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


@contextlib.contextmanager
def compiled_meanwhile() -> Iterator[None]:
    """For tracing, which runs nothing: kernels need not be ready before the end of the block."""
    pending: list[Future[None]] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
        # Even after an error, since JAX may keep a part of the trace.
        for compilation in pending:
            compilation.result()


def call_through_xla(kernel: Kernel, *arrays: Any) -> Sequence[jax.Array]:
    from exjax_kernels.native import runtime

    with _lock:
        name, compilation = runtime.register(kernel)
    if (pending := _pending.get()) is None:
        compilation.result()
    else:
        pending.append(compilation)
    # Scratch is a result, so that XLA plans its memory along with the rest.
    shapes = [*kernel.results, *([runtime.scratch_shape(kernel)] if kernel.scratch else [])]
    types = [jax.ShapeDtypeStruct(tuple(shape), dtype_of(shape)) for shape in shapes]
    return jax.ffi.ffi_call(name, types, vmap_method="sequential")(*arrays)[: len(kernel.results)]


_launcher: ContextVar[Launcher] = ContextVar("launcher", default=call_through_xla)


@functools.cache
def why_unavailable() -> str | None:
    """The reason why native kernels cannot run in this process, or None if they can."""
    try:
        from exjax_kernels.native import linking, runtime

        if isinstance(host := cpu.host(), str):
            return host
        with _lock:
            ffi.check()
            linking.dispatcher(runtime.object_code())
    except (ImportError, OSError, RuntimeError, ffi.UnknownInterface) as error:
        return str(error)
    return None
