"""One method of a compiled program: its placed weights and its code. The state comes with each call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.progress import progress
from exjax._support.weights import place
from exjax.passes.rewrite import constant_weights
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.calling.state import State
from exjax.runtime.calling.structure import Binder, unflatten
from exjax.runtime.calling.write_back import check_writable, write_back
from exjax.runtime.execution.executor import Executor
from exjax.runtime.execution.options import Options
from exjax.runtime.sharding.meshes import Placement
from exjax.runtime.tuning.tuner import Tuner
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.program import InputKind, OutputKind, Program


class Method:
    def __init__(
        self,
        lowered: Program,
        options: Options,
        tuner: Tuner | None,
        initial_state: Mapping[str, np.ndarray],
        place_weight: Callable[[Any, jax.sharding.Sharding], jax.Array],
    ) -> None:
        constants, buffers = constant_weights(lowered), lowered.inputs(InputKind.BUFFER)
        weights = {
            value: place_weight(constants[value], options.weight_sharding(value))
            for value in progress(constants, "Placing weights")
        }
        owned = {
            spec.name: weights[value] if value in weights else initial_state[spec.name]
            for spec, value in zip(lowered.graph_signature.input_specs, lowered.graph.inputs)
            if spec.kind is not InputKind.USER_INPUT
        }
        self.program = replace(lowered, weights=owned, methods={})
        self._reads = [name for name in buffers if name in initial_state]
        self._writes = lowered.mutated(OutputKind.BUFFER_MUTATION)
        self._draws = randomness.draws(lowered.graph)
        read, written = ([buffers[name] for name in names] for names in (self._reads, self._writes))
        self.executor = Executor(lowered.graph, weights, read, written, options, tuner)
        self._sharding = options.sharding
        self.bind, self._check = Binder(self.program), InputChecker(self.program)

        positions = {name: index for index, name in enumerate(lowered.user_inputs)}
        specs = list(enumerate(lowered.graph_signature.output_specs))
        self._results = [index for index, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        self._new_state = [index for index, spec in specs if spec.kind is OutputKind.BUFFER_MUTATION]
        self._written = {
            positions[spec.target]: index
            for index, spec in specs
            if spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target
        }

    def __call__(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = self.bind(args, kwargs)

        def keep(outputs: list[Any], key: Any) -> None:
            new = dict(zip(self._writes, map(outputs.__getitem__, self._new_state)))
            if new or self._draws:
                state.arrays = state.arrays | new | ({randomness.KEY: key} if self._draws else {})

        with jax.enable_x64(True), state.lock:
            inputs, from_host = self._on_device(self._check(leaves), leaves)
            if self._written:
                check_writable(list(self.program.user_inputs), leaves, self._written)
            try:
                outputs = self.executor(*self._operands(state, inputs), keep)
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

    def warm_up(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves = [
            np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
            for leaf in self.bind(args, kwargs)
        ]
        with jax.enable_x64(True), state.lock:
            self.executor.prepare(*self._operands(state, self._check(leaves)))

    def _operands(self, state: State, inputs: Sequence[Any]) -> tuple[list[Any], jax.Array | None]:
        arrays = state.arrays
        return [*map(arrays.__getitem__, self._reads), *inputs], arrays[randomness.KEY] if self._draws else None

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


class MethodOnMesh(Method):
    """Runs on a mesh with automatic axes, whatever the caller's has, and whatever mesh is set around the call."""

    def __call__(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self.bind(args, kwargs)):
            return super().__call__(state, args, kwargs)
        with jax.set_mesh(None), jax.enable_x64(True):
            return self._placement.for_user(super().__call__(state, args, kwargs))

    def warm_up(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with jax.set_mesh(None):
            super().warm_up(state, args, kwargs)

    @property
    def _placement(self) -> Placement:
        assert self.executor.options.placement
        return self.executor.options.placement

    def _place_input(self, array: jax.Array) -> jax.Array:
        return place(array, self._placement.batched(array.shape))
