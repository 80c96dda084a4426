"""`rules=`: how each weight of a program is split over a mesh."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from exjax.lowering.shardings import DATA_AXIS, MODEL_AXIS, Shardings, axes_of
from exjax.lowering.target import Target
from exjax.passes.canonicalize.decompose import decompose
from exjax.passes.canonicalize.delegates import inline_delegates
from exjax.passes.canonicalize.quantized import unify_quantization
from exjax.passes.pipeline import run_passes
from exjax.runtime.sharding.fsdp import split_fully
from exjax.runtime.sharding.stored import quantized_weights, stored_dims
from exjax.runtime.sharding.tensor import split_tensors
from exjax_ir.errors import InputError
from exjax_ir.graph import Value
from exjax_ir.program import SHARED_KINDS, InputKind, Program

Patterns = Mapping[str, PartitionSpec]
Rules = str | Patterns | Sequence[str | Patterns]
_AXES = {"tensor": MODEL_AXIS, "fsdp": DATA_AXIS}
# By a weight's key, the axes of the mesh for each dim that is split.
_Splits = dict[Hashable, dict[int, Any]]


def weight_shardings(program: Program, mesh: Any, rules: Rules | None) -> Shardings:
    """For the parameters and buffers of all methods, and the constants of the program's own."""
    return shardings_by_method(program, mesh, rules)[program.name]


def shardings_by_method(program: Program, mesh: Mesh, rules: Rules | None) -> dict[str, Shardings]:
    """Patterns come first and have the last word. "fsdp" then takes a dim that "tensor" has left."""
    patterns, names = check_rules(mesh, rules)
    methods = [_Method(method) for method in (program, *program.methods.values())]
    matched = _match(methods, mesh, patterns)
    splits: _Splits = {}
    for name in (name for name in _AXES if name in names):
        _apply(name, methods, mesh, splits)
    splits |= matched

    def specs(method: _Method, *kinds: InputKind) -> dict[str, PartitionSpec]:
        found = {name: splits.get(method.keys[name]) for name in method.program.inputs(*kinds)}
        return {name: PartitionSpec(*map(dims.get, range(max(dims) + 1))) for name, dims in found.items() if dims}

    shared = {name: spec for method in methods for name, spec in specs(method, *SHARED_KINDS).items()}
    return {
        method.program.name: Shardings(
            mesh,
            {name: spec for name, spec in shared.items() if method.keys.get(name, name) == name}
            | specs(method, InputKind.CONSTANT_TENSOR),
        )
        for method in methods
    }


def check_rules(mesh: Mesh | None, rules: Rules | None) -> tuple[dict[str, PartitionSpec], list[str]]:
    """The patterns and the names in `rules`."""
    if mesh is None:
        raise InputError("rules= says how to split the weights over a mesh, so mesh= must be a jax.sharding.Mesh too")
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh= must be a jax.sharding.Mesh, as from jax.make_mesh, not {type(mesh).__name__}")
    if not mesh.local_devices:
        raise InputError("the mesh holds no device of this process")
    patterns, names = dict[str, PartitionSpec](), []
    for rule in () if rules is None else rules if isinstance(rules, list | tuple) else [rules]:
        if isinstance(rule, Mapping):
            patterns |= {pattern: spec for pattern, spec in rule.items() if pattern not in patterns}
        elif not isinstance(rule, str) or rule not in _AXES:
            raise InputError(
                'rules= must be "fsdp", "tensor", a dict from name patterns to PartitionSpecs, or a list of those, '
                f"not {rule!r}"
            )
        elif _AXES[rule] not in mesh.shape:
            raise InputError(
                f"rules={rule!r} splits over an axis named {_AXES[rule]!r}, and the mesh has the axes {mesh.axis_names}"
            )
        else:
            names.append(rule)
    for pattern, spec in patterns.items():
        if not isinstance(pattern, str) or not isinstance(spec, PartitionSpec):
            raise InputError(f"a rule maps a name pattern to a jax.sharding.PartitionSpec, not {pattern!r} to {spec!r}")
    if DATA_AXIS not in mesh.shape and not patterns and not names and mesh.size > 1:
        raise InputError(
            f"nothing would be split over the axes {mesh.axis_names}; name one {DATA_AXIS!r} to split the batch, "
            "or pass rules= to shard the weights"
        )
    return patterns, names


class _Method:
    """`keys` tells, by its name, which weight one is: methods share a constant by its array, and others by name."""

    def __init__(self, program: Program) -> None:
        self.program, weights, shared = program, program.weights, program.inputs(*SHARED_KINDS)
        self.keys = {name: name if name in shared else id(weights[name]) for name in program.weight_inputs}

    @cached_property
    def canonical(self) -> Program:
        return run_passes(self.program, Target(), [inline_delegates, decompose, unify_quantization])

    @cached_property
    def key_of(self) -> dict[Value, Hashable]:
        """For the weights of the canonical graph."""
        return {value: self.keys[name] for name, value in self.canonical.weight_inputs.items() if name in self.keys}


def _apply(name: str, methods: Sequence[_Method], mesh: Mesh, splits: _Splits) -> None:
    """The first method that has a weight decides for it."""
    axis, seen, is_idle = _AXES[name], set[Hashable](), True
    for method in methods:
        if seen.issuperset(method.keys.values()):
            continue
        program, keys, count = method.canonical, method.key_of, mesh.shape[axis]
        taken = {(value, dim) for value, key in keys.items() for dim in splits.get(key, ())}
        for value, dim in split_tensors(program, count) if name == "tensor" else split_fully(program, count, taken):
            if value in keys and keys[value] not in seen:
                splits.setdefault(keys[value], {})[dim] = axis
                seen.add(keys[value])
                is_idle = False
        seen.update(method.keys.values())
    if is_idle:
        what = "heads, inner width or vocabulary" if name == "tensor" else "large weight with a dim"
        raise InputError(
            f"rules={name!r} would split nothing: the program has no {what} that divides into {mesh.shape[axis]} "
            f"parts, the size of the axis {axis!r}. Use another mesh, or a dict of patterns"
        )


def _match(methods: Sequence[_Method], mesh: Mesh, patterns: Patterns) -> _Splits:
    """Each weight gets the first rule that matches one of its names, or one that it had before it was quantized."""
    found: dict[Hashable, tuple[int, Any]] = {}
    idle = dict.fromkeys(patterns)
    for names, weight, keys in (item for method in methods if patterns for item in _named_weights(method)):
        matching = [(at, rule) for at, rule in enumerate(patterns) if any(fnmatchcase(name, rule) for name in names)]
        for _, pattern in matching:
            idle.pop(pattern, None)
        if not matching:
            continue
        (order, pattern), sources = matching[0], _arrays_of(weight, keys)
        open_keys = [key for key in sources if key not in found or order < found[key][0]]
        if not open_keys:
            continue
        subject = f"the rule {pattern!r}, {patterns[pattern]}, cannot shard `{names[0]}`, {weight.type}"
        splits: _Splits = {key: {} for key in sources}
        for dim, axes, count in _fitted(patterns[pattern], weight, mesh, subject):
            dims = stored_dims(weight, dim, count, in_whole_blocks=False) if weight.node else [(weight, dim)]
            if not dims and count > 1:
                raise InputError(f"{subject}: its packed integers do not divide into {count} equal parts")
            for value, at in dims:
                splits.setdefault(keys.get(value), {})[at] = axes
        found |= {key: (order, splits[key]) for key in open_keys}
    if idle:
        some = ", ".join(list(methods[0].keys)[:3])
        raise InputError(
            f"the rule {next(iter(idle))!r} matches no weight; `*` stands for any text in names like {some}"
        )
    return {key: dims for key, (_, dims) in found.items()}


def _named_weights(method: _Method) -> Iterator[tuple[Sequence[str], Value, Mapping[Value, Hashable]]]:
    """A quantized weight comes before its arrays, so that a pattern which matches both speaks of the floats."""
    program = method.program
    keys = {value: method.keys[name] for name, value in program.weight_inputs.items()}
    for names, weight in quantized_weights(program):
        yield names, weight, keys
    for value, spec in zip(program.graph.inputs, program.graph_signature.input_specs):
        if spec.kind is not InputKind.USER_INPUT:
            yield (spec.name, *spec.aliases), value, keys


def _arrays_of(weight: Value, keys: Mapping[Value, Hashable]) -> list[Hashable]:
    if weight.node is None:
        return [keys[weight]] if weight in keys else []
    return [key for operand in weight.node.tensors for key in _arrays_of(operand, keys)]


def _fitted(spec: PartitionSpec, weight: Value, mesh: Mesh, subject: str) -> Iterator[tuple[int, Any, int]]:
    """Each dim that `spec` splits, with its axes and the number of its parts."""
    type, free = weight.tensor, dict(mesh.shape)
    if len(spec) > type.rank and any(entry is not None for entry in spec):
        raise InputError(f"{subject}: it has only {type.rank} dims")
    for dim, (size, entry) in enumerate(zip(type.shape, spec)):
        if entry is None:
            continue
        axes = axes_of(entry)
        if len({*axes} & free.keys()) < len(axes):
            raise InputError(f"{subject}: the mesh has the axes {mesh.axis_names}, and each may be used once")
        count = math.prod(map(free.pop, axes))
        if not isinstance(size, int) or size % count:
            raise InputError(f"{subject}: {size} does not divide into {count} equal parts")
        yield dim, entry, count
