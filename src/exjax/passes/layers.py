"""Recognising layers, and the ops between them that integers pass through unchanged."""

import math
from typing import NamedTuple

from exjax_ir.graph import Node, Value
from exjax_kernels.xla.tables import aten

# These move elements without changing them.
VIEWS = frozenset(
    aten(
        "view reshape _unsafe_view view_copy flatten.using_ints unflatten.int squeeze.default,dim,dims unsqueeze "
        "squeeze_copy.dim,dims unsqueeze_copy permute permute_copy transpose.int t"
    )
)
RESHAPES = frozenset(aten("view reshape _unsafe_view view_copy"))
EXPANDS = frozenset(aten("expand expand_copy"))
MAX_POOLS = frozenset(aten("max_pool1d max_pool2d max_pool3d"))
_SECOND_FACTOR = {"aten.addmm.default": "mat2", "aten.mm.default": "mat2", "aten.matmul.default": "other"}
_TRANSPOSES = frozenset(aten("t t_copy numpy_T mT permute permute_copy transpose.int transpose_copy.int"))


class Layer(NamedTuple):
    """A linear layer or a convolution. `axis` is that of the weight's output channels: 1 for a K × N matrix."""

    input: Value
    weight: Value
    bias: Value | None
    axis: int = 0


def as_layer(node: Node) -> Layer | None:
    args = node.args
    if node.op == "aten.convolution.default":
        layer = None if args["transposed"] else Layer(args["input"], args["weight"], args["bias"])
    elif node.op == "aten.linear.default" and args["weight"].tensor.rank == 2:
        layer = Layer(args["input"], args["weight"], args["bias"])
    elif node.op in _SECOND_FACTOR and args.get("alpha", 1) == args.get("beta", 1) == 1:
        input, bias = (args["mat1"], args["self"]) if "mat1" in args else (args["self"], None)
        weight = args[_SECOND_FACTOR[node.op]]
        layer = Layer(input, weight, bias, 1) if weight.tensor.rank == 2 else None
    else:
        return None
    if layer is None or not layer.weight.tensor.is_static or not layer.input.tensor.is_floating:
        return None
    if layer.bias and layer.bias.tensor.shape != (layer.weight.tensor.shape[layer.axis],):
        return None
    while (source := layer.weight.node) and _transposes(source) and node.op != "aten.convolution.default":
        layer = layer._replace(weight=source.args["self"], axis=1 - layer.axis)
    return layer


def _transposes(node: Node) -> bool:
    if node.op not in _TRANSPOSES:
        return False
    first, second = node.args.get("dims") or (node.args.get("dim0", 1), node.args.get("dim1", 0))
    return first % 2 != second % 2 and (first % 2 == 1 or "dims" not in node.args)


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """The range of an activation that only clamps."""
    match node.op, node.args:
        case "aten.relu.default", _:
            return 0, math.inf
        case "aten.relu6.default", _:
            return 0, 6
        case ("aten.hardtanh.default", {"min_val": low, "max_val": high}) | (
            "aten.clamp.default",
            {"min": low, "max": high},
        ):
            low, high = -math.inf if low is None else low, math.inf if high is None else high
            return (low, high) if len(node.inputs) == 1 and low <= high else None
    return None


def pad_fill(node: Node) -> float | None:
    """The number that a constant pad fills with."""
    if node.op == "aten.constant_pad_nd.default" or (node.op == "aten.pad.default" and node.args["mode"] == "constant"):
        fill = node.args["value"] or 0
        return fill if isinstance(fill, int | float) and not math.isnan(fill) else None
    return None


def is_plain_sum(node: Node) -> bool:
    """Of two tensors that have the dtype of the result."""
    if node.op != "aten.add.Tensor" or node.args["alpha"] != 1 or len(node.tensors) != 2:
        return False
    return all(value.tensor.dtype == node.output.tensor.dtype for value in node.tensors)
