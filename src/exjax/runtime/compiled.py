"""`exjax.compile`: a program as a callable that owns its weights and its state."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.process import begin_using_jax
from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.calling.state import State, StateSnapshot
from exjax.runtime.calling.structure import unflatten
from exjax.runtime.execution.options import without_mesh
from exjax.runtime.loaded import LoadedProgram
from exjax.runtime.method import Method
from exjax.runtime.training_mode import warn_of_training
from exjax_ir.errors import InputError
from exjax_ir.program import Program, check_is_program
from exjax_kernels.registry import Registry

if TYPE_CHECKING:
    from exjax.runtime.sharding.rules import Rules
    from exjax.runtime.sizes.buckets import Buckets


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
    pad: Mapping[str, Any] | None = None,
    buckets: Buckets | None = None,
    cache: bool | str | PathLike[str] = False,
) -> CompiledProgram:
    """Run the passes and place the weights. XLA compiles for each input shape at its first call, or in `warm_up`.

    `tune` times the candidate kernels of each op that has several, for a minute or for that many seconds at most.
    `registry` holds kernels for custom ops, and ones that take the place of ours. On a `mesh` the batch is split
    over the axis "data", and `rules` splits the weights. It is "fsdp", "tensor", a dict from patterns of their names,
    such as "*.query.weight", to `PartitionSpec`s, or a list of those.
    `native=False` leaves every op to XLA, without exjax's own CPU kernels.

    `pad` has a value for each input whose dynamic dims are padded, up to the next of a few sizes or of `buckets`.
    `cache`, true or a folder, keeps the packed weights and the machine code for later processes.
    """
    check_is_program(program)
    if not isinstance(pad, Mapping | None):
        raise InputError(f'pad= takes a value for each input by name, such as {{"input_ids": 0}}, not {pad!r}')
    loaded = LoadedProgram(program, device, precision, tune, registry, mesh, rules, native, pad, cache)
    run = CompiledProgram(loaded, pad or {}, buckets)
    warn_of_training(run.program)
    # Other programs are tuned at their first call: on its shapes, and on values for which a loop ends.
    if loaded.tuner and mesh is None and not any(node.subgraphs for node in program.graph.nodes):
        from exjax.runtime.tuning.examples import made_up_inputs

        if not any(is_dynamic(value.type) for value in program.user_inputs.values()):
            run.warm_up(**unflatten(program.call.arguments, iter(made_up_inputs(program))))
    return run


class CompiledProgram:
    """Takes NumPy, JAX or torch inputs as the model did, and returns `jax.Array`s in the model's own structure.

    `copy.copy` gives one with a state of its own, over the same weights and code.
    """

    def __init__(self, loaded: LoadedProgram, pad: Mapping[str, Any], buckets: Buckets | None) -> None:
        if pad or buckets is not None:
            from exjax.runtime.sizes.plan import check_names

            check_names([*map(loaded.method, loaded.executors)], pad, buckets)
        self._loaded, self.program = loaded, loaded.program
        with without_mesh(loaded.options.placement), jax.enable_x64(True):
            self._state = State(loaded)
        self._methods = {name: Method(loaded, name, pad, buckets) for name in loaded.executors}
        if buckets is not None and not any(method.has_buckets for method in self._methods.values()):
            raise InputError("buckets= has no dim to serve: name inputs that have dynamic dims in pad=")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        begin_using_jax()
        name, args, keywords = self.program.overload(args, kwargs)
        return self._method_named(name).call(self._state, args, keywords)

    def _method_named(self, name: str) -> Method:
        if name not in self._methods:
            self._loaded.method(name)  # which says why
        return self._methods[name]

    def method(self, name: str) -> CompiledProgram:
        """Another of the program's methods, over the same weights and the same state."""
        return self._with(program=self._loaded.method(name))

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for the shapes of these inputs, arrays or `jax.ShapeDtypeStruct`s; with none, for every bucket.

        It runs nothing. It raises if `pad=` may change the answer at any of those sizes.
        """
        begin_using_jax()
        name, args, keywords = self.program.overload(args, kwargs)
        self._method_named(name).warm_up(self._state, args, keywords)

    @property
    def state(self) -> StateSnapshot:
        """Copies of the mutated buffers, and of the random key if there is one. Assign to it, or to an item."""
        with self._own_state() as state:
            return StateSnapshot(state.read(), partial(setattr, self, "state"))

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        with self._own_state() as state:
            state.update(values)

    def reset(self) -> None:
        """Give the state its saved values again."""
        with self._own_state() as state:
            state.reset()

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[State]:
        begin_using_jax()
        with jax.enable_x64(True), self._state.lock:
            yield self._state

    def _with(self, **attributes: Any) -> CompiledProgram:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def __copy__(self) -> CompiledProgram:
        with self._own_state() as state:
            return self._with(_state=copy.copy(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledProgram:
        """Nothing but the state can change."""
        return copy.copy(self)

    def __reduce__(self) -> Any:
        raise InputError("a compiled program cannot be pickled; send the Program, or its file, and compile it there")

    def _repr_html_(self) -> str:
        return self.program._repr_html_()

    def __repr__(self) -> str:
        return f"<compiled {repr(self.program)[1:]}"
