"""A program that is ready on a device or a mesh. `CompiledProgram` and `Generator` both run one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.process import begin_using_jax
from exjax._support.progress import progress
from exjax._support.weights import owned, place
from exjax.backends import make_target
from exjax.runtime.execution.executor import Executor
from exjax.runtime.execution.function import Function
from exjax.runtime.execution.options import Options, find_device
from exjax.runtime.execution.table import ShapeTable
from exjax.runtime.lowered import LoweredMethod, lower_methods
from exjax.runtime.sizes.proof.outcome import Proof, as_called
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import InputKind, Program, with_methods
from exjax_kernels.registry import Ability, Registry

# Meshes and the tuner import the passes, which a start from the cache does not need.
if TYPE_CHECKING:
    from exjax.runtime.sharding.meshes import Rules
    from exjax.runtime.tuning.tuner import Tuner


@dataclass(frozen=True)
class LoadedMethod:
    """`program` is lowered, and holds the placed weights. For a buffer that is state, it holds the initial value."""

    program: Program
    proof: Proof
    options: Options
    executor: Executor


class LoadedProgram:
    """Lowers the methods, or finds them in the cache, and places each weight once for all of them.

    The arguments are `compile`'s. Code is compiled when it is first needed, and kept in `tables`. Whatever changes from
    call to call is the client's, so any number of clients and threads can share a loaded program.
    """

    def __init__(
        self,
        program: Program,
        *,
        device: jax.Device | str | None = None,
        precision: str = "highest",
        tune: bool | float = False,
        registry: Registry | None = None,
        mesh: jax.sharding.Mesh | None = None,
        rules: Rules | None = None,
        native: bool = True,
        pad: Mapping[str, Any] = MappingProxyType({}),
        cache: bool | str | PathLike[str] = False,
    ) -> None:
        begin_using_jax()
        if mesh is not None or rules is not None:
            from exjax.runtime.sharding.meshes import first_device

            device = first_device(mesh, rules, device)
        self.device, self.mesh = find_device(device), mesh
        needs = Ability.NONE if mesh is None else Ability.SHARD
        self.target = make_target(registry, self.device.platform, precision, native, needs=needs)
        self.tuner = _tuner(tune)
        with self.on_device():
            options = Options(self.target, self.device)
            lower = partial(lower_methods, program, self.target, pad, mesh, rules or {})
            entry = None
            if cache is not False:
                from exjax.runtime.cache.entry import Entry

                entry = Entry.of(cache, program, options, sorted(map(repr, pad.items())))
            (lowered, self._refused), entry = entry.program(lower, program) if entry else (lower(), None)
            self.methods = _load(lowered, replace(options, cache=entry))
        first, *others = self.methods.values()
        self.program = with_methods(first.program, (method.program for method in others))
        self._options = first.options
        self.tables: list[ShapeTable] = [region for m in self.methods.values() for region in m.executor.regions]

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """Where a client's own arrays go: to the device, or to every device of the mesh."""
        return self._options.sharding

    def method(self, name: str) -> LoadedMethod:
        if isinstance(name, str) and name in self._refused:
            raise UnsupportedError(f"the method {name!r}: {self._refused[name]}")
        return self.methods[self.program.method(name).name]

    def jit(
        self, function: Callable[..., list[jax.Array]], method: str | None = None, donate: Collection[str] = ()
    ) -> Function:
        """As `jax.jit` does, but with this program's device, settings and cache. A call overwrites those in `donate`.

        With a `method`, the first argument of `function` is that method, and the two are compiled as one.
        """
        if method is None:
            jitted = Function(function, None, self._options, donate)
        else:
            loaded = self.method(method)
            jitted = Function(function, loaded.program, loaded.options, donate)
        self.tables.append(jitted)
        return jitted

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """For making arrays that keep their 64 bits and lie on our device, whatever the caller has set."""
        no_mesh = contextlib.nullcontext() if self.mesh is None else jax.set_mesh(None)
        with no_mesh, jax.enable_x64(True), jax.default_device(self.device):
            yield


def _tuner(tune: bool | float) -> Tuner | None:
    if tune is False:
        return None
    from exjax.runtime.tuning.tuner import Tuner

    return Tuner.of(tune)


def _load(lowered: Sequence[LoweredMethod], shared: Options) -> dict[str, LoadedMethod]:
    state = {name for method in lowered for name in method.program.written_buffers}
    initial: dict[str, Any] = {}
    # Methods share a weight by holding the same array.
    placed: dict[tuple[int, jax.sharding.Sharding], jax.Array] = {}

    def place_weights(program: Program, options: Options) -> dict[str, Any]:
        weights, buffers = {}, program.inputs(InputKind.BUFFER)
        held = program.inputs(InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
        for name in progress(held, "Placing weights"):
            weight, sharding = program.weights[name], options.sharding_of(held[name])
            if name in state and name in buffers:
                if name not in initial:
                    initial[name] = owned(weight)
                weights[name] = initial[name]
            else:
                if (key := (id(weight), sharding)) not in placed:
                    is_there = getattr(weight, "committed", False) and weight.sharding == sharding
                    placed[key] = weight if is_there else place(weight, sharding)
                weights[name] = placed[key]
        return weights

    methods = {}
    for method in lowered:
        options = replace(shared, placement=method.placement).within(method.program.name)
        program = replace(method.program, weights=place_weights(method.program, options))
        executor = Executor(program, state, options)
        methods[program.name] = LoadedMethod(as_called(program, method.proof), method.proof, options, executor)
    return methods
