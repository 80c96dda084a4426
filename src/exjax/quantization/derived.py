"""The array of a weight, or of what a graph computes from weights alone, such as a filter with its batch norm."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import Deferred, Stacked, as_type
from exjax._support.weights import owned
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax_ir.graph import Graph, Node, Value, needed_nodes
from exjax_ir.layout import convert
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.on_host import host_registry
from exjax_kernels.xla.shape.views import permutation

_NUMPY = Target(host_registry)
_SPLITS = "aten.chunk.default", "aten.split.Tensor", "aten.split_with_sizes.default"


def array_of(value: Value, graph: Graph, weights: Mapping[Value, Any], target: Target) -> Any:
    """In PyTorch's order of dims, and perhaps in a narrower type than the value's. Nothing is kept.

    A view of a weight, or a stack of several, takes no memory. Whatever else the graph does to one is computed whole.
    """
    nodes = needed_nodes(graph.nodes, [value]) if value.node else []
    arrays = dict(weights)
    for node in nodes:
        if node.op == "aten.stack.default" and node.args["dim"] == 0 and not _is_rearranged(node):
            views = [Stacked([arrays[part] for part in node.args["tensors"]], node.output.tensor.dtype)]
        else:
            views = _views(node, arrays[node.inputs[0]]) if len(node.inputs) == 1 else []
        arrays.update(zip(node.outputs, views or _computed(node, arrays, target)))
    array = arrays[value] if isinstance(arrays[value], Deferred) else np.asarray(arrays[value])
    return convert(array, value.tensor.layout, (), value.tensor.shape)


def permuted(array: Any, order: tuple[int, ...]) -> Any:
    if order == tuple(range(array.ndim)):
        return array
    if not isinstance(array, Deferred) or order[0]:
        return np.asarray(array).transpose(order)
    shape = tuple(array.shape[dim] for dim in order)
    return Deferred(shape, array.dtype, lambda start, stop: array[start:stop].transpose(order), [array])


def _is_rearranged(node: Node) -> bool:
    return any(value.tensor.packing or value.tensor.is_permuted for value in (*node.inputs, *node.outputs))


def _views(node: Node, array: Any) -> list[Any]:
    source, result, args = node.inputs[0].tensor, node.output.tensor, node.args
    if _is_rearranged(node):
        return []
    if node.has(Trait.PERMUTE):
        return [permuted(array, permutation(node))]
    if node.has(Trait.RESHAPE):
        return [np.asarray(array).reshape(result.shape)]
    if node.has(Trait.CAST) and source.is_floating and result.is_floating:
        return [array if result.dtype.itemsize > source.dtype.itemsize else as_type(array, result.dtype)]
    if node.op in _SPLITS:
        ends = np.cumsum([value.tensor.shape[args["dim"]] for value in node.outputs])
        return np.split(np.asarray(array), ends[:-1], args["dim"])
    if node.op in ("aten.select.int", "aten.slice.Tensor"):
        index = args["index"] if "index" in args else slice(args["start"], args["end"], args["step"])
        return [array[(slice(None),) * (args["dim"] % source.rank) + (index,)]]
    return []


def _computed(node: Node, arrays: Mapping[Value, Any], target: Target) -> list[np.ndarray]:
    operands = {value: owned(arrays[value], value.tensor.dtype) for value in node.inputs}
    evaluator = Evaluator(_NUMPY if _NUMPY.select(node) else target, Context(target.platform))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        return [*map(np.asarray, evaluator.run_node(node, operands))]
