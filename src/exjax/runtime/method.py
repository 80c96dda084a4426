"""Calling a loaded method as the model was called: checks, sizes and results. The state comes with each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from exjax._support.weights import place
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.calling.state import State
from exjax.runtime.calling.structure import Binder, unflatten
from exjax.runtime.calling.write_back import check_writable, write_back
from exjax.runtime.execution.options import without_mesh
from exjax.runtime.loaded import LoadedProgram
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.program import OutputKind
from exjax_ir.types import FixedType, TensorType
from exjax_kernels.jax_private import Call, adopt
from exjax_kernels.registry import users_kernels

if TYPE_CHECKING:
    from exjax.runtime.sizes.buckets import Buckets
    from exjax.runtime.sizes.sizer import Sizer

_SHORTCUTS, _PREPARED_SHAPES = 8, 1024


class Method:
    def __init__(self, loaded: LoadedProgram, name: str, pad: Mapping[str, Any], buckets: Buckets | None) -> None:
        self.program, self.executor, self._tuner = loaded.method(name), loaded.executors[name], loaded.tuner
        self._sharding, self._mesh = self.executor.options.sharding, self.executor.options.placement
        self._draws = randomness.draws(self.program.graph)
        self.bind, self._check = Binder(self.program), InputChecker(self.program)
        self._sizer = _sizer(loaded, name, pad, buckets) if self._check.is_dynamic else None
        self.has_buckets = bool(self._sizer and self._sizer.has_buckets)
        self._prepared: set[Any] = set()
        self._shortcuts: list[tuple[list[Any], Call]] = []
        self._gives_leaf = self.program.call.result.kind == "leaf"

        positions = {name: index for index, name in enumerate(self.program.user_inputs)}
        specs = list(enumerate(self.program.graph_signature.output_specs))
        self._results = [index for index, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        self._new_state = [index for index, spec in specs if spec.kind is OutputKind.BUFFER_MUTATION]
        self._written = {
            positions[spec.target]: index
            for index, spec in specs
            if spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target
        }
        is_pure = not (self.executor.reads or self._draws or self._written)
        self._is_plain = is_pure and not self._mesh and not loaded.proofs[name].lengths

    def call(self, state: State, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        leaves = args if len(args) == self.bind.flat_count and not kwargs else self.bind(args, kwargs)
        for expected, shortcut in self._shortcuts:
            for index, cls, shape, dtype, sharding in expected:
                leaf = leaves[index]
                if leaf.__class__ is not cls or leaf.shape != shape or leaf.dtype != dtype:
                    break
                if sharding and leaf.sharding is not sharding and leaf.sharding != sharding:
                    break
            else:
                try:
                    outputs = shortcut(leaves)
                except (TypeError, ValueError, RuntimeError):
                    break  # the long way names the fault
                return outputs[0] if self._gives_leaf else unflatten(self.program.call.result, iter(outputs))
        return self._checked_call(state, leaves)

    def _checked_call(self, state: State, leaves: Sequence[Any]) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise InputError("a compiled program cannot be traced; under jit, grad or vmap, use exjax.to_jax")
        with without_mesh(self._mesh), jax.enable_x64(True):
            inputs, from_host = self._on_device(self._check(leaves), leaves)
            if self._written:
                check_writable(list(self.program.user_inputs), leaves, self._written)
            execute = partial(self._execute, state, from_host)
            try:
                outputs = [*map(self._from_host, self._sizer(execute, inputs))] if self._sizer else execute(inputs)
            except jax.errors.JaxRuntimeError as error:  # above all, a device that is out of memory
                raise ExecutionError(f"XLA cannot run the program on these inputs: {error}") from error
            for position, index in self._written.items():
                write_back(leaves[position], place(outputs[index], self._sharding).addressable_data(0))
            if self._is_plain and all(x is leaf and hasattr(x, "shape") for x, leaf in zip(inputs, leaves)):
                self._add_shortcut(leaves)
            results = [outputs[index] for index in self._results]
            return unflatten(
                self.program.call.result, map(self._mesh.for_user, results) if self._mesh else iter(results)
            )

    def warm_up(self, state: State, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        def prepare(inputs: Sequence[Any]) -> None:
            self._tune(state, inputs, may_run=False)
            self.executor.prepare(*self._operands(state, inputs), for_good=True)

        with without_mesh(self._mesh), jax.enable_x64(True):
            inputs = self._check([*map(_stand_in, self.bind(args, kwargs))]) if args or kwargs else None
            if self._sizer:
                self._sizer.warm_up(prepare, inputs)
            else:
                types = (value.type for value in self.program.user_inputs.values())
                prepare(inputs or [type.value if isinstance(type, FixedType) else _stand_in(type) for type in types])

    def _execute(self, state: State, from_host: bool, inputs: Sequence[Any]) -> list[Any]:
        def keep(outputs: list[Any], key: Any) -> None:
            new = dict(zip(self.executor.writes, map(outputs.__getitem__, self._new_state)))
            if new or self._draws:
                state.arrays = state.arrays | new | ({randomness.KEY: key} if self._draws else {})

        if self._tuner:
            self._tune(state, inputs, may_run=True)
            self._tuner = None
        # Calls with state take turns, but none should wait while another's shape is compiled.
        if state.initial and (shapes := tuple([getattr(x, "shape", x) for x in inputs])) not in self._prepared:
            self.executor.prepare(*self._operands(state, inputs))
            self._prepared = {shapes, *self._prepared} if len(self._prepared) < _PREPARED_SHAPES else {shapes}
        with state.lock:
            outputs = self.executor(*self._operands(state, inputs), keep)
            if from_host:
                _wait_for(outputs)
        return outputs

    def _tune(self, state: State, inputs: Sequence[Any], may_run: bool) -> None:
        if tuner := self._tuner:
            with state.lock:  # since the candidates are timed on the state
                tuner.tune(self.executor.delegate_calls(*self._operands(state, inputs), may_run))

    def _add_shortcut(self, leaves: Sequence[Any]) -> None:
        """These inputs have passed the checks as they came, so others like them need none."""
        if self._sizer and not self._sizer.has_code_for(leaves):
            return
        if shortcut := self.executor.shortcut(leaves):
            expected = [(i, x.__class__, x.shape, x.dtype, getattr(x, "sharding", None)) for i, x in enumerate(leaves)]
            self._shortcuts = [(expected, shortcut), *self._shortcuts[: _SHORTCUTS - 1]]
        else:
            self._is_plain = False

    def _from_host(self, output: Any) -> Any:
        if output.__class__ is not np.ndarray:
            return output
        return self._placed(output) if self._mesh else adopt(output, self._sharding)

    def _operands(self, state: State, inputs: Sequence[Any]) -> tuple[list[Any], jax.Array | None]:
        arrays = state.arrays
        return [*map(arrays.__getitem__, self.executor.reads), *inputs], arrays[randomness.KEY] if self._draws else None

    def _on_device(self, inputs: list[Any], leaves: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        """Also says whether an input is in memory that the caller can write: NumPy's or torch's."""
        from_host = False
        for index, value in enumerate(inputs):
            if value.__class__ is np.ndarray:
                from_host = True
            elif isinstance(value, jax.Array):
                from_host |= value is not leaves[index]
                if value.sharding != self._sharding:
                    inputs[index] = self._placed(value)
        return inputs, from_host

    def _placed(self, array: Any) -> jax.Array:
        return place(array, self._mesh.batched(array.shape) if self._mesh else self._sharding)


def _sizer(loaded: LoadedProgram, name: str, pad: Mapping[str, Any], buckets: Buckets | None) -> Sizer:
    from exjax.runtime.sizes.sizer import Sizer

    options = loaded.options
    # A mesh splits a batch itself.
    unknown_ops = None if options.placement else {kernel.name for kernel in users_kernels(options.target.registry)}
    return Sizer(loaded.method(name), pad, buckets, unknown_ops, loaded.proofs[name])


def _wait_for(outputs: Sequence[Any]) -> None:
    """XLA may be reading the caller's own memory, which they are free to change once the call returns."""
    for output in outputs:
        if hasattr(output, "block_until_ready"):
            output.block_until_ready()


def _stand_in(leaf: Any) -> Any:
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct | TensorType)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_abstract else leaf
