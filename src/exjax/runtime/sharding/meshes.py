"""Where a program's arrays lie on a mesh of devices. XLA's partitioner splits the computation to match."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.pipeline import run_passes
from exjax_ir.errors import InputError
from exjax_ir.graph import DELEGATE, Value
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.types import TensorType

_DELEGATE = op(DELEGATE, graph=Var("graph")).named("node")
DATA_AXIS = "data"
Rules = Mapping[str, PartitionSpec]


@dataclass(frozen=True, eq=False)
class Placement:
    """`specs` has the weights and the new state, by their values' names. Any other array is split by its first dim."""

    user_mesh: Mesh
    mesh: Mesh
    specs: Mapping[str, PartitionSpec]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, value: Value, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.specs[value.name]) if value.name in self.specs else self.batched(shape)

    def batched(self, shape: Sequence[int]) -> NamedSharding:
        splits = DATA_AXIS in self.mesh.shape and shape and shape[0] % self.mesh.shape[DATA_AXIS] == 0
        return NamedSharding(self.mesh, PartitionSpec(DATA_AXIS)) if splits else self.replicated

    def for_user(self, result: Any) -> Any:
        """The same shards, labelled with the caller's own axis types."""
        if not isinstance(result, jax.Array):
            return result
        return jax.device_put(result, NamedSharding(self.user_mesh, self.batched(result.shape).spec))


def first_device(mesh: Mesh | None, rules: Rules | None, device: Any) -> jax.Device:
    """Check `compile`'s options, and return the device that prepares the weights that no rule shards."""
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh= must be a jax.sharding.Mesh, as from jax.make_mesh, not {type(mesh).__name__}")
    if device is not None:
        raise InputError("give device= or mesh=, not both")
    if not mesh.local_devices:
        raise InputError("the mesh holds no device of this process")
    if not isinstance(rules, Mapping | None):
        raise InputError(f"rules= must be a dict from name patterns to PartitionSpecs, not {type(rules).__name__}")
    if DATA_AXIS not in mesh.shape and not rules and mesh.size > 1:
        raise InputError(
            f"nothing would be split over the axes {mesh.axis_names}; name one {DATA_AXIS!r} to split the batch, "
            "or pass rules= to shard the weights"
        )
    return mesh.local_devices[0]


def lower_for_mesh(program: Program, target: Target, mesh: Mesh, rules: Rules) -> tuple[Program, Placement]:
    """Run the passes so that a sharded weight keeps its name and shape, and is never whole on one device."""
    sharded = _match(program, mesh, rules)
    lowered = run_passes(program, replace(target, kept=frozenset(sharded)))
    held = lowered.weight_inputs
    specs = {value.name: sharded.get(name, PartitionSpec()) for name, value in held.items()}
    for spec, value in zip(lowered.graph_signature.output_specs, lowered.graph.outputs):
        if spec.kind is OutputKind.BUFFER_MUTATION and spec.target and (found := _DELEGATE.match(value)):
            inner = found["graph"].outputs[found["node"].outputs.index(value)]
            specs[inner.name] = specs[held[spec.target].name]
    # Kernels state no shardings, which explicit axes would demand of them.
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return lowered, Placement(mesh, automatic, specs)


def _match(program: Program, mesh: Mesh, rules: Rules) -> dict[str, PartitionSpec]:
    """By name, the spec of each weight that is split, from the first rule that matches one of its names."""
    for pattern, spec in rules.items():
        if not isinstance(pattern, str) or not isinstance(spec, PartitionSpec):
            raise InputError(f"a rule maps a name pattern to a jax.sharding.PartitionSpec, not {pattern!r} to {spec!r}")
    others = [name for method in program.methods.values() for name in method.weights]
    sharded, idle = {}, {pattern: None for pattern in rules if not any(fnmatchcase(name, pattern) for name in others)}
    for value, weight in zip(program.graph.inputs, program.graph_signature.input_specs):
        names = () if weight.kind is InputKind.USER_INPUT else (weight.name, *weight.aliases)
        patterns = [pattern for pattern in rules if any(fnmatchcase(name, pattern) for name in names)]
        for pattern in patterns:
            idle.pop(pattern, None)
        if patterns and any(axis is not None for axis in rules[patterns[0]]):
            subject = f"the rule {patterns[0]!r}, {rules[patterns[0]]}, cannot shard `{weight.name}`, {value.type}"
            sharded[weight.name] = _fitted(rules[patterns[0]], value.tensor, mesh, subject)
    if idle:
        some = ", ".join(list(program.weights)[:3])
        raise InputError(
            f"the rule {next(iter(idle))!r} matches no weight; `*` stands for any text in names like {some}"
        )
    return sharded


def _fitted(spec: PartitionSpec, type: TensorType, mesh: Mesh, subject: str) -> PartitionSpec:
    """`spec`, which speaks of PyTorch's dims, for the axes of the array that holds the weight."""
    if len(spec) > type.rank:
        raise InputError(f"{subject}: it has only {type.rank} dims")
    entries, free = [*spec, *[None] * (type.rank - len(spec))], dict(mesh.shape)
    for size, entry in zip(type.shape, entries):
        counts = []
        for axis in () if entry is None else entry if isinstance(entry, tuple) else (entry,):
            if axis not in free:
                raise InputError(f"{subject}: the mesh has the axes {mesh.axis_names}, and each may be used once")
            counts.append(free.pop(axis))
        if size % math.prod(counts):  # type: ignore[operator]
            raise InputError(f"{subject}: {size} does not divide into {math.prod(counts)} equal parts")
    return PartitionSpec(*(entries[dim] for dim in type.dim_order))
