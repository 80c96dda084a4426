"""How a program's weights and batches are split over a mesh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from exjax_ir.types import TensorType

DATA_AXIS, MODEL_AXIS = "data", "model"


@dataclass(frozen=True, eq=False)
class Shardings:
    """`specs` has the weights that are split, by name and over PyTorch's dims. Every device has all of any other."""

    mesh: Mesh
    specs: Mapping[str, PartitionSpec]

    @cached_property
    def automatic_mesh(self) -> Mesh:
        """The same devices. Kernels state no shardings, which explicit axes would demand of them."""
        return Mesh(self.mesh.devices, self.mesh.axis_names, (AxisType.Auto,) * len(self.mesh.axis_names))

    def spec(self, name: str, type: TensorType | None = None) -> PartitionSpec:
        """With a `type`, for an array whose axes are in its dim order."""
        spec = self.specs.get(name, PartitionSpec())
        if type is None or name not in self.specs:
            return spec
        return PartitionSpec(*(spec[dim] if dim < len(spec) else None for dim in type.dim_order))

    def of(self, name: str, type: TensorType | None = None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(name, type))

    def constrained(self, array: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Within a trace in which the axes are automatic.

        Around cuDNN or a callback, JAX refuses two meshes that differ in their axes' types, unless one has no devices.
        """
        mesh = self.automatic_mesh.abstract_mesh if self.mesh.explicit_axes else self.mesh
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def batch_spec(self, shape: Sequence[int]) -> PartitionSpec:
        """For an input or a result."""
        splits = DATA_AXIS in self.mesh.shape and shape and shape[0] % self.mesh.shape[DATA_AXIS] == 0
        return PartitionSpec(DATA_AXIS) if splits else PartitionSpec()


def axes_of(entry: Any) -> tuple[str, ...]:
    """The axes that one entry of a `PartitionSpec` names."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def as_computed(result: jax.Array) -> jax.Array:
    """For a result that may be gathered next. Told that a product's is whole, XLA would gather the weight instead."""
    return jax.lax.optimization_barrier(result)
