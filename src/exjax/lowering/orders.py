"""Dim orders: which ops can work in any, and moving an array from one to another."""

from typing import Any

from exjax_ir.graph import Node
from exjax_ir.schema import has_tag

Order = tuple[int, ...]

_UNTAGGED_POINTWISE = {
    "exjax.reorder",
    "aten.detach.default",
    "aten._to_copy.default",
    "aten.to.dtype",
    "aten.hardswish.default",
    "aten.hardsigmoid.default",
    "aten.hardtanh.default",
    "aten.relu6.default",
    "aten.leaky_relu.default",
    "aten.gelu.default",
    "aten.silu.default",
    "aten.mish.default",
    "aten.elu.default",
    "quantized_decomposed.add.default",
    "quantized_decomposed.quantize_per_tensor.default",
    "quantized_decomposed.dequantize_per_tensor.default",
}
# These know an axis only through their argument `dim`.
_ALONG_DIM = {
    *(
        "aten.cat.default",
        "aten.slice.Tensor",
        "aten.chunk.default",
        "aten.split.Tensor",
        "aten.split_with_sizes.default",
    ),
    *("aten.mean.dim", "aten.sum.dim_IntList", "aten.amax.default"),
}


def is_pointwise(node: Node) -> bool:
    return has_tag(node.op, "pointwise") or node.op in _UNTAGGED_POINTWISE


def works_along_dim(node: Node) -> bool:
    """Whether the node can run in any dim order, once its `dim` is renumbered."""
    if node.op not in _ALONG_DIM or (not node.args["dim"] and node.args["dim"] != 0):
        return False
    return len({value.tensor.rank for value in (*node.tensors, *node.outputs)}) == 1


def renumbered(dim: int | Order, order: Order) -> int | Order:
    return order.index(dim % len(order)) if isinstance(dim, int) else tuple(order.index(d % len(order)) for d in dim)


def reorder(array: Any, current: Order, wanted: Order) -> Any:
    """Permute an array's axes from one dim order to another. An order of another rank stands for the logical one."""
    logical = tuple(range(array.ndim))
    current, wanted = (order if len(order) == array.ndim else logical for order in (current, wanted))
    return array if current == wanted else array.transpose([current.index(dim) for dim in wanted])
