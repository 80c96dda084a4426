"""An `ExportedProgram` in the schema of a `.pt2` file, with what a file has no form for."""

import json
import re
from typing import Any
from unittest import mock

from exjax.frontends import torch_private
from exjax.frontends.pt2.serde import DTYPES, Json
from exjax_ir.errors import UnsupportedError
from exjax_ir.shape.sizes import FUNCTIONS

_SYMBOL = re.compile(r"\b[su]\d+\b")
# These mean something else in a size expression, to us or to JAX.
_RESERVED = {*FUNCTIONS, "mod", "floordiv", "unknown", "_"}


def serialize_program(exported: Any) -> Json:
    serializer = torch_private.GraphModuleSerializer(exported.graph_signature, [])
    serialize_input = serializer.serialize_input

    def serialize_mixed(argument: Any, *rest: Any) -> Any:
        if isinstance(argument, tuple | list) and not argument and not rest:  # of which torch would log a warning
            return {"as_tensors": []}
        try:
            return serialize_input(argument, *rest)
        except torch_private.SerializeError:
            if not isinstance(argument, tuple | list):
                raise
            # A file has no form for the operands of a branch or loop that mix tensors and sizes.
            return {"as_mixed": [serialize_input(item) for item in argument]}

    def serialize_by_position(function: Any, args: Any) -> Any:
        """A file takes only some of Python's functions of sizes, and not `round`."""
        return serializer.serialize_hoo_inputs(args, {})

    serializer.serialize_input, serializer.serialize_sym_op_inputs = serialize_mixed, serialize_by_position
    dtype_codes = torch_private.dtype_codes
    try:
        # torch 2.11 has no code for some dtypes, such as the uint64 that flash attention gives.
        with mock.patch.dict(dtype_codes, _newer_dtypes(dtype_codes)):
            module = serializer.serialize(exported.graph_module)
    except Exception as error:
        raise UnsupportedError(f"torch cannot serialize the exported graph: {error}") from error
    parts = {
        "graph_module": module,
        "range_constraints": torch_private.serialize_range_constraints(exported.range_constraints),
    }
    text = json.dumps(torch_private.dataclass_to_dict(parts), cls=torch_private.EnumEncoder)
    names = _dim_names(exported)

    def rename(item: Json) -> Json:
        if "expr_str" in item:
            item["expr_str"] = _SYMBOL.sub(lambda found: names.get(found[0], found[0]), item["expr_str"])
        return item

    result = json.loads(text, object_hook=rename if names else None)
    result["range_constraints"] = {names.get(name, name): ends for name, ends in result["range_constraints"].items()}
    # torch refuses to serialize container types that have no registered name; here any name will do.
    signature, fields = exported.module_call_graph[0].signature, {}  # type: ignore[var-annotated]
    specs = {key: json.dumps([1, _tree(getattr(signature, key), fields)]) for key in ("in_spec", "out_spec")}
    result["graph_module"]["module_call_graph"] = [
        {"signature": {**specs, "forward_arg_names": signature.forward_arg_names}}
    ]
    result["graph_module"]["treespec_namedtuple_fields"] = fields
    return {**result, "guards_code": torch_private.guards_code(exported)}


def _newer_dtypes(known: Any) -> dict[Any, int]:
    import torch

    codes = {getattr(torch, dtype.name): code for code, dtype in DTYPES.items()}
    return {dtype: code for dtype, code in codes.items() if dtype not in known}


def _dim_names(exported: Any) -> dict[str, str]:
    """The name of the `Dim` that each of torch's symbols stands for. A file does not keep it."""
    values = (node.meta.get("val") for node in exported.graph.nodes)
    mode = next((value.fake_mode for value in values if hasattr(value, "fake_mode")), None)
    if (sizes := getattr(mode, "shape_env", None)) is None:
        return {}
    names = {}
    for symbol, sources in sizes.var_to_sources.items():
        # A source's name is a method in torch 2.9.
        given = (sizes.source_name_to_debug_name.get(s.name() if callable(s.name) else s.name, "") for s in sources)
        # A derived dim is named as `2*half + 1`, and is that function of its one symbol.
        words, symbols = re.findall(r"[^\W\d]\w*", next(filter(None, given), "")), sizes.replace(symbol).free_symbols
        if len(words) == len(symbols) == 1 and words[0].isascii() and words[0] not in _RESERVED:
            names[str(*symbols)] = words[0]
    names = {symbol: name for symbol, name in names.items() if not _SYMBOL.fullmatch(name)}
    return {symbol: name for name, symbol in {name: symbol for symbol, name in names.items()}.items()}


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
