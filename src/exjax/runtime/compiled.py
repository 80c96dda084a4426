"""`exjax.compile`: a program as a callable that owns its weights and its state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.progress import progress
from exjax._support.weights import place
from exjax.lowering.target import Target
from exjax.passes.pipeline import run_passes
from exjax.passes.rewrite import constant_weights
from exjax.runtime.calling.inputs import InputChecker, is_dynamic
from exjax.runtime.calling.state import State, StateSnapshot
from exjax.runtime.calling.structure import Binder, unflatten
from exjax.runtime.calling.write_back import check_writable, write_back
from exjax.runtime.execution.executor import Executor
from exjax.runtime.execution.options import Options, find_device
from exjax.runtime.sharding.meshes import Rules, first_device, lower_for_mesh
from exjax.runtime.tuning.examples import made_up_inputs
from exjax.runtime.tuning.tuner import Tuner
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_kernels.registry import Ability, Registry


def compile(
    program: Program,
    *,
    device: jax.Device | str | None = None,
    precision: str = "highest",
    tune: bool | float = False,
    registry: Registry | None = None,
    mesh: jax.sharding.Mesh | None = None,
    rules: Rules | None = None,
    native: bool = True,
) -> CompiledProgram:
    """Run the passes and place the weights. XLA compiles for each input shape at its first call, or in `warm_up`.

    `tune` times the candidate kernels of each op that has several, for a minute or for that many seconds at most.
    `registry` holds kernels for custom ops, and ones that take the place of ours. On a `mesh` the batch is split
    over the axis "data", and `rules` maps patterns of weights' names, such as "*.query.weight", to `PartitionSpec`s.
    `native=False` leaves every op to XLA, without exjax's own CPU kernels.
    """
    if mesh is not None or rules is not None:
        device = first_device(mesh, rules, device)
    chosen = find_device(device)
    needs = Ability.NONE if mesh is None else Ability.SHARD
    options = Options(Target.of(registry, chosen.platform, precision, native, needs=needs), chosen)
    tuner = Tuner.of(tune)
    with jax.enable_x64(True), jax.default_device(chosen):
        if mesh is not None:
            with jax.set_mesh(None):
                lowered, placement = lower_for_mesh(program, options.target, mesh, rules or {})
                return CompiledOnMesh(lowered, replace(options, placement=placement), tuner)
        run = CompiledProgram(run_passes(program, options.target), options, tuner)
    # Other programs are tuned at their first call: on its shapes, and on values for which a loop ends.
    is_static = not any(is_dynamic(value.type) for value in program.user_inputs.values())
    if tuner and is_static and not any(node.subgraphs for node in program.graph.nodes):
        run.warm_up(**unflatten(program.call.arguments, iter(made_up_inputs(program))))
    return run


class CompiledProgram:
    """Takes NumPy, JAX or torch inputs as the model did, and returns `jax.Array`s in the model's own structure."""

    def __init__(self, lowered: Program, options: Options, tuner: Tuner | None) -> None:
        constants = constant_weights(lowered)
        weights = {v: place(constants[v], options.weight_sharding(v)) for v in progress(constants, "Placing weights")}
        names = {value: name for name, value in lowered.inputs(*InputKind).items()}
        self._state = State(lowered, options)
        placed: dict[str, Any] = {names[value]: array for value, array in weights.items() if value in names}
        self.program = replace(lowered, weights={**lowered.weights, **placed, **self._state.initial_buffers})
        buffers = lowered.inputs(InputKind.BUFFER)
        self._executor = Executor(
            lowered.graph, weights, [buffers[name] for name in self._state.buffers], options, tuner
        )
        self._sharding = options.sharding
        self._bind, self._check = Binder(self.program), InputChecker(self.program)
        self._lock = threading.RLock() if self._state.arrays else contextlib.nullcontext()

        positions = {name: index for index, name in enumerate(lowered.user_inputs)}
        specs = list(enumerate(lowered.graph_signature.output_specs))
        self._results = [index for index, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        self._new_state = [index for index, spec in specs if spec.kind is OutputKind.BUFFER_MUTATION]
        self._written = {
            positions[spec.target]: index
            for index, spec in specs
            if spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self._bind(args, kwargs)
        with jax.enable_x64(True), self._lock:
            inputs, from_host = self._on_device(self._check(leaves), leaves)
            if self._written:
                check_writable(list(self.program.user_inputs), leaves, self._written)
            state = self._state
            try:
                outputs, key = self._executor(state.with_inputs(inputs), state.key)
                state.advance(map(outputs.__getitem__, self._new_state), key)
                if from_host:
                    # XLA may be reading the caller's own memory, which they are free to change once this returns.
                    for output in outputs:
                        if isinstance(output, jax.Array):
                            output.block_until_ready()
            except jax.errors.JaxRuntimeError as error:  # above all, a device that is out of memory
                raise ExecutionError(f"XLA cannot run the program on these inputs: {error}") from error
            for position, index in self._written.items():
                write_back(leaves[position], place(outputs[index], self._sharding).addressable_data(0))
        return unflatten(self.program.call.result, map(outputs.__getitem__, self._results))

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for the shapes of these inputs, arrays or `jax.ShapeDtypeStruct`s, without running anything."""
        leaves = [
            np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
            for leaf in self._bind(args, kwargs)
        ]
        with jax.enable_x64(True), self._lock:
            self._executor.prepare(self._state.with_inputs(self._check(leaves)), self._state.key)

    @property
    def state(self) -> StateSnapshot:
        """Copies of the mutated buffers, and of the random key if there is one. Assign to it, or to an item."""
        with jax.enable_x64(True), self._lock:
            return StateSnapshot(self._state.read(), self._update_state)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._update_state(values)

    def reset(self) -> None:
        """Give the state its saved values again."""
        with jax.enable_x64(True), self._lock:
            self._state.reset()

    def _update_state(self, values: Mapping[str, Any]) -> None:
        with jax.enable_x64(True), self._lock:
            self._state.update(values)

    def _on_device(self, inputs: list[Any], leaves: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        """Also says whether an input is in memory that the caller can write: NumPy's or torch's."""
        from_host = False
        for index, value in enumerate(inputs):
            if value.__class__ is np.ndarray:
                from_host = True
            elif isinstance(value, jax.core.Tracer):
                raise InputError("a compiled program cannot be traced; under jit, grad or vmap, use exjax.to_jax")
            elif isinstance(value, jax.Array):
                from_host |= value is not leaves[index]
                if value.sharding != self._sharding:
                    inputs[index] = self._place_input(value)
        return inputs, from_host

    def _place_input(self, array: jax.Array) -> jax.Array:
        return jax.device_put(array, self._sharding)

    def _repr_html_(self) -> str:
        return self.program._repr_html_()

    def __repr__(self) -> str:
        return f"<compiled {repr(self.program)[1:]}"


class CompiledOnMesh(CompiledProgram):
    """Runs on a mesh with automatic axes, whatever the caller's has, and whatever mesh is set around the call."""

    def __init__(self, lowered: Program, options: Options, tuner: Tuner | None) -> None:
        super().__init__(lowered, options, tuner)
        assert options.placement
        self._placement = options.placement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._bind(args, kwargs)):
            return super().__call__(*args, **kwargs)
        with jax.set_mesh(None), jax.enable_x64(True):
            return self._placement.for_user(super().__call__(*args, **kwargs))

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        with jax.set_mesh(None):
            super().warm_up(*args, **kwargs)

    def _place_input(self, array: jax.Array) -> jax.Array:
        return place(array, self._placement.batched(array.shape))
