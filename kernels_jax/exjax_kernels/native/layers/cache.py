"""Writing keys or values into a cache of halves, where it lies. XLA would convert all of a bfloat16 one, twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.native.language.functions import clamp
from exjax_kernels.native.language.kernel import Kernel, Shape, dtype_of, shape_of, typed
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import vectors
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


def update_cache(cpu: Cpu, cache: Array, new: Array, start: Array) -> Array:
    """Both are (rows, heads, positions, width). A row's `start` is moved as far as it takes for `new` to fit."""
    starts = jnp.broadcast_to(start, cache.shape[:1]).astype(np.int32)
    return launch(CacheUpdate(shape_of(cache), new.shape[2], cpu=cpu), cache, new, starts)[0]


@dataclass(frozen=True)
class CacheUpdate(Kernel):
    """An item is one head of one row, which gets `length` positions."""

    cache: Shape
    length: int

    is_in_place = True
    results = property(lambda self: [self.cache])
    items = property(lambda self: self.cache[0] * self.cache[1])
    cost = property(lambda self: self.items * self.length * self.cache[3] // self.cpu.lanes)

    def __post_init__(self) -> None:
        if dtype_of(self.cache).itemsize != 2 or self.length > self.cache[2]:
            raise ValueError(f"{self.length} positions of halves cannot be written to {self.cache}")

    @property
    def operands(self) -> Sequence[Shape]:
        rows, heads, _, width = self.cache
        return [self.cache, typed((rows, heads, self.length, width), dtype_of(self.cache)), typed((rows,), np.int32)]

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        (_, heads, positions, width), (_, new, starts) = self.cache, operands
        start = clamp(starts.load_int(item // heads), 0, positions - self.length)
        source = new.view(np.int16) + item * (self.length * width)
        target = results[0].view(np.int16) + (item * positions + start) * width
        for at, mask in vectors(self.length * width):
            target.store(at, source.load_ints(at, mask), mask)
