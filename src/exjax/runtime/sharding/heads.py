"""Where arrays of [rows, heads, ...] lie that a client keeps on a mesh, such as a generator's keys and values."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax.lowering.shardings import DATA_AXIS, MODEL_AXIS, Shardings

if TYPE_CHECKING:
    from exjax.runtime.sharding.meshes import Placement

_SHARING_AXIS = "sharing_a_head"


def default_rules(mesh: Any) -> str | None:
    """A mesh with no axis for the model has all weights on each device, and splits only the batch."""
    return "tensor" if isinstance(mesh, Mesh) and MODEL_AXIS in mesh.shape else None


def fitted_to_heads(placement: Placement, heads: Collection[int]) -> Placement:
    """The same shards, on a mesh that can split so many heads as far as they divide.

    For 2 heads on an axis of 8, that axis gets the size 2, and a new one has the 4 devices that share a head. Weights
    are split over both. A second mesh for the heads alone would not do: `custom_partitioning` allows only one.
    """
    mesh, axes = placement.mesh, _head_axes(placement.mesh)
    size = _size(mesh, axes)
    parts = math.gcd(size, *(count for count in heads if math.gcd(count, size) > 1))
    if parts in (1, size):
        return placement
    at, names, sizes = mesh.axis_names.index(axes[0]), [*mesh.axis_names], [*mesh.axis_sizes]
    both = axes[0], _SHARING_AXIS
    names[at : at + 1], sizes[at : at + 1] = both, (parts, size // parts)

    def renamed(entry: Any) -> Any:
        old = entry if isinstance(entry, tuple) else [entry]
        return entry and tuple(new for axis in old for new in (both if axis == axes[0] else [axis]))

    def on_both(specs: Mapping[str, PartitionSpec]) -> dict[str, PartitionSpec]:
        return {name: PartitionSpec(*map(renamed, spec)) for name, spec in specs.items()}

    shardings = Shardings(Mesh(mesh.devices.reshape(sizes), tuple(names)), on_both(placement.shardings.specs))
    return replace(placement, shardings=shardings, specs=on_both(placement.specs))


class RowsAndHeads:
    """Rows that divide into `row_parts` are split over "data", and with `only_rows` in the place of the heads too."""

    def __init__(self, mesh: Mesh, only_rows: bool) -> None:
        self._mesh, self._head_axes = mesh, _head_axes(mesh)
        self._row_axes = (DATA_AXIS,) * (DATA_AXIS in mesh.shape) + self._head_axes * only_rows
        self.row_parts = _size(mesh, self._row_axes)

    def sharding(self, shape: Sequence[int]) -> NamedSharding:
        rows = self._row_axes if shape[0] % self.row_parts == 0 else ()
        heads = tuple(axis for axis in self._head_axes if axis not in rows)
        while math.prod(shape[1:2]) % _size(self._mesh, heads):
            heads = heads[:-1]
        return NamedSharding(self._mesh, PartitionSpec(*(rows or None, heads or None)[: len(shape)]))


def _head_axes(mesh: Mesh) -> tuple[str, ...]:
    """Patterns may split the weights over an axis of any name."""
    names = mesh.axis_names
    if _SHARING_AXIS in names:
        return names[names.index(_SHARING_AXIS) - 1], _SHARING_AXIS
    others = sorted((name for name in names if name != DATA_AXIS), key=mesh.shape.__getitem__)
    return (MODEL_AXIS,) if MODEL_AXIS in others else tuple(others[-1:])


def _size(mesh: Mesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
