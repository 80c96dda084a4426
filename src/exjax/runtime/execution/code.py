"""XLA's machine code for a function of arrays. It is called past `jax.jit`, so code from the cache runs as new code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from exjax._support.weights import place
from exjax_kernels import jax_private
from exjax_kernels.jax_private import Call, DirectCall, Sizes


@dataclass(frozen=True)
class StoredCode:
    """`kernels` has the code of the native kernels, and `runtime` that of the threads which run them."""

    data: bytes
    operands: Sequence[Sizes]
    results: Sequence[Sizes]
    uses_lapack: bool
    kernels: Sequence[Any] = ()
    runtime: bytes = b""


@dataclass(eq=False)
class Code:
    """It takes NumPy arrays, and JAX arrays that are on its device, of exactly the `operands`.

    `compiled` is JAX's own object, which code from the cache lacks. `direct` is the call past JAX, which code for a
    mesh or with callbacks into Python lacks, so the cache cannot keep that.
    """

    compiled: Any
    direct: DirectCall | None = None
    operands: Sequence[Sizes] = ()
    results: Sequence[Sizes] = ()
    uses_lapack: bool = False
    holds: Sequence[Any] = ()  # a `linking.Hold` for each native kernel
    shardings: Sequence[jax.sharding.Sharding] = ()  # on a mesh, where each operand is moved to

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        if self.direct:
            return self.direct(arrays)
        with jax.enable_x64(True):
            return self.compiled(*(map(place, arrays, self.shardings) if self.shardings else arrays))

    def bound(self, fixed: list[Any], places: Sequence[tuple[int, int]], like: Sequence[Any]) -> Call | None:
        """For inputs `like` these. `places` pairs an operand's index with an input's, and `fixed` has the others."""
        if self.direct is None:
            return None
        # JAX's own call takes NumPy arrays quicker, but would narrow 64-bit ones, and the cache does not keep it.
        reads_host = any(x.__class__ is np.ndarray for x in like)
        has_64_bits = any(dtype.itemsize >= 8 for _, dtype in self.operands)
        if self.compiled is None or has_64_bits or not reads_host:
            return self.direct.bound(fixed, places, like)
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
        """`None` if it is not direct, or this JAX cannot serialize it."""
        if self.direct is None or (data := self.direct.serialize()) is None:
            return None
        stored = StoredCode(data, self.operands, self.results, self.uses_lapack)
        if not self.holds:
            return stored
        from exjax_kernels.native.runtime import threads

        return replace(stored, kernels=[hold.code for hold in self.holds], runtime=threads.object_code())

    @classmethod
    def restore(cls, stored: StoredCode, sharding: jax.sharding.Sharding) -> Code | None:
        """`None` if XLA cannot load it in this process."""
        holds = []
        if stored.kernels:
            from exjax_kernels.native.runtime import linking

            linking.start(stored.runtime)
            holds = linking.load(stored.kernels)
        try:
            direct = jax_private.deserialize(stored.data, sharding, stored.operands, stored.results, stored.uses_lapack)
        except jax.errors.JaxRuntimeError:  # as for a custom call whose library has not been imported yet
            return None
        return cls(None, direct, stored.operands, stored.results, stored.uses_lapack, holds) if direct else None
