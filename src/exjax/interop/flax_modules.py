"""The classes behind `to_flax`. Importing this file imports Flax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx

from exjax._support.weights import owned
from exjax.runtime.calling import randomness
from exjax.runtime.pure import to_jax
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.graph import Node
from exjax_ir.program import InputKind, OutputKind, Program

Path = tuple[str, ...]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# A list leaves `None` where a layer has no weights; past this length, its numbers become attributes.
_LONGEST_LIST = 10_000
_RESERVED = {*dir(nnx.Module), "__getitem__", "deterministic", "use_running_average"}
_RESERVED_AT_ROOT = {*_RESERVED, "__call__", "_imported", "rngs"}


class Scope(nnx.Module):
    """One of the model's modules. It holds weights and other scopes; only the whole model can be called."""

    def __getitem__(self, name: int | str) -> Any:
        return vars(self)[str(name)]


class ImportedModule(Scope):
    def __init__(self, program: Program, rngs: Any, **options: Any) -> None:
        if not isinstance(rngs, nnx.Rngs | None):
            raise InputError(f"rngs= must be an nnx.Rngs, not {type(rngs).__name__}")
        apply, params, state = to_jax(program, **options)
        if state.pop(randomness.KEY, None) is not None:
            if rngs is not None and "dropout" not in rngs and "default" not in rngs:
                raise InputError("rngs= needs a default or a dropout stream, as in nnx.Rngs(0)")
            self.rngs = nnx.RngStream((nnx.Rngs(0) if rngs is None else rngs).dropout(), tag="dropout")
        variables = {name: nnx.Param(array) for name, array in params.items()}
        for name, array in state.items():
            variables[name] = (nnx.BatchStat if name.endswith(_STATISTICS) else nnx.Variable)(array)
        paths = _fill(
            self, {tuple(name.split(".")): variable for name, variable in variables.items()}, _RESERVED_AT_ROOT
        )
        constants = {name: owned(program.weights[name]) for name in program.inputs(InputKind.CONSTANT_TENSOR)}
        self._imported = _Imported(
            apply,
            replace(program, weights=constants),
            {name: paths[tuple(name.split("."))] for name in variables},
            next(filter(_trains, program.graph.walk()), None),
        )
        # `eval()` sets these.
        self.deterministic = self.use_running_average = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        imported = self._imported
        if imported.training_node and (self.deterministic or self.use_running_average):
            raise UnsupportedError(
                f"eval() cannot switch off {imported.training_node!r}: the export fixed the model in training mode. "
                "Call train(), or export it in eval mode and copy the weights over with nnx.update"
            )
        variables = imported.variables(self)
        arrays = {name: variable.get_value() for name, variable in variables.items()}
        if isinstance(vars(self).get("rngs"), nnx.RngStream):
            arrays[randomness.KEY] = jax.random.bits(self.rngs(), (2,), "uint32")
        output, state = imported.apply(arrays, arrays, *args, **kwargs)
        for name in imported.program.mutated(OutputKind.BUFFER_MUTATION):
            variables[name].set_value(state[name])
        return output


@dataclass(frozen=True, eq=False)
class _Imported:
    """The static part of a module. `program` keeps only its constants, and `paths` lead to its other weights."""

    apply: Callable[..., Any]
    program: Program
    paths: Mapping[str, Path]
    training_node: Node | None

    def variables(self, module: ImportedModule) -> dict[str, Any]:
        return {name: functools.reduce(_child, path, module) for name, path in self.paths.items()}

    def current_program(self, module: ImportedModule) -> Program:
        return self.program.with_weights({name: v.get_value() for name, v in self.variables(module).items()})

    def __deepcopy__(self, memo: Any) -> _Imported:
        return self


def _child(parent: Any, name: str) -> Any:
    return parent[int(name)] if isinstance(parent, nnx.List) else getattr(parent, name)


def _trains(node: Node) -> bool:
    updates_statistics = node.args.get("training") and node.args.get("running_mean") is not None
    return randomness.is_dropout(node) or node.op == "exjax.running_statistics" or bool(updates_statistics)


def _fill(parent: Any, variables: Mapping[Path, Any], reserved: Collection[str] = _RESERVED) -> dict[Path, Path]:
    """Nest the variables under `parent`. Returns where each went: a name that is taken gets a trailing underscore."""
    groups: dict[tuple[str, bool], dict[Path, Any]] = {}
    for path, variable in variables.items():
        groups.setdefault((path[0], len(path) == 1), {})[path[1:]] = variable
    names, paths = {name for name, _ in groups}, {}
    for (name, is_variable), members in groups.items():
        child = members[()] if is_variable else _container({path[0] for path in members})
        attribute = name
        if isinstance(parent, nnx.List):
            parent[int(name)] = nnx.data(child)
        else:
            while attribute in reserved or attribute in vars(parent) or (attribute != name and attribute in names):
                attribute += "_"
            setattr(parent, attribute, child)
        inner = {(): ()} if is_variable else _fill(child, members)
        paths.update({(name, *old): (attribute, *new) for old, new in inner.items()})
    return paths


def _container(names: set[str]) -> Any:
    numbers = [int(name) for name in names if name.isdecimal() and len(name) < 10 and str(int(name)) == name]
    if len(numbers) == len(names) and max(numbers) < _LONGEST_LIST:
        return nnx.List([None] * (max(numbers) + 1))
    return Scope()
