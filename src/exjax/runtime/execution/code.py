"""XLA's machine code for a function of arrays. It is called past `jax.jit`, so code from the cache runs as new code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from exjax._support.weights import place
from exjax_kernels import jax_private
from exjax_kernels.jax_private import Call, DirectCall, Sizes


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
        direct: DirectCall,
        operands: Sequence[Sizes],
        results: Sequence[Sizes],
        calls: Sequence[str],
        holds: Sequence[Any],
        compiled: jax.stages.Compiled | None = None,
    ) -> None:
        """`holds` has a `linking.Hold` for each native kernel. Code from the cache has no `compiled`."""
        self._direct, self._holds, self.compiled = direct, holds, compiled
        self._described = tuple(operands), tuple(results), tuple(calls)
        self._has_64_bits = any(dtype.itemsize >= 8 for _, dtype in operands)

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        return self._direct(arrays)

    def bound(self, fixed: list[Any], places: Sequence[tuple[int, int]], like: Sequence[Any]) -> Call:
        """For inputs `like` these. `places` pairs an operand's index with an input's, and `fixed` has the others."""
        # JAX's own call takes NumPy arrays quicker, but would narrow 64-bit ones, and the cache does not keep it.
        reads_host = any(x.__class__ is np.ndarray for x in like)
        if self.compiled is None or self._has_64_bits or not reads_host:
            return self._direct.bound(fixed, places, like)
        through_jax = self.compiled.__call__

        def call(inputs: Sequence[Any]) -> list[jax.Array]:
            operands = fixed.copy()
            for at, index in places:
                operands[at] = inputs[index]
            results = through_jax(*operands)
            for result in results:  # XLA may be reading the caller's memory
                result.block_until_ready()
            return results

        return call

    def stored(self) -> StoredCode | None:
        """`None` if this JAX cannot serialize it."""
        if (data := self._direct.serialize()) is None:
            return None
        if not self._holds:
            return StoredCode(data, *self._described)
        from exjax_kernels.native.runtime import threads

        return StoredCode(data, *self._described, tuple(hold.code for hold in self._holds), threads.object_code())

    @classmethod
    def restore(cls, stored: StoredCode, sharding: jax.sharding.Sharding) -> Code | None:
        """`None` if XLA cannot load it in this process."""
        holds = []
        if stored.kernels:
            from exjax_kernels.native.runtime import linking

            linking.start(stored.runtime)
            holds = linking.load(stored.kernels)
        uses_lapack = any(name.startswith(("lapack_", "blas_")) for name in stored.calls)
        try:
            direct = jax_private.deserialize(stored.data, sharding, stored.operands, stored.results, uses_lapack)
        except jax.errors.JaxRuntimeError:  # as for a custom call whose library has not been imported yet
            return None
        return cls(direct, stored.operands, stored.results, stored.calls, holds) if direct else None


class CodeInJax:
    """Code that only JAX can call, and only in this process: for a mesh, or with callbacks into Python."""

    def __init__(self, compiled: jax.stages.Compiled, shardings: Sequence[jax.sharding.Sharding] = ()) -> None:
        """On a mesh, `shardings` says where each operand is moved to."""
        self.compiled, self._shardings = compiled, shardings

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(True):
            return self.compiled(*(map(place, arrays, self._shardings) if self._shardings else arrays))

    def stored(self) -> None:
        """The cache cannot keep it."""
