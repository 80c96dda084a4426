"""From torch's export schema to a `Program`. Files and live modules both come through here."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exjax.frontends.common.functionalize import Variable
from exjax.frontends.common.trees import read_call
from exjax.frontends.pt2 import serde
from exjax.frontends.pt2.effects import without_tokens
from exjax.frontends.pt2.graphs import GraphImporter
from exjax.frontends.pt2.guards import read_constraints
from exjax.frontends.pt2.serde import Json
from exjax_ir.builder import ProgramBuilder
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.program import InputKind, InputSpec, OutputKind, Program

_WEIGHT_KINDS = {
    "parameter": InputKind.PARAMETER,
    "buffer": InputKind.BUFFER,
    "tensor_constant": InputKind.CONSTANT_TENSOR,
}
_MUTATIONS = ("buffer_mutation", "parameter_mutation", "user_input_mutation")


def import_program(exported: Json, weights: Mapping[str, np.ndarray]) -> Program:
    module = without_tokens(exported["graph_module"])
    exported = {**exported, "graph_module": module}
    specs = _input_specs(module["signature"]["input_specs"], module["graph"], weights)
    program, written = _import(exported, specs, weights)
    # A parameter or a constant that the program writes is state, like a buffer; that shows only once it is imported.
    if written - {spec.name for spec in specs if spec.kind is InputKind.BUFFER}:
        specs = [
            replace(spec, kind=InputKind.BUFFER) if _is_weight(spec) and spec.name in written else spec
            for spec in specs
        ]
        program, _ = _import(exported, specs, weights)
    _refuse_overlap(written, {spec.name: weights[spec.name] for spec in specs if _is_weight(spec)})
    return program


def _is_weight(spec: InputSpec) -> bool:
    return spec.kind is not InputKind.USER_INPUT


def _input_specs(specs: list[Json], graph: Json, weights: Mapping[str, np.ndarray]) -> list[InputSpec]:
    """One spec for each input of the graph. Tied weights get the same one, under the first of their names."""
    found: list[tuple[object, InputSpec]] = []
    names = defaultdict(list)
    for (tag, spec), argument in zip(map(serde.union, specs), graph["inputs"], strict=True):
        if tag in _WEIGHT_KINDS:
            name = spec[f"{tag}_name"]
            if name not in weights:
                raise FormatError(f"the weight {name!r} is missing")
            array = weights[name]
            identity: object = (tag, array.ctypes.data if array.size else name, array.shape, array.strides, array.dtype)
            found.append((identity, InputSpec(_WEIGHT_KINDS[tag], name, persistent=spec.get("persistent", True))))
        elif tag in ("user_input", "constant_input"):
            identity = name = spec.get("name") or serde.declared(graph, argument)[0] or f"arg{len(found)}"
            found.append((identity, InputSpec(InputKind.USER_INPUT, name)))
        else:
            raise UnsupportedError(f"it has an input of the kind {tag}, which is not a tensor")
        names[identity].append(found[-1][1])
    return [replace(names[key][0], aliases=tuple(alias.name for alias in names[key][1:])) for key, _ in found]


def _import(exported: Json, specs: list[InputSpec], weights: Mapping[str, np.ndarray]) -> tuple[Program, set[str]]:
    module, builder = exported["graph_module"], ProgramBuilder()
    inputs: dict[InputSpec, Variable] = {}
    for spec, argument in zip(specs, module["graph"]["inputs"]):
        if spec not in inputs:
            _, type, strides = serde.declared(module["graph"], argument)
            weight = weights[spec.name] if _is_weight(spec) else None
            inputs[spec] = Variable(builder.declare(spec, type, weight), strides)
    input_types = [variable.value.type for spec, variable in inputs.items() if not _is_weight(spec)]
    importer = GraphImporter(module["graph"], builder)
    results = importer.tensors.read(tuple(importer.run([inputs[spec] for spec in specs])))

    outputs = []
    by_name = {(_is_weight(spec), name): v for spec, v in inputs.items() for name in (spec.name, *spec.aliases)}
    for (tag, output_spec), value in zip(map(serde.union, module["signature"]["output_specs"]), results, strict=True):
        if tag in _MUTATIONS:
            target = by_name[tag != "user_input_mutation", output_spec[f"{tag.removesuffix('_mutation')}_name"]]
            importer.tensors.write(target, _fitted(builder, value, target.value))
        elif tag in ("user_output", "loss_output"):
            outputs.append((value, OutputKind.USER_OUTPUT, None))
        else:
            raise UnsupportedError(f"it has an output of the kind {tag}; export the forward pass alone")
    kinds = {InputKind.BUFFER: OutputKind.BUFFER_MUTATION, InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION}
    written = {spec: variable.value for spec, variable in inputs.items() if variable.version}
    outputs += [(value, kinds[spec.kind], spec.name) for spec, value in written.items() if spec.kind in kinds]  # type: ignore[misc]
    columns: list[list[Argument]] = [[output[column] for output in outputs] for column in range(3)]
    builder.output(*columns)
    call = read_call(module)
    program = builder.get_program(call, read_constraints(exported, call, input_types))
    return program, {spec.name for spec in written if _is_weight(spec)}


def _fitted(builder: ProgramBuilder, value: Value, target: Value) -> Value:
    """A decomposed export leaves the final `copy_`, with its cast and broadcast, to the runtime."""
    return value if value.type == target.type else builder.add("aten.copy.default", target.type, self=target, src=value)


def _refuse_overlap(written: set[str], weights: Mapping[str, np.ndarray]) -> None:
    for name in written:
        for other, array in weights.items():
            if other != name and np.may_share_memory(weights[name], array):
                raise UnsupportedError(f"{name!r} is written, and shares memory with {other!r}; clone one of them")
