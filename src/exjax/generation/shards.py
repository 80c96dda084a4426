"""Where a generator's arrays lie: on one device, or on a mesh, split by rows and by heads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from exjax.runtime.calling.structure import argument_types
from exjax.runtime.loaded import LoadedProgram
from exjax.runtime.sharding.heads import RowsAndHeads
from exjax_ir.program import Program
from exjax_ir.traits import Trait


class Shards:
    """`devices` are those of this process, and a batch's rows fall into `row_parts`."""

    def __init__(self, loaded: LoadedProgram, forward: Program) -> None:
        options = loaded.options
        self._whole = options.sharding
        self.mesh = mesh = options.placement.mesh if options.placement else None
        self.devices = mesh.local_devices if mesh else [options.device]
        self._split = RowsAndHeads(mesh, only_rows=_joins_rows_and_heads(forward)) if mesh else None
        self.row_parts = self._split.row_parts if self._split else 1
        self.spans_processes = bool(mesh and mesh.is_multi_process)

    def array(self, shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
        """Of a cache: [rows, heads, ...]. What follows the rows of a state is its heads or its channels."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._split.sharding(shape) if self._split else self._whole)

    def with_whole_logits(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Each device gets them anyway. To find the best of a split vocabulary first takes three collectives more."""

        @wraps(step)
        def on_mesh(forward: Callable[..., Any], **arguments: Any) -> Any:
            def gathering(**inputs: Any) -> tuple[Any, ...]:
                logits, *kept = forward(**inputs)
                # Without the barrier, XLA would compute all logits on each device, and may gather the weight for that.
                return lax.with_sharding_constraint(lax.optimization_barrier(logits), self._whole), *kept

            return step(gathering, **arguments)

        return on_mesh if self.mesh else step

    def gathered(self, *numbers: int) -> list[tuple[int, ...]]:
        """These unsigned numbers of 64 bits, as each process has them. All must call it, and get the same list."""
        if not (self.mesh and self.spans_processes):
            return [numbers]
        words = np.array([numbers], np.uint64).view(np.uint32)
        one_each = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        spread = jax.make_array_from_callback((self.mesh.size, words.size), one_each, lambda _: words)
        whole = np.asarray(jax.jit(_same, out_shardings=self._whole)(spread))
        return [*map(tuple, whole.view(np.uint64).tolist())]


def bytes_on_a_device(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _same(array: jax.Array) -> jax.Array:
    return array


def _joins_rows_and_heads(forward: Program) -> bool:
    """As attention does that is written with `bmm`. XLA can split such a dim only by rows, and would gather heads."""
    types = argument_types(forward)
    caches = [*types["cache"], *(types.get("source") or ())]
    reshapes = (node for node in forward.graph.walk() if node.has(Trait.RESHAPE))
    shapes = ((node.tensors[0].tensor.shape, node.output.tensor.shape) for node in reshapes)
    return any(
        len(old) == 4 and old[:2] == cache.shape[:2] and cache.shape[2] in old[2:] and new[:1] != old[:1]
        for old, new in shapes
        for cache in caches
        if not isinstance(cache.shape[0], int)
    )
