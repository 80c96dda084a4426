"""The classes behind `to_flax`. Importing this file imports Flax."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from exjax.interop.flax_modes import Modes
from exjax.interop.flax_scopes import Path, Scope, find, nest
from exjax.lowering.target import Target
from exjax.runtime.calling import randomness
from exjax.runtime.calling.structure import Binder
from exjax.runtime.calling.write_back import check_writable, write_back
from exjax.runtime.pure import master_weight, without_gradient
from exjax.runtime.pure_function import without_values
from exjax_ir.arrays import to_numpy
from exjax_ir.errors import InputError, warn
from exjax_ir.program import SHARED_KINDS, InputKind, InputSpec, OutputKind, Program, map_methods
from exjax_ir.stacks import members
from exjax_kernels.dtypes import FLOATS, is_inexact

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

# The parameters of Flax's own layers are trainable too, so one filter serves a model that has both.
Trainable = nnx.Param


class Frozen(nnx.Variable):
    """A parameter without `requires_grad`. It is no `nnx.Param`, so no optimizer touches it, even to decay it."""


class ImportedModule(Scope):
    def __init__(
        self, program: Program, runnable: Program, target: Target, rngs: Any, is_training: bool | None
    ) -> None:
        """`runnable` is the program, or its scanned form."""
        if not isinstance(rngs, nnx.Rngs | None):
            raise InputError(f"rngs= must be an nnx.Rngs, not {type(rngs).__name__}")
        modes = Modes(program, runnable, target)
        if modes.draws:
            if rngs is not None and "dropout" not in rngs and "default" not in rngs:
                raise InputError("rngs= needs a default or a dropout stream, as in nnx.Rngs(0)")
            self.rngs = nnx.RngStream((nnx.Rngs(0) if rngs is None else rngs).dropout(), tag="dropout")
            if target.shardings:  # restored from a checkpoint, it would otherwise be bound to one device
                everywhere = jax.jit(lambda state: state, out_shardings=target.shardings.of(randomness.KEY))
                nnx.update(self.rngs, everywhere(nnx.state(self.rngs)))
        stacks = _weight_names(runnable) - _weight_names(program)
        stacked = {member: stack for stack in stacks for member in members(stack)}
        variables = _variables([runnable, program], target, stacked)
        fixed = {name: np.asarray(variables.pop(name).get_value()) for name in modes.buffers_on_host}
        paths = nest(self, variables, ["__call__", "__exjax_program__", "_imported", "rngs"])
        held = {*paths, *(member for member, stack in stacked.items() if stack in paths)}
        skeleton = map_methods(lambda method: without_values(method, held), program)
        self._imported = _Imported(modes, skeleton, paths, fixed, stacked)
        # `train()` and `eval()` set these, also when they are called on a module that holds this one.
        self.deterministic = self.use_running_average = not (modes.trains if is_training is None else is_training)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "deterministic" and vars(self).get(name) and not value and self._imported.modes.ignores_train:
            warn(
                "train() has no effect: the program was exported in eval mode, and its dropout and batch norm stay "
                "as exported. For both modes, pass the torch module itself: exjax.to_flax(model, args)"
            )
        super().__setattr__(name, value)

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: whether dropout is off.
            use_running_average: whether batch norm uses its running statistics.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __exjax_program__(self) -> Program:
        return self._imported.current_program(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method, function = self._imported.modes.choose(self.deterministic, self.use_running_average)
        variables = self._imported.variables(self)
        arrays: dict[str, Any] = dict(self._imported.fixed)
        for name, variable in variables.items():
            array = variable.get_value()
            arrays[name] = without_gradient(array) if isinstance(variable, Frozen) else array
        if function.draws:
            arrays[randomness.KEY] = jax.random.bits(self.rngs(), (2,), "uint32")
        output, state = function(arrays, arrays, args, kwargs)
        program = self._imported.program.method(method)
        if program.mutated(OutputKind.USER_INPUT_MUTATION):
            _write_inputs(program, Binder(program)(args, kwargs), state)
        for name in self._imported.modes.written[method]:
            variables[name].set_value(state[name])
        return output


def _write_inputs(program: Program, leaves: Sequence[Any], state: Mapping[str, Any]) -> None:
    """As `compile` does: into NumPy arrays and torch tensors. A JAX array cannot change."""
    names, mutated = list(program.user_inputs), program.mutated(OutputKind.USER_INPUT_MUTATION)
    places = [i for i, name in enumerate(names) if name in mutated and not isinstance(leaves[i], jax.Array)]
    check_writable(names, leaves, places)
    new = {i: state.get(f"{names[i]} (input)", state.get(names[i])) for i in places}
    if traced := [names[i] for i, value in new.items() if isinstance(value, jax.core.Tracer)]:
        raise InputError(
            f"the model writes to `{traced[0]}`, and its new value is traced, so it cannot be written back. "
            "Pass a JAX array, which stays as it is, or use to_jax, which returns the new value"
        )
    for place, value in new.items():
        write_back(leaves[place], value)


def _weight_names(program: Program) -> set[str]:
    return {name for method in (program, *program.methods.values()) for name in method.inputs(*SHARED_KINDS)}


def _variables(programs: Sequence[Program], target: Target, stacked: Collection[str]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for method in (method for program in programs for method in (program, *program.methods.values())):
        for spec, value in zip(method.graph_signature.input_specs, method.graph.inputs):
            if spec.kind not in SHARED_KINDS or spec.name in variables or spec.name in stacked:
                continue
            array = master_weight(method, spec, value, target)
            if spec.kind is InputKind.PARAMETER or spec.was_parameter:
                variables[spec.name] = (Trainable if spec.trainable and is_inexact(array.dtype) else Frozen)(array)
            else:
                variables[spec.name] = (nnx.BatchStat if spec.name.endswith(_STATISTICS) else nnx.Variable)(array)
    return variables


@dataclass(frozen=True, eq=False)
class _Imported:
    """The static part of a module. `paths` lead to the variables, whose values `program` lacks.

    `fixed` has the buffers that decide a size: under `jit`, a variable would not be concrete. `stacked` has the name
    of the stack for each weight that lies in one.
    """

    modes: Modes
    program: Program
    paths: Mapping[str, Path]
    fixed: Mapping[str, np.ndarray]
    stacked: Mapping[str, str]

    def variables(self, module: ImportedModule) -> dict[str, Any]:
        return {name: find(module, path) for name, path in self.paths.items()}

    def current_program(self, module: ImportedModule) -> Program:
        variables = self.variables(module)
        methods = self.program, *self.program.methods.values()
        types = {name: value.tensor for method in methods for name, value in method.inputs(*SHARED_KINDS).items()}
        types |= {stack: types[member] for member, stack in self.stacked.items()}

        def stored(name: str) -> Any:
            array = variables[name].get_value()
            return to_numpy(array).astype(types[name].dtype, copy=False) if array.dtype in FLOATS else array

        def current(spec: InputSpec) -> InputSpec:
            if spec.kind is not InputKind.PARAMETER and not spec.was_parameter:
                return spec
            return replace(spec, trainable=not isinstance(variables[self.stacked.get(spec.name, spec.name)], Frozen))

        def marked(method: Program) -> Program:
            specs = tuple(map(current, method.graph_signature.input_specs))
            return replace(method, graph_signature=replace(method.graph_signature, input_specs=specs))

        return map_methods(marked, self.program).with_weights({name: stored(name) for name in variables})

    def __deepcopy__(self, memo: Any) -> _Imported:
        return self
