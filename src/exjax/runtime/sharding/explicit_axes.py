"""Running a graph on arrays whose shardings are a part of their types, as on a mesh from `jax.make_mesh`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from exjax_ir.graph import Value
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.types import TensorType

# From a graph's inputs and the random key to its outputs and the next key.
Run = Callable[[Sequence[Any], Any], tuple[list[Any], Any]]


def run_with_automatic_axes(run: Run, program: Program, inputs: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
    """Kernels state no shardings, which explicit axes would demand of them, so XLA is left to choose."""
    arrays = {index: array for index, array in enumerate(inputs) if isinstance(array, jax.Array)}
    shardings = {program.graph.inputs[index]: jax.typeof(array).sharding for index, array in arrays.items()}
    mesh = next((sharding.mesh for sharding in shardings.values() if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return run(inputs, key)
    specs = _output_specs(program, {value: tuple(sharding.spec) for value, sharding in shardings.items()})
    outputs: list[Any] = []

    def on_arrays(arrays: dict[int, Any], key: Any) -> tuple[dict[int, Any], Any]:
        outputs[:], key = run([arrays.get(index, value) for index, value in enumerate(inputs)], key)
        return {index: outputs[index] for index in specs}, key

    wanted = {index: NamedSharding(mesh, PartitionSpec(*spec)) for index, spec in specs.items()}
    out_sharding = wanted, None if key is None else NamedSharding(mesh, PartitionSpec())
    automatic = jax.sharding.auto_axes(on_arrays, axes=mesh.explicit_axes, out_sharding=out_sharding)
    results, key = jax.jit(automatic)(arrays, key)
    return [results.get(index, output) for index, output in enumerate(outputs)], key


def _output_specs(program: Program, given: dict[Value, tuple[Any, ...]]) -> dict[int, tuple[Any, ...]]:
    """New state is sharded as the old was. A result's first dim is split as an input's of the same size is."""
    user_inputs = program.user_inputs
    replaced = {
        OutputKind.BUFFER_MUTATION: program.inputs(InputKind.BUFFER),
        OutputKind.USER_INPUT_MUTATION: user_inputs,
    }
    batches = {v.tensor.shape[:1]: given[v][:1] for v in user_inputs.values() if any(given.get(v, ())[:1])}
    return {
        index: given.get(replaced[spec.kind][spec.target], ()) if spec.target else batches.get(value.type.shape[:1], ())
        for index, (spec, value) in enumerate(zip(program.graph_signature.output_specs, program.graph.outputs))
        if isinstance(value, Value) and isinstance(value.type, TensorType)
    }
