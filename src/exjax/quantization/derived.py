"""The array of a weight, or of what a graph computes from weights alone, such as a filter with its batch norm."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import Deferred, as_type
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


def array_of(value: Value, graph: Graph, weights: Mapping[Value, Any], target: Target) -> Any:
    """In PyTorch's order of dims, and perhaps in a narrower type than the value's. Nothing is kept.

    A view of a weight takes no memory. Whatever else the graph does to one is computed whole.
    """
    nodes = needed_nodes(graph.nodes, [value]) if value.node else []
    arrays = dict(weights)
    for node in nodes:
        view = _view(node, arrays[node.inputs[0]]) if len(node.inputs) == 1 else None
        arrays.update(zip(node.outputs, _computed(node, arrays, target) if view is None else [view]))
    array = arrays[value] if isinstance(arrays[value], Deferred) else np.asarray(arrays[value])
    return convert(array, value.tensor.layout, (), value.tensor.shape)


def permuted(array: Any, order: tuple[int, ...]) -> Any:
    if order == tuple(range(array.ndim)):
        return array
    if not isinstance(array, Deferred) or order[0]:
        return np.asarray(array).transpose(order)
    shape = tuple(array.shape[dim] for dim in order)
    return Deferred(shape, array.dtype, lambda start, stop: array[start:stop].transpose(order), [array])


def _view(node: Node, array: Any) -> Any:
    source = node.inputs[0].tensor
    if any(value.tensor.packing or value.tensor.is_permuted for value in (*node.inputs, *node.outputs)):
        return None
    if node.has(Trait.PERMUTE):
        return permuted(array, permutation(node))
    if node.has(Trait.RESHAPE):
        return np.asarray(array).reshape(node.output.tensor.shape)
    if node.has(Trait.CAST) and source.is_floating and node.output.tensor.is_floating:
        dtype = node.output.tensor.dtype
        return array if dtype.itemsize > source.dtype.itemsize else as_type(array, dtype)
    if node.op in ("aten.select.int", "aten.slice.Tensor"):
        args = node.args
        index = args["index"] if "index" in args else slice(args["start"], args["end"], args["step"])
        return array[(slice(None),) * (args["dim"] % source.rank) + (index,)]
    return None


def _computed(node: Node, arrays: Mapping[Value, Any], target: Target) -> list[np.ndarray]:
    operands = {value: owned(arrays[value], value.tensor.dtype) for value in node.inputs}
    evaluator = Evaluator(_NUMPY if _NUMPY.select(node) else target, Context(target.platform))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        return [*map(np.asarray, evaluator.run_node(node, operands))]
