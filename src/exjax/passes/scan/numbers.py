"""The numbers that may differ from block to block, such as a rate of drop path. A scan hands them over as tracers."""

from collections.abc import Mapping
from typing import Any

from exjax_ir.graph import Node, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.traits import Trait

_ARITHMETIC = {f"aten.{name}.{kind}" for name in ("add", "sub", "rsub", "mul", "div") for kind in ("Tensor", "Scalar")}


def free_number(node: Node) -> str | None:
    """The name of the node's argument, if any, that is a number whose value its kernel need not know."""
    args = node.args
    if node.op in _ARITHMETIC and _is_number(args["other"]):
        # A traced number promotes as a tensor with no dims, which is like Python's only beside a float that has some.
        return "other" if node.tensors and node.tensors[0].tensor.is_floating and node.output.tensor.rank else None
    if node.op in ("aten.bernoulli.p", "aten.dropout.default"):
        return "p" if _is_number(args["p"]) and 0 < args["p"] < 1 else None
    if node.op == "aten.select.int":
        size = args["self"].tensor.shape[args["dim"]]
        return "index" if type(args["index"]) is type(size) is int and -size <= args["index"] < size else None
    return "scale" if node.has(Trait.ATTENDS) and _is_number(args["scale"]) else None


def with_traced_number(b: GraphBuilder, args: Mapping[str, Any], name: str, number: Value) -> dict[str, Any]:
    """Attention's kernels are compiled for their scale, so that goes into the queries."""
    if name != "scale":
        return {**args, name: number}
    query = b.add("aten.mul.Tensor", args["query"].type, self=args["query"], other=number)
    return {**args, "query": query, "scale": 1.0}


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float)
