"""Where a lowered program's arrays lie on a mesh of devices. XLA's partitioner splits the computation to match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax.lowering.shardings import Shardings
from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.pipeline import run_passes
from exjax.passes.stacks import join_stacks
from exjax.runtime.sharding.fsdp import Observer, batch_keeper
from exjax.runtime.sharding.rules import Rules, check_rules
from exjax_ir.errors import InputError
from exjax_ir.graph import DELEGATE, Graph, Value
from exjax_ir.program import OutputKind, Program

_DELEGATE = op(DELEGATE, graph=Var("graph")).named("node")


@dataclass(frozen=True, eq=False)
class Placement:
    """`specs` has the weights and the new state, by their values' names. Any other array is split by its first dim."""

    shardings: Shardings
    specs: Mapping[str, PartitionSpec]

    @property
    def mesh(self) -> Mesh:
        return self.shardings.automatic_mesh

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, value: Value, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.specs[value.name]) if value.name in self.specs else self.batched(shape)

    def batched(self, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.shardings.batch_spec(shape))

    def batch_keeper(self, graph: Graph, inputs: Sequence[Any]) -> Observer | None:
        """For a delegate's graph, of whose inputs those that are no weights hold the batch."""
        return batch_keeper(self.shardings, [x for v, x in zip(graph.inputs, inputs) if v.name not in self.specs])

    def for_user(self, result: Any) -> Any:
        """The same shards, labelled with the caller's own axis types."""
        if not isinstance(result, jax.Array):
            return result
        return jax.device_put(result, NamedSharding(self.shardings.mesh, self.shardings.batch_spec(result.shape)))


def first_device(mesh: Mesh | None, rules: Rules | None, device: Any) -> jax.Device:
    """Check `compile`'s options, and return the device that prepares the weights that no rule shards."""
    if mesh is not None and device is not None:
        raise InputError("give device= or mesh=, not both")
    check_rules(mesh, rules)
    assert mesh
    return mesh.local_devices[0]


def lower_split(program: Program, target: Target, shardings: Shardings) -> tuple[Program, Shardings]:
    """Run the passes so that a split weight keeps its name and shape, and is never whole on one device.

    Only those that the graph stacks, as it may a layer's experts, become one: each call would copy them otherwise.
    """
    specs = dict(shardings.specs)
    program, stacks = join_stacks(program, target, specs)
    specs |= {name: PartitionSpec(None, *specs[first]) for name, first in stacks.items()}
    return run_passes(program, replace(target, kept=frozenset(specs))), replace(shardings, specs=specs)


def lower_for_mesh(program: Program, target: Target, shardings: Shardings) -> tuple[Program, Placement]:
    lowered, shardings = lower_split(program, target, shardings)
    held = lowered.weight_inputs
    specs = {value.name: shardings.spec(name, value.tensor) for name, value in held.items()}
    for spec, value in zip(lowered.graph_signature.output_specs, lowered.graph.outputs):
        if spec.kind is OutputKind.BUFFER_MUTATION and spec.target and (found := _DELEGATE.match(value)):
            inner = found["graph"].outputs[found["node"].outputs.index(value)]
            specs[inner.name] = specs[held[spec.target].name]
    return lowered, Placement(shardings, specs)
