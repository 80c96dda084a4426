"""Calls kernels on JAX arrays."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from exjax_ir.errors import UnsupportedError
from exjax_kernels import jax_private
from exjax_kernels.native.language.kernel import Kernel, check_sizes, dtype_of, shape_of
from exjax_kernels.native.runtime import cpu, ffi

_MOST_FLOATS = 2**46  # more than an address space holds, and far from overflowing an offset
_lock = threading.RLock()
_pending: ContextVar[list[Future[Any]] | None] = ContextVar("pending", default=None)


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
    return list(call_through_xla(kernel, *arrays))


@contextlib.contextmanager
def compiled_meanwhile() -> Iterator[None]:
    """For lowering, which runs nothing: kernels need not be ready before the end of the block."""
    pending: list[Future[Any]] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
        # Even after an error, since JAX may keep a part of what was lowered.
        for loading in pending:
            loading.result()


def call_through_xla(kernel: Kernel, *arrays: Any) -> Sequence[jax.Array]:
    from exjax_kernels.native.runtime import compilation

    compilation.begin(kernel)
    return _primitive.bind(*arrays, kernel=kernel)[: len(kernel.results)]


# In place of `jax.ffi.ffi_call`, so that code is loaded only by a lowering, and a trace that JAX keeps holds none.
_primitive = Primitive("exjax_kernel")
_primitive.multiple_results = True
_compiled = jax.jit(_primitive.bind, static_argnames="kernel")


@_primitive.def_impl
def _run(*arrays: jax.Array, kernel: Kernel) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*arrays, kernel=kernel)


@_primitive.def_abstract_eval
def _result_types(*arrays: Any, kernel: Kernel) -> list[Any]:
    from exjax_kernels.native.runtime import threads

    # Scratch is a result, so that XLA plans its memory along with the rest.
    scratch = threads.scratch_shape(kernel)
    shapes = [*kernel.results, *([scratch] if math.prod(scratch) else [])]
    return [jax.core.ShapedArray(tuple(shape), dtype_of(shape)) for shape in shapes]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, kernel: Kernel) -> tuple[Any, list[int]]:
    batched = {index: jnp.moveaxis(arrays[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}

    def call(sample: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return _primitive.bind(*(sample.get(index, array) for index, array in enumerate(arrays)), kernel=kernel)

    results = jax.lax.map(call, batched)
    return results, [0] * len(results)


@dataclass(frozen=True)
class _Keepalive:
    """Keeps a kernel loaded for a lowering, which may be compiled at any later time."""

    loading: Future[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX pickles this with an executable, which then needs it no more."""
        return tuple, ()


def _lower(ctx: Any, *operands: Any, kernel: Kernel) -> Any:
    from exjax_kernels.native.runtime import compilation

    if jax_private.is_export(ctx):
        raise UnsupportedError("an export cannot hold native kernels: pass native=False, or use exjax.to_stablehlo")
    name, loading = compilation.load(kernel)
    jax_private.keep_alive(ctx, _Keepalive(loading))
    if (pending := _pending.get()) is None:
        loading.result()
    else:
        pending.append(loading)
    aliases = {0: 0} if kernel.is_in_place else None
    return jax.ffi.ffi_lowering(ffi.TARGET, operand_output_aliases=aliases)(ctx, *operands, kernel=name)


batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)


def kernels_in(text: str) -> list[Any]:
    """A `linking.Hold` for each kernel that is called in the text of a lowering, which must still be alive."""
    if not (names := set(re.findall(r'\bkernel = "(exjax_\w+)"', text))):
        return []
    from exjax_kernels.native.runtime import linking

    return [linking.find(name) for name in sorted(names)]


@functools.cache
def why_unavailable() -> str | None:
    """The reason why native kernels cannot run in this process, or None if they can."""
    try:
        from exjax_kernels.native.runtime import linking, threads

        if isinstance(host := cpu.host(), str):
            return host
        with _lock:
            ffi.check()
            linking.start(threads.object_code())
    except (ImportError, OSError, RuntimeError, ffi.UnknownInterface) as error:
        return str(error)
    return None
