"""A program as JSON. docs/file-format.md describes it, and `decode` reads it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from exjax._support.safetensors import DTYPES
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Graph, Node, Source, Value
from exjax_ir.program import Program, Tree
from exjax_ir.quantization import Quantization
from exjax_ir.shape.sizes import Expr
from exjax_ir.types import ScalarType, TensorType, Type

Json = dict[str, Any]


def encode_program(program: Program, store: Callable[[Program], Mapping[str, str]]) -> Json:
    """`store` gives the key under which each weight of a method is stored."""
    first, *others = (_method(method, store(method)) for method in (program, *program.methods.values()))
    return {**first, "methods": others, "attachments": dict(program.attachments)}


def _method(program: Program, keys: Mapping[str, str]) -> Json:
    sources: dict[Source, int] = {}
    signature, call, constraints = program.graph_signature, program.call, program.constraints
    return {
        "name": program.name,
        "graph": _graph(program.graph, sources),
        "sources": [[source.file, source.line, source.code, source.module] for source in sources],
        "inputs": [{**vars(spec), "kind": spec.kind.value} for spec in signature.input_specs],
        "outputs": [{"kind": spec.kind.value, "target": spec.target} for spec in signature.output_specs],
        "weights": keys,
        "stored_as": {
            name: _dtype(program.weights[name].dtype)
            for name, value in program.weight_inputs.items()
            if program.weights[name].dtype.name != value.tensor.dtype.name
        },
        "call": {
            "arguments": _tree(call.arguments),
            "positional": call.positional,
            "result": _tree(call.result),
            "defaults": dict(call.defaults),
            "overloads": call.overloads,
        },
        "ranges": dict(constraints.ranges),
        "guards": _constant(constraints.guards),
    }


def _graph(graph: Graph, sources: dict[Source, int]) -> Json:
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    numbers = {value: number for number, value in enumerate(values)}

    def argument(item: Argument) -> Any:
        if isinstance(item, tuple):
            return [argument(element) for element in item]
        if isinstance(item, Graph):
            return {"graph": _graph(item, sources)}
        return {"value": numbers[item]} if isinstance(item, Value) else _constant(item)

    def node(item: Node) -> Json:
        return {
            "name": item.name,
            "op": item.op,
            "args": {name: argument(value) for name, value in item.args.items()},
            "types": [_type(type) for type in item.types],
            "source": sources.setdefault(item.source, len(sources)),
            **({"edge": True} if item.edge else {}),
        }

    return {
        "inputs": [{"name": value.name, "type": _type(value.type)} for value in graph.inputs],
        "nodes": [node(item) for item in graph.nodes],
        "outputs": argument(graph.outputs),
    }


def _constant(item: Any) -> Any:
    match item:
        case np.generic():
            return _constant(item.item())
        case float() if not math.isfinite(item):
            return {"float": repr(item)}
        case None | bool() | int() | float() | str():
            return item
        case complex():
            return {"complex": _constant((item.real, item.imag))}
        case tuple():
            return [_constant(element) for element in item]
        case np.dtype():
            return {"dtype": _dtype(item)}
        case Quantization():
            return {"quantization": {name: _constant(field) for name, field in vars(item).items()}}
        case Expr(op, args):
            return {"symbol": item.name} if op == "symbol" else {"call": [op, *_constant(args)]}
    raise UnsupportedError(f"an argument of the type {type(item).__name__} cannot be saved")


def _dtype(dtype: np.dtype) -> str:
    if dtype.name not in DTYPES:
        raise UnsupportedError(f"the dtype {dtype} cannot be saved")
    return dtype.name


def _type(type: Type) -> Json:
    if isinstance(type, TensorType):
        order = {"dim_order": type.dim_order} if type.is_permuted else {}
        return {"dtype": _dtype(type.dtype), "shape": _constant(type.shape), **order}
    if isinstance(type, ScalarType):
        return {"scalar": type.kind, "expr": _constant(type.expr)}
    return {"fixed": _constant(type.value)}


def _tree(tree: Tree) -> Json | None:
    if tree.kind == "leaf":
        return None
    children = [_tree(child) for child in tree.children]
    return {**vars(tree), "children": children}
