"""XLA's machine code for a function of arrays. It is called past `jax.jit`, so code from the cache runs as new code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.pxla import global_aval_to_result_handler
from jaxlib import _jax

# The shape and dtype of an array.
Sizes = tuple[tuple[int, ...], np.dtype]
Call = Callable[[Sequence[Any]], list[jax.Array]]


@dataclass(frozen=True)
class StoredCode:
    """`calls` names the functions outside XLA's code, and `kernels` has the code of the native kernels."""

    data: bytes
    operands: tuple[Sizes, ...]
    results: tuple[Sizes, ...]
    calls: tuple[str, ...]
    kernels: tuple[Any, ...] = ()
    runtime: bytes = b""


class Code:
    """For one device. It takes NumPy arrays, and JAX arrays that are on that device, of exactly the `operands`."""

    def __init__(
        self,
        loaded: Any,
        sharding: jax.sharding.Sharding,
        operands: Sequence[Sizes],
        results: Sequence[Sizes],
        calls: Sequence[str],
        holds: Sequence[Any],
        compiled: jax.stages.Compiled | None = None,
    ) -> None:
        """`holds` has a `linking.Hold` for each native kernel."""
        self._holds, self._compiled = holds, compiled
        self.loaded, self._sharding, self._devices = loaded, sharding, list(sharding.device_set)
        self._described = tuple(operands), tuple(results), tuple(calls)
        self._types = [jax.core.ShapedArray(*sizes) for sizes in operands]
        self._wrappers = [
            global_aval_to_result_handler(jax.core.ShapedArray(*sizes), sharding, True) for sizes in results
        ]

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        placed = [
            array
            if array.__class__ is _jax.ArrayImpl
            else _jax.batched_device_put(type, self._sharding, [array], self._devices, enable_x64=True)
            for array, type in zip(arrays, self._types)
        ]
        return self.loaded.execute_sharded(placed).consume_with_handlers(self._wrappers)

    def bound(self, fixed: list[Any], places: Sequence[tuple[int, int]], like: Sequence[Any]) -> Call:
        """For inputs `like` these. `places` pairs an operand's index with an input's, and `fixed` has the others.

        A one-op call takes some ten microseconds, so each layer of Python around it counts.
        """
        execute, wrappers, sharding, devices = (
            self.loaded.execute_sharded,
            self._wrappers,
            self._sharding,
            self._devices,
        )
        put, zero_copy = _jax.batched_device_put, _jax.HostBufferSemantics.ZERO_COPY
        waits = any(x.__class__ is np.ndarray for x in like)
        # JAX's own call takes NumPy arrays quicker, but would narrow 64-bit ones, and the cache does not keep it.
        compiled = self._compiled if waits and all(type.dtype.itemsize < 8 for type in self._types) else None
        moves = [(at, i, not compiled and like[i].__class__ is np.ndarray and self._types[at]) for at, i in places]
        through_jax = compiled and compiled.__call__

        def call(inputs: Sequence[Any]) -> list[jax.Array]:
            operands = fixed.copy()
            for at, index, type in moves:
                x = inputs[index]
                operands[at] = put(type, sharding, [x], devices, True, False, zero_copy, True) if type else x
            results = through_jax(*operands) if through_jax else execute(operands).consume_with_handlers(wrappers)
            if waits:  # XLA may be reading the caller's memory
                for result in results:
                    result.block_until_ready()
            return results

        return call

    def stored(self) -> StoredCode:
        data = self.loaded.client.serialize_executable(self.loaded)
        if not self._holds:
            return StoredCode(data, *self._described)
        from exjax_kernels.native.runtime import threads

        return StoredCode(data, *self._described, tuple(hold.code for hold in self._holds), threads.object_code())

    @classmethod
    def restore(cls, stored: StoredCode, sharding: jax.sharding.Sharding) -> Code:
        holds = []
        if stored.kernels:
            from exjax_kernels.native.runtime import linking

            linking.start(stored.runtime)
            holds = linking.load(stored.kernels)
        if any(name.startswith(("lapack_", "blas_")) for name in stored.calls):
            from jaxlib import lapack

            lapack.prepare_lapack_call("getrf_ffi", np.float32)  # JAX finds all the routines while it lowers a call
        device: Any = next(iter(sharding.device_set))
        loaded = device.client.deserialize_executable(stored.data, _jax.DeviceList((device,)))
        return cls(loaded, sharding, stored.operands, stored.results, stored.calls, holds)


class CodeInJax:
    """Code for a mesh, or with callbacks into Python. Only JAX can call it, and only in this process."""

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.loaded: Any = compiled.runtime_executable()
        self._compiled = compiled

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(True):
            return self._compiled(*arrays)


def adopt(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put` for one device, many times as quick. A CPU takes over memory that is aligned."""
    type = jax.core.ShapedArray(array.shape, array.dtype)
    return _jax.batched_device_put(type, sharding, [array], list(sharding.device_set), enable_x64=True)
