"""Live modules and `ExportedProgram`s. torch serializes the graph, so that it takes the same way in as a file."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax._support.weights import owned
from exjax.frontends.common.nibbles import with_nibbles
from exjax.frontends.pt2.importer import import_program
from exjax.frontends.pt2.serde import Json
from exjax.frontends.pt2.subclasses import open_int4_products, with_plain_tensors
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program


def export(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None) -> Any:
    """A module's `ExportedProgram`."""
    if not is_torch(model, "nn.Module"):
        raise InputError(
            f"exjax takes a torch.nn.Module or an ExportedProgram here, not {type(model).__name__}; "
            "for a file, use exjax.load"
        )
    try:
        args = (args,) if is_torch(args) else tuple(args)
        return sys.modules["torch"].export.export(model, args, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise UnsupportedError(f"torch cannot export {type(model).__name__}: {error}") from error


def from_torch(
    model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Program:
    """Import a module, exported on the example `args` and `kwargs`, or an `ExportedProgram`. Weights are copied."""
    if not is_torch(model, "export.ExportedProgram"):
        model = export(model, args, kwargs, dynamic_shapes)
    elif len(args) or kwargs or dynamic_shapes:
        raise InputError("an ExportedProgram already has its example inputs and shapes; pass it alone")
    model = with_plain_tensors(model)
    tensors = {name: tensor for name, tensor in (model.state_dict | model.constants).items() if is_torch(tensor)}
    # Tied weights are told by their address, which only a tensor on the CPU keeps as a NumPy array.
    arrays: dict[tuple[Any, ...], np.ndarray] = {}
    keys = {name: (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
    for name, key in keys.items():
        if key not in arrays:
            arrays[key] = to_numpy(tensors[name])
    program = import_program(_serialize(model), {name: arrays[key] for name, key in keys.items()})
    program = with_nibbles(open_int4_products(program, tensors))
    return replace(program, weights={name: owned(weight) for name, weight in program.weights.items()})


def _serialize(exported: Any) -> Json:
    from torch._export.serde import serialize

    serializer = serialize.GraphModuleSerializer(exported.graph_signature, [])
    serialize_input = serializer.serialize_input

    def serialize_mixed(argument: Any, *rest: Any) -> Any:
        try:
            return serialize_input(argument, *rest)
        except serialize.SerializeError:
            if not isinstance(argument, tuple | list):
                raise
            # A file has no form for the operands of a branch or loop that mix tensors and sizes.
            return {"as_mixed": [serialize_input(item) for item in argument]}

    serializer.serialize_input = serialize_mixed
    try:
        module = serializer.serialize(exported.graph_module)
    except Exception as error:
        raise UnsupportedError(f"torch cannot serialize the exported graph: {error}") from error
    parts = {
        "graph_module": module,
        "range_constraints": serialize.serialize_range_constraints(exported.range_constraints),
    }
    result = json.loads(json.dumps(serialize._dataclass_to_dict(parts), cls=serialize.EnumEncoder))
    # torch refuses to serialize container types that have no registered name; here any name will do.
    signature, fields = exported.module_call_graph[0].signature, {}  # type: ignore[var-annotated]
    specs = {key: json.dumps([1, _tree(getattr(signature, key), fields)]) for key in ("in_spec", "out_spec")}
    result["graph_module"]["module_call_graph"] = [
        {"signature": {**specs, "forward_arg_names": signature.forward_arg_names}}
    ]
    result["graph_module"]["treespec_namedtuple_fields"] = fields
    return {**result, "guards_code": getattr(exported, "_guards_code", [])}


def _tree(spec: Any, fields: Json) -> Json:
    if spec.is_leaf():
        return {"type": None, "context": None}
    name, context = f"{spec.type.__module__}.{spec.type.__name__}", spec.context
    if name == "collections.namedtuple":
        fields[context := f"{id(context)}.{context.__name__}"] = {"field_names": list(spec.context._fields)}
    elif name.startswith("torch.return_types."):
        fields[context := name] = {"field_names": list(spec.type.__match_args__)}
        name = "collections.namedtuple"
    elif name == "collections.defaultdict":
        context = context[1]
    specs = spec.children() if hasattr(spec, "children") else spec.children_specs  # the latter in torch 2.9
    children = [_tree(child, fields) for child in specs]
    return {"type": name, "context": json.loads(json.dumps(context, default=repr)), "children_spec": children}
