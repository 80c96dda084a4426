"""From torch's export schema to a `Program`. Files and live modules both come through here."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from exjax._support.overlap import has_overlap
from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.trees import read_call
from exjax.frontends.common.variables import Variable
from exjax.frontends.pt2 import serde
from exjax.frontends.pt2.effects import without_tokens
from exjax.frontends.pt2.grad_regions import Losses
from exjax.frontends.pt2.graphs import GraphImporter, Scope
from exjax.frontends.pt2.guards import read_constraints
from exjax.frontends.pt2.hooked import Hooks
from exjax.frontends.pt2.overlaps import Window, find_windows
from exjax.frontends.pt2.serde import Json
from exjax.frontends.pt2.transforms import Transforms
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.program import InputKind, InputSpec, Program
from exjax_ir.types import TensorType

_WEIGHT_KINDS = {
    "parameter": InputKind.PARAMETER,
    "buffer": InputKind.BUFFER,
    "tensor_constant": InputKind.CONSTANT_TENSOR,
}
_MUTATIONS = ("buffer_mutation", "parameter_mutation", "user_input_mutation")


def import_program(
    exported: Json, weights: Mapping[str, np.ndarray], has_backwards: bool = False, hooked: Collection[str] = ()
) -> Program:
    """`has_backwards`: `from_torch` has made the export, and put its custom backwards and its hooks between markers.

    The weights in `hooked` have gradient hooks that the export lacks.
    """
    module = without_tokens(exported["graph_module"])
    specs = _input_specs(module["signature"]["input_specs"], module["graph"], weights)
    losses = Losses(module["graph"], has_backwards, hooked)
    builder, hooks = _import_graph(module, specs, weights, losses, {}, {})
    written = {spec.name for spec in builder.written().values() if _is_weight(spec)}
    windows, spans = find_windows(written, {spec.name: weights[spec.name] for spec in specs if _is_weight(spec)})
    for name in sorted(written - windows.keys()):
        if has_overlap(weights[name].shape, weights[name].strides):
            raise UnsupportedError(f"the model writes to {name!r}, whose elements overlap in memory; register a clone")
    if windows:
        builder, hooks = _import_graph(module, specs, weights, losses, windows, spans)
    call, inputs = read_call(module), zip(specs, module["graph"]["inputs"])
    types = [serde.declared(module["graph"], argument)[1] for spec, argument in inputs if not _is_weight(spec)]
    program = builder.get_program(call, read_constraints(exported, call, types))
    return replace(program, graph=hooks.moved(program.graph))


def _import_graph(
    module: Json,
    specs: Sequence[InputSpec],
    weights: Mapping[str, np.ndarray],
    losses: Losses,
    windows: Mapping[str, Window],
    spans: Mapping[str, np.ndarray],
) -> tuple[ImportBuilder, Hooks]:
    graph, builder = module["graph"], ImportBuilder()
    own = {InputSpec(InputKind.BUFFER, name, persistent=False): span for name, span in spans.items()}
    inputs = {spec: builder.track(builder.declare(spec, TensorType(a.dtype, a.shape), a)) for spec, a in own.items()}
    declared = {spec: serde.declared(graph, argument)[1:] for spec, argument in [*zip(specs, graph["inputs"])][::-1]}
    views = [spec for spec in dict.fromkeys(specs) if _is_weight(spec) and spec.name in windows]
    for spec in dict.fromkeys(specs):
        if spec not in views:
            (type, strides), weight = declared[spec], weights[spec.name] if _is_weight(spec) else None
            inputs[spec] = builder.track(builder.declare(spec, type, weight), strides)
    owners = {spec.name: spec for spec in inputs if _is_weight(spec)}
    for spec in views:
        window = windows[spec.name]
        owner = owners[window.owner]
        inputs[spec] = window.take(builder.tensors, inputs[owner], {**weights, **spans}[owner.name], *declared[spec])
        if owner.kind is InputKind.PARAMETER and spec.kind is not InputKind.PARAMETER:
            inputs[spec] = builder.tensors.detach(inputs[spec])
    variables = [inputs[spec] for spec in specs]
    scope = Scope(Transforms(builder), losses)
    for spec, variable in inputs.items():
        if _is_weight(spec) and (loss := losses.of_weight(spec.name)):
            scope.transforms.lost.mark(variable, loss)
    results = list(map(builder.tensors.read, GraphImporter(graph, scope).run_whole(variables)))
    for spec in views:
        if inputs[spec].latest.strides != inputs[spec].strides:
            raise UnsupportedError(f"{spec.name!r} shares memory, and is given other strides in place; clone it")
    builder.finish(_user_outputs(builder, module["signature"], results, variables))
    return builder, scope.transforms.hooks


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
            # A tensor that the model also holds outside its buffers is exported once more, as a constant.
            identity: object = (
                tag == "parameter",
                array.ctypes.data if array.size else name,
                array.shape,
                array.strides,
                array.dtype,
            )
            trainable = tag != "parameter" or bool(graph["tensor_values"][spec["arg"]["name"]]["requires_grad"])
            persistent = spec.get("persistent", True)
            found.append((identity, InputSpec(_WEIGHT_KINDS[tag], name, persistent=persistent, trainable=trainable)))
        elif tag in ("user_input", "constant_input"):
            identity = name = spec.get("name") or serde.declared(graph, argument)[0] or f"arg{len(found)}"
            found.append((identity, InputSpec(InputKind.USER_INPUT, name)))
        else:
            raise UnsupportedError(f"it has an input of the kind {tag}, which is not a tensor")
        names[identity].append(found[-1][1])
    merged = {
        key: replace(first, aliases=tuple(other.name for other in others if other.kind is first.kind))
        for key, (first, *others) in names.items()
    }
    return [merged[key] for key, _ in found]


def _user_outputs(
    builder: ImportBuilder, signature: Json, results: Sequence[Argument], inputs: Sequence[Variable]
) -> list[Argument]:
    """The other results are the new values of inputs, and are written to them."""
    outputs = []
    by_name = {
        (tag != "user_input", spec.get(f"{tag}_name") or spec["arg"].get("as_tensor", {}).get("name")): variable
        for (tag, spec), variable in zip(map(serde.union, signature["input_specs"]), inputs)
        if tag != "constant_input"
    }
    for (tag, spec), value in zip(map(serde.union, signature["output_specs"]), results, strict=True):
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
