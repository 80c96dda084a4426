"""`exjax.compile`: a program as a callable that owns its weights and its state."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.memory import collector_paused
from exjax._support.process import begin_using_jax
from exjax._support.weights import place
from exjax.lowering.target import Target
from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.calling.state import State, StateSnapshot
from exjax.runtime.calling.structure import unflatten
from exjax.runtime.execution.executor import Executor
from exjax.runtime.execution.options import Options, find_device
from exjax.runtime.method import Method, MethodOnMesh
from exjax.runtime.sizes.proof.outcome import Proof
from exjax.runtime.training_mode import warn_of_training
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program, check_is_program, with_methods
from exjax_kernels.registry import Ability, Registry

# A start from the cache needs neither the passes nor the tuner, so they are imported where they are used.
if TYPE_CHECKING:
    from exjax.runtime.sharding.meshes import Rules
    from exjax.runtime.sizes.buckets import Buckets
    from exjax.runtime.tuning.tuner import Tuner

Lowered = tuple[Program, Options]
Fills = Mapping[str, Any] | None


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
    over the axis "data", and `rules` maps patterns of weights' names, such as "*.query.weight", to `PartitionSpec`s.
    `native=False` leaves every op to XLA, without exjax's own CPU kernels.

    `pad` has a value for each input whose dynamic dims are padded, up to the next of a few sizes or of `buckets`.
    `cache`, true or a folder, keeps the packed weights and the machine code for later processes.
    """
    check_is_program(program)
    begin_using_jax()
    if mesh is not None or rules is not None:
        from exjax.runtime.sharding.meshes import first_device

        device = first_device(mesh, rules, device)
    chosen = find_device(device)
    needs = Ability.NONE if mesh is None else Ability.SHARD
    options = Options(Target.of(registry, chosen.platform, precision, native, needs=needs), chosen)
    tuner = None if tune is False else _tuner(tune)
    no_mesh = contextlib.nullcontext() if mesh is None else jax.set_mesh(None)
    with no_mesh, jax.enable_x64(True), jax.default_device(chosen):
        if cache is not False:
            from exjax.runtime.cache.entry import Entry

            fills = sorted(map(repr, pad.items())) if isinstance(pad, Mapping) else []
            options = replace(options, cache=Entry.of(cache, program, options, bool(tuner), fills))
        if options.cache:
            first, others = _lower_or_find(program, options, pad)
        else:
            first, others = _lower(program, options, pad, mesh, rules)
        run = CompiledProgram(*first, tuner, others, pad, buckets)
    warn_of_training(run.program)
    # Other programs are tuned at their first call: on its shapes, and on values for which a loop ends.
    if tuner and mesh is None and not any(node.subgraphs for node in program.graph.nodes):
        from exjax.runtime.tuning.examples import made_up_inputs

        if not any(is_dynamic(value.type) for value in program.user_inputs.values()):
            run.warm_up(**unflatten(program.call.arguments, iter(made_up_inputs(program))))
    return run


def _tuner(tune: bool | float) -> Tuner | None:
    from exjax.runtime.tuning.tuner import Tuner

    return Tuner.of(tune)


@collector_paused()
def _lower(
    program: Program, options: Options, pad: Fills, mesh: jax.sharding.Mesh | None = None, rules: Rules | None = None
) -> tuple[Lowered, dict[str, Lowered | str]]:
    from exjax.passes.pipeline import run_passes
    from exjax.runtime.sharding.meshes import lower_for_mesh

    target = replace(options.target, folded={})

    def lower(method: Program) -> Lowered:
        proof = Proof()
        if isinstance(pad, Mapping) and pad:
            from exjax.runtime.sizes.proof.prove import prove

            method, proof = prove(method, target, pad, splits_batches=mesh is None)
        if mesh is None:
            lowered, placement = run_passes(method, target), None
        else:
            lowered, placement = lower_for_mesh(method, target, mesh, rules or {})
        return replace(lowered, methods={}), replace(options, placement=placement, proof=proof)

    first, others = lower(program), dict[str, Lowered | str]()
    for name in program.methods:
        try:
            lowered, own = lower(program.method(name))
            others[name] = replace(lowered, attachments={}), own
        except UnsupportedError as error:  # which need not stop the methods that can run
            others[name] = error.args[0]
    return first, others


def _lower_or_find(program: Program, options: Options, pad: Fills) -> tuple[Lowered, dict[str, Lowered | str]]:
    """Of a method's options, the cache keeps the proof."""

    def kept(method: Lowered | str) -> Any:
        return method if isinstance(method, str) else (method[0], method[1].proof)

    def restored(method: Any) -> Any:
        return method if isinstance(method, str) else (method[0], replace(options, cache=entry, proof=method[1]))

    def make() -> tuple[Any, dict[str, Any]]:
        first, others = _lower(program, options, pad)
        return kept(first), {name: kept(other) for name, other in others.items()}

    assert options.cache
    (first, others), entry = options.cache.program(make, program)
    return restored(first), {name: restored(other) for name, other in others.items()}


class CompiledProgram:
    """Takes NumPy, JAX or torch inputs as the model did, and returns `jax.Array`s in the model's own structure.

    `copy.copy` gives one with a state of its own, over the same weights and code.
    """

    def __init__(
        self,
        lowered: Program,
        options: Options,
        tuner: Tuner | None,
        others: Mapping[str, Lowered | str] = MappingProxyType({}),
        pad: Mapping[str, Any] | None = None,
        buckets: Buckets | None = None,
    ) -> None:
        """`others` has each other method, or the reason why it cannot run here."""
        methods = [(lowered, options), *(other for other in others.values() if not isinstance(other, str))]
        if pad is not None or buckets is not None:
            from exjax.runtime.sizes.plan import check_names

            check_names([program for program, _ in methods], pad, buckets)
        placed: dict[tuple[int, Any], jax.Array] = {}

        def place_once(weight: Any, sharding: jax.sharding.Sharding) -> jax.Array:
            if (key := (id(weight), sharding)) not in placed:
                is_there = getattr(weight, "committed", False) and weight.sharding == sharding
                placed[key] = weight if is_there else place(weight, sharding)
            return placed[key]

        self._state = State(methods)
        self._refused = {name: other for name, other in others.items() if isinstance(other, str)}
        self._methods = {
            program.name: (MethodOnMesh if options.placement else Method)(
                program, options, tuner, self._state.initial, place_once, pad or {}, buckets
            )
            for program, options in methods
        }
        if buckets is not None and not any(method.has_buckets for method in self._methods.values()):
            raise InputError("buckets= has no dim to serve: name inputs that have dynamic dims in pad=")
        self._method, *rest = self._methods.values()
        self.program = with_methods(self._method.program, (method.program for method in rest))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        begin_using_jax()
        return self._method.call(self._state, args, kwargs)

    def method(self, name: str) -> CompiledProgram:
        """Another of the program's methods, over the same weights and the same state."""
        if isinstance(name, str) and name in self._refused:
            raise UnsupportedError(f"the method {name!r}: {self._refused[name]}")
        return self._with(program=self.program.method(name), _method=self._methods[name])

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for the shapes of these inputs, arrays or `jax.ShapeDtypeStruct`s; with none, for every bucket.

        It runs nothing. It raises if `pad=` may change the answer at any of those sizes.
        """
        begin_using_jax()
        self._method.warm_up(self._state, args, kwargs)

    @property
    def state(self) -> StateSnapshot:
        """Copies of the mutated buffers, and of the random key if there is one. Assign to it, or to an item."""
        with self._own_state() as state:
            return StateSnapshot(state.read(), self._update_state)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._update_state(values)

    def reset(self) -> None:
        """Give the state its saved values again."""
        with self._own_state() as state:
            state.reset()

    def _update_state(self, values: Mapping[str, Any]) -> None:
        with self._own_state() as state:
            state.update(values)

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[State]:
        begin_using_jax()
        with jax.enable_x64(True), self._state.lock:
            yield self._state

    @property
    def _executor(self) -> Executor:
        return self._method.executor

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
