"""Where a generator's arrays lie: on one device, or on a mesh, split by rows and by heads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from exjax.lowering.shardings import DATA_AXIS, MODEL_AXIS
from exjax.runtime.execution.options import Options


def default_rules(mesh: Any) -> str | None:
    """A mesh with no axis for the model has all weights on each device, and splits only the batch."""
    return "tensor" if isinstance(mesh, Mesh) and MODEL_AXIS in mesh.shape else None


class Shards:
    """`devices` are those of this process, and a batch's rows fall into `row_parts`."""

    def __init__(self, options: Options) -> None:
        self._whole = options.sharding
        self.mesh = mesh = options.placement.mesh if options.placement else None
        self.devices = mesh.local_devices if mesh else [options.device]
        self.row_parts = mesh.shape.get(DATA_AXIS, 1) if mesh else 1
        self.spans_processes = bool(mesh and mesh.is_multi_process)

    def array(self, shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
        """Of a cache: [rows, heads, ...]. What follows the rows of a state is its heads or its channels."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding(self.mesh, shape) if self.mesh else self._whole)

    def with_whole_logits(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Each device gets them anyway. To find the best of a split vocabulary first takes three collectives more."""

        @wraps(step)
        def on_mesh(forward: Callable[..., Any], **arguments: Any) -> Any:
            def gathering(**inputs: Any) -> tuple[Any, ...]:
                logits, *kept = forward(**inputs)
                return jax.lax.with_sharding_constraint(logits, self._whole), *kept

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


def _sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """With 2 heads of keys on 8 devices, each is held by the 4 devices that have its queries."""
    rows = DATA_AXIS if DATA_AXIS in mesh.shape and shape[0] % mesh.shape[DATA_AXIS] == 0 else None
    axis = _axis_for_heads(mesh)
    if axis is None or len(shape) < 2 or (parts := math.gcd(shape[1], mesh.shape[axis])) == 1:
        return NamedSharding(mesh, PartitionSpec(rows))
    return NamedSharding(_with_parts(mesh, axis, parts), PartitionSpec(rows, axis))


def _axis_for_heads(mesh: Mesh) -> str | None:
    """Patterns may split the weights over an axis of any name."""
    others = [name for name in mesh.axis_names if name != DATA_AXIS]
    return MODEL_AXIS if MODEL_AXIS in others else max(others, key=mesh.shape.__getitem__, default=None)


def _with_parts(mesh: Mesh, axis: str, parts: int) -> Mesh:
    """The same devices in the same order, where `axis` has that size and a new one after it has the rest."""
    if parts == mesh.shape[axis]:
        return mesh
    at, names, sizes = mesh.axis_names.index(axis), [*mesh.axis_names], [*mesh.axis_sizes]
    names[at : at + 1], sizes[at : at + 1] = (axis, f"{axis}_copies"), (parts, -1)
    return Mesh(mesh.devices.reshape(sizes), tuple(names), (AxisType.Auto,) * len(names))
