"""From torch's export schema to a `Program`. Files and live modules both come through here."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.functionalize import Variable
from exjax.frontends.common.trees import read_call
from exjax.frontends.pt2 import serde
from exjax.frontends.pt2.effects import without_tokens
from exjax.frontends.pt2.graphs import GraphImporter
from exjax.frontends.pt2.guards import read_constraints
from exjax.frontends.pt2.serde import Json
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.program import InputKind, InputSpec, Program

_WEIGHT_KINDS = {
    "parameter": InputKind.PARAMETER,
    "buffer": InputKind.BUFFER,
    "tensor_constant": InputKind.CONSTANT_TENSOR,
}
_MUTATIONS = ("buffer_mutation", "parameter_mutation", "user_input_mutation")


def import_program(exported: Json, weights: Mapping[str, np.ndarray]) -> Program:
    module = without_tokens(exported["graph_module"])
    graph, signature, builder = module["graph"], module["signature"], ImportBuilder()
    specs = _input_specs(signature["input_specs"], graph, weights)
    inputs: dict[InputSpec, Variable] = {}
    for spec, argument in zip(specs, graph["inputs"]):
        if spec not in inputs:
            _, type, strides = serde.declared(graph, argument)
            weight = weights[spec.name] if _is_weight(spec) else None
            inputs[spec] = builder.track(builder.declare(spec, type, weight), strides)
    input_types = [variable.value.type for spec, variable in inputs.items() if not _is_weight(spec)]
    results = GraphImporter(graph, builder.tensors).run([inputs[spec] for spec in specs])
    builder.finish(_user_outputs(builder, signature["output_specs"], list(map(builder.tensors.read, results)), inputs))
    written = {spec.name for spec in builder.written().values() if _is_weight(spec)}
    _refuse_overlap(written, {spec.name: weights[spec.name] for spec in specs if _is_weight(spec)})
    call = read_call(module)
    return builder.get_program(call, read_constraints(exported, call, input_types))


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
            trainable = tag != "parameter" or bool(graph["tensor_values"][spec["arg"]["name"]]["requires_grad"])
            persistent = spec.get("persistent", True)
            found.append((identity, InputSpec(_WEIGHT_KINDS[tag], name, persistent=persistent, trainable=trainable)))
        elif tag in ("user_input", "constant_input"):
            identity = name = spec.get("name") or serde.declared(graph, argument)[0] or f"arg{len(found)}"
            found.append((identity, InputSpec(InputKind.USER_INPUT, name)))
        else:
            raise UnsupportedError(f"it has an input of the kind {tag}, which is not a tensor")
        names[identity].append(found[-1][1])
    return [replace(names[key][0], aliases=tuple(alias.name for alias in names[key][1:])) for key, _ in found]


def _user_outputs(
    builder: ImportBuilder, specs: list[Json], results: list[Argument], inputs: Mapping[InputSpec, Variable]
) -> list[Argument]:
    """The other results are the new values of inputs, and are written to them."""
    outputs = []
    by_name = {(_is_weight(spec), name): v for spec, v in inputs.items() for name in (spec.name, *spec.aliases)}
    for (tag, spec), value in zip(map(serde.union, specs), results, strict=True):
        if tag in _MUTATIONS:
            target = by_name[tag != "user_input_mutation", spec[f"{tag.removesuffix('_mutation')}_name"]]
            builder.tensors.write(target, _fitted(builder, value, target.value))
        elif tag in ("user_output", "loss_output"):
            outputs.append(value)
        else:
            raise UnsupportedError(f"it has an output of the kind {tag}; export the forward pass alone")
    return outputs


def _fitted(builder: ImportBuilder, value: Argument, target: Value) -> Value:
    """A decomposed export leaves the final `copy_`, with its cast and broadcast, to the runtime."""
    if not isinstance(value, Value):
        raise FormatError(f"the new value of {target!r} is not a tensor")
    return value if value.type == target.type else builder.add("aten.copy.default", target.type, self=target, src=value)


def _refuse_overlap(written: set[str], weights: Mapping[str, np.ndarray]) -> None:
    for name in written:
        for other, array in weights.items():
            if other != name and np.may_share_memory(weights[name], array):
                raise UnsupportedError(f"{name!r} is written, and shares memory with {other!r}; clone one of them")
