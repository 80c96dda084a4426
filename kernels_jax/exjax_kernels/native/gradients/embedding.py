"""The look-up of an embedding, and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.kernel import Kernel, Shape
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.language.vector_loops import stretch, stretch_count, vectors
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.embedding import embedding, table_rows

_STRETCH = 65536  # floats in an item


@dataclass(frozen=True)
class Embedding(TrainingLayer):
    padding_idx: int

    def plain(self, weight: Array, indices: Array) -> Array:
        return embedding(weight, indices, Context(), self.padding_idx)

    forward = plain

    def backward(self, wanted: Wanted, gradient: Array, weight: Array, indices: Array) -> Gradients:
        size = len(weight)
        rows = table_rows(indices, size, Context())
        table = jnp.reshape(launch(Zeros(weight.size, tuple(gradient.shape), cpu=self.cpu), gradient)[0], weight.shape)
        rows = jnp.where(rows == self.padding_idx, size, rows)  # past the end, so that it is dropped
        return [jnp.asarray(table).at[rows].add(gradient, mode="drop"), None]


@dataclass(frozen=True)
class Zeros(Kernel):
    """It has an operand only to wait for. XLA would fill a table at the start of a step, in memory of its own."""

    size: int
    awaited: Shape

    operands = property(lambda self: [self.awaited])
    results = property(lambda self: [(self.size,)])
    items = property(lambda self: stretch_count(self.size, _STRETCH))
    cost = property(lambda self: 4 * self.size // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for at, mask in vectors(self.size, *stretch(item, self.size, _STRETCH)):
            results[0].store(at, 0.0, mask)
