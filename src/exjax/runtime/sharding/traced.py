"""Running a graph on a mesh within the caller's own trace, as `to_jax` and `to_flax` do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax.lowering.shardings import Shardings, as_computed, axes_of
from exjax_ir.graph import Value, is_tensor
from exjax_ir.program import InputKind, OutputKind, Program

# From a graph's inputs and the random key to its outputs and the next key.
Run = Callable[[Sequence[Any], Any], tuple[list[Any], Any]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Concrete:
    """A Python value or a NumPy array that passes through `jit` as it is."""

    value: Any

    def _key(self) -> Any:
        value = self.value
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Concrete) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class OnMesh:
    """`run`, on the mesh of `shardings`, or on that of inputs whose types have explicit axes. Otherwise as it is.

    Kernels state no shardings, which explicit axes would demand of them, so XLA is left to choose. Weights are held to
    their shardings, and so their gradients are too. The inputs in `on_host` decide sizes, and must stay concrete.
    """

    def __init__(self, run: Run, program: Program, shardings: Shardings | None, on_host: Collection[Value]) -> None:
        self._run, self._program, self._shardings, self._on_host = run, program, shardings, on_host
        self._jitted = jax.jit(self._traced, static_argnums=0)

    def __call__(self, inputs: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        meshes = (jax.typeof(array).sharding.mesh for array in inputs if isinstance(array, jax.Array))
        mesh = self._shardings.mesh if self._shardings else next((m for m in meshes if m.explicit_axes), None)
        if mesh is None:
            return self._run(inputs, key)
        outputs, key = self._jitted(mesh, list(map(self._operand, self._program.graph.inputs, inputs)), key)
        return _opened(outputs), key

    def _operand(self, value: Value, given: Any) -> Any:
        if isinstance(given, jax.core.Tracer):
            return given
        if not is_tensor(value) or value in self._on_host:
            return _Concrete(np.array(given) if is_tensor(value) else given)
        if isinstance(given, np.ndarray) and given.dtype.itemsize > 4:
            with jax.enable_x64(True):  # or `jit` would narrow it
                return jax.numpy.asarray(given)
        return given

    def _traced(self, mesh: Mesh, inputs: list[Any], key: Any) -> tuple[list[Any], Any]:
        given, graph = self._input_specs(inputs), self._program.graph
        wanted = _output_specs(self._program, given)
        numbers: dict[int, _Concrete] = {}

        def on_arrays(inputs: list[Any], key: Any) -> tuple[dict[int, Any], Any]:
            held = [self._held(x, given[v]) if v in given else x for v, x in zip(graph.inputs, inputs)]
            outputs, key = self._run(_opened(held), key)
            numbers.update((index, _Concrete(output)) for index, output in enumerate(outputs) if index not in wanted)
            return {index: self._held(as_computed(outputs[index]), spec) for index, spec in wanted.items()}, key

        function: Callable[..., Any] = on_arrays
        if mesh.explicit_axes:
            typed = {index: _explicit(mesh, spec) for index, spec in wanted.items()}
            out_sharding = typed, None if key is None else NamedSharding(mesh, PartitionSpec())
            function = jax.sharding.auto_axes(on_arrays, axes=mesh.explicit_axes, out_sharding=out_sharding)
            if self._shardings:  # names the devices, for a caller whose own arguments are all on the host
                placed = {index: NamedSharding(mesh, spec) for index, spec in wanted.items()}
                function = jax.jit(function, out_shardings=(placed, out_sharding[1]))
        arrays, key = function(inputs, key)
        return [arrays[index] if index in arrays else numbers[index] for index in range(len(graph.outputs))], key

    def _input_specs(self, inputs: Sequence[Any]) -> dict[Value, PartitionSpec]:
        specs, shardings = {}, self._shardings
        for spec, value, array in zip(self._program.graph_signature.input_specs, self._program.graph.inputs, inputs):
            if isinstance(array, _Concrete):
                continue
            if shardings is None:
                specs[value] = jax.typeof(array).sharding.spec
            elif spec.kind is InputKind.USER_INPUT:
                specs[value] = shardings.batch_spec(array.shape)
            else:
                specs[value] = shardings.spec(spec.name, value.tensor)
        return specs

    def _held(self, array: Any, spec: PartitionSpec) -> Any:
        return self._shardings.constrained(array, spec) if self._shardings else array


def _opened(items: Sequence[Any]) -> list[Any]:
    return [item.value if isinstance(item, _Concrete) else item for item in items]


def _explicit(mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
    """What a type shows of `spec`, on a mesh that may have automatic axes too."""
    shown = (tuple(axis for axis in axes_of(entry) if axis in mesh.explicit_axes) or None for entry in spec)
    return NamedSharding(mesh, PartitionSpec(*shown))


def _output_specs(program: Program, given: Mapping[Value, PartitionSpec]) -> dict[int, PartitionSpec]:
    """New state is sharded as the old was. A result's first dim is split as an input's of the same size is."""
    user_inputs, whole = program.user_inputs, PartitionSpec()
    replaced = {
        OutputKind.BUFFER_MUTATION: program.inputs(InputKind.BUFFER),
        OutputKind.USER_INPUT_MUTATION: user_inputs,
    }
    firsts = {value: tuple(given[value])[:1] for value in user_inputs.values() if value in given and is_tensor(value)}
    batches = {value.tensor.shape[:1]: PartitionSpec(*first) for value, first in firsts.items() if any(first)}

    def as_before(old: Value) -> PartitionSpec:
        """Results come in PyTorch's order of dims, and inputs in their own."""
        by_dim = dict(zip(old.tensor.dim_order, given.get(old, whole)))
        return PartitionSpec(*map(by_dim.get, range(old.tensor.rank)))

    return {
        index: as_before(replaced[spec.kind][spec.target])
        if spec.target
        else batches.get(value.tensor.shape[:1], whole)
        for index, (spec, value) in enumerate(zip(program.graph_signature.output_specs, program.graph.outputs))
        if isinstance(value, Value) and is_tensor(value)
    }
