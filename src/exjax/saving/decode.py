"""A program from its JSON. Every field's type is checked here; the verifier checks how the fields fit together."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from exjax._support.safetensors import DTYPES, Tensors
from exjax.lowering.casts import add_stored
from exjax.lowering.verifier import verify
from exjax.saving.encode import Json
from exjax.saving.upgrade import upgraded
from exjax_ir.errors import FormatError
from exjax_ir.graph import Argument, Graph, Source
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.limits import MAX_EXPRESSION_NESTING
from exjax_ir.op_def import find_schema
from exjax_ir.program import (
    DEFAULT_METHOD,
    CallSpec,
    GraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    Program,
    ShapeConstraints,
    Tree,
    with_methods,
)
from exjax_ir.quantization import Quantization
from exjax_ir.shape.sizes import FUNCTIONS, Expr, symbol, symbols_of
from exjax_ir.types import FixedType, ScalarType, TensorType, Type
from exjax_ir.verifier import verify as verify_structure

Item = TypeVar("Item")
_NONE = type(None)


def decode_program(data: Json, tensors: Tensors, check_types: bool) -> Program:
    """What version 1 lacks has its default. `check_types` traces each node's kernel to see what it gives."""
    others = [_method(item, tensors, check_types) for item in _as(data.get("methods", []), list)]
    attachments = {name: _as(text, str) for name, text in _as(data.get("attachments", {}), dict).items()}
    program = with_methods(replace(_method(data, tensors, check_types), attachments=attachments), others)
    if len(program.methods) != len(others):
        raise _damaged([other.name for other in others], "names of methods that differ")
    (verify if check_types else verify_structure)(program)
    return program


def _method(data: Json, tensors: Tensors, check_types: bool) -> Program:
    sources = [
        Source(_as(file, str), _as(line, int), _as(code, str), _as(module, str))
        for file, line, code, module in data["sources"]
    ]
    fresh = (symbol(f"unknown_{number}") for number in itertools.count())
    graph = _graph(data["graph"], sources, fresh, check_types)
    inputs = tuple(map(_input_spec, data["inputs"]))
    outputs = tuple(OutputSpec(OutputKind(spec["kind"]), _as(spec["target"], str, _NONE)) for spec in data["outputs"])
    stored_as = {name: DTYPES[dtype] for name, dtype in _as(data.get("stored_as", {}), dict).items()}
    weights = {
        spec.name: _weight(tensors, data["weights"][spec.name], value.tensor, stored_as.get(spec.name))
        for spec, value in zip(inputs, graph.inputs)
        if spec.kind is not InputKind.USER_INPUT
    }
    ranges = {name: (_as(low, int, _NONE), _as(high, int, _NONE)) for name, (low, high) in data["ranges"].items()}
    constraints = ShapeConstraints(ranges, _all(_constant(data["guards"]), Expr))
    name = _as(data.get("name", DEFAULT_METHOD), str)
    return Program(graph, GraphSignature(inputs, outputs), weights, _call(data["call"]), constraints, name)


def _call(item: Json) -> CallSpec:
    defaults = {name: _as(fill, int) for name, fill in _as(item.get("defaults", {}), dict).items()}
    overloads = _all(item.get("overloads", ()), str)
    return CallSpec(_tree(item["arguments"]), _as(item["positional"], int), _tree(item["result"]), defaults, overloads)


def _input_spec(item: Json) -> InputSpec:
    flags = _all([item["persistent"], item.get("trainable", True), item.get("was_parameter", False)], bool)
    return InputSpec(InputKind(item["kind"]), _as(item["name"], str), _all(item["aliases"], str), *flags)


def _damaged(item: Any, wanted: str) -> FormatError:
    return FormatError(f"the graph is damaged: it has {repr(item)[:80]} in the place of {wanted}")


def _as(item: Any, *types: type) -> Any:
    if type(item) not in types:
        raise _damaged(item, " or ".join(type.__name__ for type in types))
    return item


def _all(items: Any, *types: type) -> tuple[Any, ...]:
    return tuple(_as(item, *types) for item in _as(items, list, tuple))


def _at(items: Sequence[Item], index: Any) -> Item:
    if not 0 <= _as(index, int) < len(items):
        raise _damaged(index, f"an index below {len(items)}")
    return items[index]


def _weight(tensors: Tensors, key: str, type: TensorType, stored_as: np.dtype | None) -> np.ndarray:
    return tensors.get(key, type.dtype if stored_as is None else stored_as, _all(type.array_shape, int))


def _graph(data: Json, sources: Sequence[Source], fresh: Iterator[Expr], check_types: bool) -> Graph:
    b = GraphBuilder()
    values = [b.add_input(_as(item["name"], str), _type(item["type"], fresh)) for item in data["inputs"]]

    def argument(item: Any) -> Argument:
        match item:
            case {"value": number}:
                return _at(values, number)
            case list():
                return tuple(map(argument, item))
        return _constant(item)

    def argument_or_graph(item: Any) -> Argument:
        is_graph = isinstance(item, dict) and "graph" in item
        return _graph(item["graph"], sources, fresh, check_types) if is_graph else argument(item)

    for item in data["nodes"]:
        args = {name: argument_or_graph(arg) for name, arg in item["args"].items()}
        types, b.source = [_type(type, fresh) for type in item["types"]], _at(sources, item["source"])
        op, args = upgraded(b, _as(item["op"], str), args)
        if (schema := find_schema(op)) and args.keys() != schema.parameters.keys():
            raise _damaged(list(args), f"those of {schema.op}, which must have the arguments {list(schema.parameters)}")
        node = op, args, types, _as(item["name"], str), "edge" in item
        # The format lets a node state the dtype of the tensor that its result is stored in.
        values += add_stored(b, *node) if check_types else b.add_node(*node).outputs
    return b.get_graph([argument(item) for item in _as(data["outputs"], list)])


def _constant(item: Any, depth: int = 0) -> Any:
    if depth > MAX_EXPRESSION_NESTING + 1:  # a shape is one more level around its sizes
        raise FormatError(f"a size expression nests more than {MAX_EXPRESSION_NESTING} deep")
    match item:
        case None | bool() | int() | float() | str():
            return item
        case list():
            return tuple(_constant(element, depth + 1) for element in item)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"complex": [real, imag]}:
            return complex(_constant(real, depth + 1), _constant(imag, depth + 1))
        case {"dtype": str() as name} if name in DTYPES:
            return DTYPES[name]
        case {"quantization": dict() as fields}:
            return _quantization({name: _constant(field, depth + 1) for name, field in fields.items()})
        case {"symbol": str() as name} if name:
            return symbol(name)
        case {"call": [str() as op, *operands]} if op in FUNCTIONS and operands:
            return Expr(op, _all(_constant(operands, depth), Expr, int, float, bool))
    raise _damaged(item, "a constant")


def _quantization(fields: Json) -> Quantization:
    dtypes = [fields[name] for name in ("dtype", "scale_dtype", "zero_point_dtype")] + [fields.get("offset_dtype")]
    if dtypes[0] is None or not all(isinstance(dtype, np.dtype | None) for dtype in dtypes):
        raise _damaged(dtypes, "the dtypes of a quantization")
    integers = dtypes[0], _as(fields["bits"], int), _all(fields["limits"], int)
    numbers = _as(fields["scale"], float, int), _as(fields["zero_point"], int)
    return Quantization(*integers, *numbers, _all(fields["block"], int, _NONE), *dtypes[1:])


def _type(item: Any, fresh: Iterator[Expr]) -> Type:
    """A file may call every size that its writer could not parse `unknown`. They need not be equal."""
    match item:
        case {"dtype": str() as name, "shape": shape} if name in DTYPES:
            sizes = tuple(next(fresh) if "unknown" in symbols_of(s) else s for s in _all(_constant(shape), int, Expr))
            return TensorType(DTYPES[name], sizes, _all(item.get("dim_order", ()), int))
        case {"scalar": "int" | "float" | "bool" | "index" as kind, "expr": expr}:
            return ScalarType(kind, _as(_constant(expr), Expr, int, _NONE))
        case {"fixed": value}:
            return FixedType(_as(_constant(value), bool, int, float, str, _NONE))
    raise _damaged(item, "a type")


def _tree(item: Any) -> Tree:
    match item:
        case None:
            return Tree()
        case {"kind": "tuple" | "list" | "dict" | "namedtuple" | "record" as kind, "children": list() as children}:
            return Tree(
                kind,
                tuple(map(_tree, children)),
                _all(item["keys"], str, int, bool),
                _as(item["type_name"], str),
                _all(item.get("unset", ()), str),
            )
    raise _damaged(item, "a call structure")
