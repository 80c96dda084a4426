"""The many spellings of a product, each as the labels that an einsum would give to its dims."""

from collections.abc import Collection
from typing import NamedTuple

from exjax_ir.graph import Node, Value

_MATRIX_PRODUCTS = {
    "aten.mm.default": ("self", "mat2"),
    "aten.bmm.default": ("self", "mat2"),
    "aten.matmul.default": ("self", "other"),
    "aten.addmm.default": ("mat1", "mat2"),
    "aten.baddbmm.default": ("batch1", "batch2"),
}
Labels = list[str]


class Product(NamedTuple):
    """Two operands, and a label for each dim of them and of the result. One that the result lacks is summed over."""

    left: Value
    right: Value
    left_labels: Labels
    right_labels: Labels
    labels: Labels
    bias: Value | None = None


class Layer(NamedTuple):
    """A product with a weight, whose dim `rows` meets the input's `input_dim`, and whose `columns` are `output_dim`."""

    node: Node
    input: Value
    weight: Value
    bias: Value | None
    input_dim: int
    rows: int
    columns: int
    output_dim: int


def as_product(node: Node) -> Product | None:
    args = node.args
    if node.op in _MATRIX_PRODUCTS:
        left, right = (args[name] for name in _MATRIX_PRODUCTS[node.op])
        bias = args["self"] if "beta" in args else None
        return _labelled("...mk,...kn->...mn", left, right, node.output, bias)
    if node.op == "aten.linear.default":
        return _labelled("...k,nk->...n", args["input"], args["weight"], node.output, args["bias"])
    if node.op == "exjax.grouped_linear":
        return _labelled("mk,enk->mn", args["input"], args["weight"], node.output)
    if node.op == "aten.convolution.default" and args["groups"] == 1:
        equation = f"bk...,{'kn' if args['transposed'] else 'nk'}...->bn..."
        return _labelled(equation, args["input"], args["weight"], node.output, args["bias"])
    if node.op == "aten.einsum.default" and len(args["tensors"]) == 2 and "->" in args["equation"]:
        return _labelled(args["equation"].replace(" ", ""), args["tensors"][0], args["tensors"][1], node.output)
    return None


def _labelled(equation: str, left: Value, right: Value, result: Value, bias: Value | None = None) -> Product | None:
    labels = []
    for term, value in zip(equation.replace("->", ",").split(","), (left, right, result), strict=True):
        before, _, after = term.partition("...")
        count = value.tensor.rank - len(before + after)
        labels.append([*before, *map(str, range(-count, 0)), *after])
        if len(labels[-1]) != value.tensor.rank:  # a vector in the place of a matrix
            return None
    return Product(left, right, labels[0], labels[1], labels[2], bias)


def as_layer(node: Node, weights: Collection[Value]) -> Layer | None:
    """`weights` has what the graph computes from weights, too. Of several dims, such as heads and width, the first."""
    if (product := as_product(node)) is None:
        return None
    input, weight, input_labels, weight_labels, labels, bias = product
    if weight not in weights:
        input, weight, input_labels, weight_labels = weight, input, weight_labels, input_labels
    summed = [label for label in weight_labels if label in input_labels and label not in labels]
    own = [label for label in weight_labels if label in labels and label not in input_labels and label.isalpha()]
    if weight not in weights or not summed or not own:
        return None
    rows, columns = weight_labels.index(summed[0]), weight_labels.index(own[0])
    return Layer(node, input, weight, bias, input_labels.index(summed[0]), rows, columns, labels.index(own[0]))
