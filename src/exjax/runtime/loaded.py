"""A program that is ready on a device or a mesh. `CompiledProgram` and `Generator` both run one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.memory import collector_paused
from exjax._support.process import begin_using_jax
from exjax._support.progress import progress
from exjax._support.weights import owned, place
from exjax.backends import make_target
from exjax.lowering.target import Target
from exjax.runtime.execution.executor import Executor
from exjax.runtime.execution.function import Function
from exjax.runtime.execution.options import Options, find_device, without_mesh
from exjax.runtime.execution.table import ShapeTable
from exjax.runtime.sizes.proof.outcome import Proof, as_called
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import InputKind, Program, with_methods
from exjax_kernels.registry import Ability, Registry

# A start from the cache needs no passes, so they and the modules that use them are imported where they are called.
if TYPE_CHECKING:
    from exjax.runtime.sharding.meshes import Placement
    from exjax.runtime.sharding.rules import Rules
    from exjax.runtime.tuning.tuner import Tuner

__all__ = ["Function", "LoadedProgram", "LoweredMethod"]


@dataclass(frozen=True)
class LoweredMethod:
    """What the cache keeps of a method. `pad=` rests on `proof`, and `placement` says where arrays lie on a mesh."""

    program: Program
    proof: Proof
    placement: Placement | None


class LoadedProgram:
    """Lowers the methods, or finds them in the cache, and places each weight once for all of them.

    `program` has the lowered methods and the placed weights, with the initial value of each buffer that is state. Code
    is compiled when it is first needed, and kept in `tables`. Whatever changes from call to call is the client's, so
    any number of clients and threads can share a loaded program. The arguments are `compile`'s, but for `heads`: how
    many the arrays have that the client will keep on the mesh.
    """

    def __init__(
        self,
        program: Program,
        device: jax.Device | str | None = None,
        precision: str = "highest",
        tune: bool | float = False,
        registry: Registry | None = None,
        mesh: jax.sharding.Mesh | None = None,
        rules: Rules | None = None,
        native: bool = True,
        pad: Mapping[str, Any] | None = None,
        cache: bool | str | PathLike[str] = False,
        heads: Collection[int] = (),
    ) -> None:
        begin_using_jax()
        if mesh is not None or rules is not None:
            from exjax.runtime.sharding.meshes import first_device

            device = first_device(mesh, rules, device)
        chosen, needs = find_device(device), Ability.NONE if mesh is None else Ability.SHARD
        options = Options(make_target(registry, chosen.platform, precision, native, needs=needs), chosen)
        self.tuner: Tuner | None = None
        if tune is not False:
            from exjax.runtime.tuning import tuner

            self.tuner = tuner.Tuner.of(tune)
        lower, entry = partial(_lower, program, options.target, pad, mesh, rules, heads), None
        with without_mesh(mesh), jax.enable_x64(True), jax.default_device(chosen):
            if cache is not False:
                from exjax.runtime.cache.entry import Entry

                entry = Entry.of(cache, program, options, sorted(map(repr, (pad or {}).items())))
            (lowered, self._refused), entry = entry.program(lower, program) if entry else (lower(), None)
            self.executors = _executors(lowered, replace(options, cache=entry))
        self.proofs = {method.program.name: method.proof for method in lowered}
        first, *others = (as_called(self.executors[name].method, proof) for name, proof in self.proofs.items())
        self.program = with_methods(replace(first, attachments=program.attachments), others)
        self.options = self.executors[first.name].options
        self.tables: list[ShapeTable] = [region for executor in self.executors.values() for region in executor.regions]

    def method(self, name: str) -> Program:
        if isinstance(name, str) and name in self._refused:
            raise UnsupportedError(f"the method {name!r}: {self._refused[name]}")
        return self.program.method(name)

    def apart_from_callers_mesh(self) -> AbstractContextManager[Any]:
        """For a client's calls of JAX, which a mesh from `jax.set_mesh` must not reach if this program has its own."""
        return without_mesh(self.options.placement)

    def jit(
        self, function: Callable[..., list[jax.Array]], method: str | None = None, donate: Collection[str] = ()
    ) -> Function:
        """As `jax.jit` does, but with this program's device, settings and cache. A call overwrites those in `donate`.

        With a `method`, the first argument of `function` is that method, and the two are compiled as one.
        """
        program, options = (self.method(method), self.executors[method].options) if method else (None, self.options)
        jitted = Function(function, program, options, donate)
        self.tables.append(jitted)
        return jitted


@collector_paused()
def _lower(
    program: Program,
    target: Target,
    pad: Mapping[str, Any] | None,
    mesh: jax.sharding.Mesh | None,
    rules: Rules | None,
    heads: Collection[int],
) -> tuple[list[LoweredMethod], dict[str, str]]:
    """The methods that can run, with the program's own first, and the reason why each of the others cannot."""
    from exjax.frontends.custom_ops import check_writes
    from exjax.passes.pipeline import run_passes

    target = replace(target, folded={})
    if mesh is not None:
        from exjax.runtime.sharding.heads import fitted_to_heads
        from exjax.runtime.sharding.meshes import lower_for_mesh
        from exjax.runtime.sharding.rules import shardings_by_method

        shardings = shardings_by_method(program, mesh, rules)

    def lower(method: Program) -> LoweredMethod:
        check_writes(method, target)
        proof = Proof()
        if pad:
            from exjax.runtime.sizes.proof.prove import prove

            method, proof = prove(method, target, pad, splits_batches=mesh is None)
        if mesh is None:
            lowered, placement = run_passes(method, target), None
        else:
            lowered, placement = lower_for_mesh(method, target, shardings[method.name])
            placement = fitted_to_heads(placement, heads)
        return LoweredMethod(replace(lowered, methods={}, attachments={}), proof, placement)

    methods, refused = [lower(program)], {}
    for name in program.methods:
        try:
            methods.append(lower(program.method(name)))
        except (UnsupportedError, InputError) as error:
            # `pad=` need have no value for the labels of an overload that is never called.
            if isinstance(error, InputError) and name not in program.call.overloads:
                raise
            refused[name] = error.args[0]
    return methods, refused


def _executors(lowered: Sequence[LoweredMethod], shared: Options) -> dict[str, Executor]:
    state = {name for method in lowered for name in method.program.written_buffers}
    # Methods share a weight by holding the same array, and an entry of the state by its name.
    placed: dict[Any, Any] = {}

    def place_weights(program: Program, options: Options) -> dict[str, Any]:
        weights, buffers = {}, program.inputs(InputKind.BUFFER)
        held = program.weight_inputs
        for name in progress(held, "Placing weights"):
            weight, sharding = program.weights[name], options.sharding_of(held[name])
            is_state = name in state and name in buffers
            key = name if is_state else (id(weight), sharding)
            if key not in placed:
                placed[key] = owned(weight) if is_state else place(weight, sharding)
            weights[name] = placed[key]
        return weights

    executors = {}
    for method in lowered:
        options = replace(shared, placement=method.placement).within(method.program.name)
        program = replace(method.program, weights=place_weights(method.program, options))
        executors[program.name] = Executor(program, state, options)
    return executors
