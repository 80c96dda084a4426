"""Preparing a large stack of matrices, such as a layer's experts, a few of them at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import BLOCK_BYTES, Deferred, Stacked, blocks
from exjax._support.weights import zeros
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.patterns import op
from exjax.passes.rewrite import REORDER, Rewriter, Rules, rewrite
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.layout import GroupedPacking
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_kernels.xla.shape.views import permutation

_STACKING = op("aten.stack.default", dim=0).where(lambda node: len({value.type for value in node.inputs}) == 1)


def join_stacks(program: Program, target: Target, splits: Mapping[str, Any]) -> tuple[Program, dict[str, str]]:
    """One deferred weight for each stack of weights that have equal `splits`, and for each the name of its first."""
    rules, firsts = Rules(), {}
    names = {value: name for name, value in program.weight_inputs.items() if name in splits}
    joined = {} if target.folded is None else target.folded

    @rules.on(_STACKING)
    def join(b: Rewriter, node: Node) -> Value | None:
        parts = node.args["tensors"]
        if not all(part in names and part in b.weights and not part.tensor.is_permuted for part in parts):
            return None
        if len({(splits[names[part]], b.weights[part].dtype) for part in parts}) > 1:
            return None
        stack = joined.setdefault((node.op, *(id(b.weights[part]) for part in parts)), _stacked(node, b.weights))
        value = b.add_weight(f"{names[parts[0]]}_stack", node.output.tensor.with_layout(()), stack)
        firsts[value.name] = names[parts[0]]
        return value

    rewritten = rewrite(program, target, rules)
    return remove_dead_code(rewritten, target) if firsts else program, firsts


def packer(graph: Graph) -> Callable[..., list[jax.Array]] | None:
    """What runs the graph, if that only rearranges each matrix of one large stack, and packs them as groups."""
    stack, outputs = _stack(graph), values_in(graph.outputs)
    shape: Any = stack.tensor.shape if stack else ()
    if not stack or not shape or math.prod(shape) * stack.tensor.dtype.itemsize <= BLOCK_BYTES:
        return None
    count = shape[0]
    packs = [value.node for value in outputs if value.node and _packs_groups(value.node, count)]
    moves = [node for node in graph.nodes if node not in packs and node is not stack.node]
    if len(packs) < len(outputs) or not all(_keeps_matrices_apart(node, count) for node in moves):
        return None

    def run(*weights: Any) -> list[jax.Array]:
        types: Any = [value.tensor for value in outputs]
        results = [zeros(type.packing.array_shape(type.shape), type.dtype) for type in types]
        whole = _stacked(stack.node, dict(zip(graph.inputs, weights))) if stack.node else weights[0]
        for first, block in blocks(whole, BLOCK_BYTES):
            arrays: dict[Value, np.ndarray] = {stack: block}
            for node in moves:
                arrays.update(zip(node.outputs, _moved(node, arrays[node.args["self"]])))
            for node, type, result in zip(packs, types, results):
                type.packing.write(result, range(first, first + len(block)), arrays[node.args["self"]])
        return [jax.device_put(result) for result in results]

    return run


def _stack(graph: Graph) -> Value | None:
    """The graph's one weight, or what it first makes of all of them, if they are read nowhere else."""
    first, *others = graph.nodes
    if _STACKING.matches(first) and all(value.node for node in others for value in node.inputs):
        return first.output
    return graph.inputs[0] if len(graph.inputs) == 1 else None


def _stacked(node: Node, weights: Mapping[Value, Any]) -> Deferred:
    matrices = [weights[value] for value in node.args["tensors"]]
    return Stacked(matrices, matrices[0].dtype)


def _packs_groups(node: Node, count: int) -> bool:
    if not REORDER.matches(node) or node.args["self"].tensor.packing or node.args["self"].tensor.is_permuted:
        return False
    packing = node.output.tensor.packing
    return isinstance(packing, GroupedPacking) and packing.groups == count


def _keeps_matrices_apart(node: Node, count: int) -> bool:
    """Whether each of so many matrices still has a range of the first dim to itself."""
    types: Any = [value.tensor for value in node.outputs]
    if any(type.packing or type.is_permuted or not type.rank or type.shape[0] % count for type in types):
        return False
    if node.has(Trait.PERMUTE):
        return permutation(node)[0] == 0
    return node.has(Trait.RESHAPE) or (node.op == "aten.chunk.default" and node.args["dim"] % types[0].rank > 0)


def _moved(node: Node, block: np.ndarray) -> list[np.ndarray]:
    if node.has(Trait.PERMUTE):
        return [block.transpose(permutation(node))]
    shapes: Any = [value.tensor.shape for value in node.outputs]
    if node.has(Trait.RESHAPE):
        return [block.reshape(-1, *shapes[0][1:])]
    return np.split(block, np.cumsum([shape[node.args["dim"]] for shape in shapes[:-1]], dtype=int), node.args["dim"])
