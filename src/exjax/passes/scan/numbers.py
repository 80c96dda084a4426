"""The numbers that may differ from block to block, such as a rate of drop path. A scan hands them over as tracers."""

from dataclasses import replace
from typing import Any

import numpy as np

from exjax.passes.attention.weights import SOFTMAXES
from exjax.passes.patterns import Var, op
from exjax_ir.graph import Node, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.traits import Trait

_SCALINGS = {f"aten.{name}.{kind}" for name in ("mul", "div") for kind in ("Tensor", "Scalar")}
_ARITHMETIC = _SCALINGS | {f"aten.{name}.{kind}" for name in ("add", "sub", "rsub") for kind in ("Tensor", "Scalar")}
_SCORES = (
    op("aten.matmul.default", "aten.bmm.default", self=Var("query"))
    .where(lambda node: all(value.tensor.rank > 2 for value in node.tensors))
    .named("product")
)


def free_number(node: Node) -> str | None:
    """The name of the node's argument, if any, that is a number whose value its kernel need not know."""
    args = node.args
    if any(value.tensor.dtype == np.float64 for value in node.tensors):  # with x64 off, a scan's numbers have 32 bits
        return None
    if node.op in _ARITHMETIC and _is_number(args["other"]):
        # A traced number promotes as a tensor with no dims, which is like Python's only beside a float that has some.
        return "other" if node.tensors and node.tensors[0].tensor.is_floating and node.output.tensor.rank else None
    if node.op in ("aten.bernoulli.p", "aten.dropout.default"):
        return "p" if _is_number(args["p"]) and 0 < args["p"] < 1 and not _follows_softmax(node.tensors[0]) else None
    if node.op == "aten.select.int":
        size = args["self"].tensor.shape[args["dim"]]
        return "index" if type(args["index"]) is type(size) is int and -size <= args["index"] < size else None
    return "scale" if node.has(Trait.ATTENDS) and _is_number(args["scale"]) else None


def with_traced_number(b: GraphBuilder, node: Node, name: str, number: Value) -> Node:
    """Attention's kernels are compiled for their scale, so that goes into the queries, also where it is spelled out."""
    args = dict(node.args)
    if name == "scale":
        query = b.add("aten.mul.Tensor", args["query"].type, self=args["query"], other=number)
        return replace(node, args=args | {"query": query, "scale": 1.0})
    if node.op in _SCALINGS and (found := _SCORES.match(args["self"])):
        product, query = found["product"], found["query"]
        query = b.add(node.op, query.type, self=query, other=number)
        scores = b.append(replace(product, args={**product.args, "self": query})).output
        return replace(node, args=args | {"self": scores, "other": 1.0})
    return replace(node, args=args | {name: number})


def _follows_softmax(value: Value) -> bool:
    """Such a dropout becomes a part of attention, whose kernels are compiled for their rate."""
    while value.node and value.node.has(Trait.CAST, Trait.RESHAPE, Trait.SLICES):
        value = value.node.tensors[0]
    return value.node is not None and value.node.op in SOFTMAXES


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float)
