"""Weights that are stored in a narrower type than the graph states, as those of a bfloat16 checkpoint are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax._support.deferred import as_type
from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, Rules, constant_weights
from exjax_ir.graph import Node, Value, map_args, map_values
from exjax_ir.program import Program
from exjax_ir.traits import Trait


def cast_stored_weights(program: Program, target: Target) -> Program:
    """A constant matrix or table stays narrow, and the graph casts it. Any other weight gets the graph's type."""
    held = program.weight_inputs
    stored = {name: held[name] for name, weight in program.weights.items() if weight.dtype != held[name].tensor.dtype}
    if not stored:
        return program
    users, constant = program.graph.users(), {} if target.is_trainable else constant_weights(program)
    narrow = {
        value: Value(value.name, value.tensor.with_dtype(constant[value].dtype))
        for value in stored.values()
        if value in constant and value.tensor.rank > 1 and _is_only_a_matrix(value, users, target)
    }
    # A stack stays narrow only if all its matrices do, and in one type.
    for node in filter(_moves, program.graph.nodes):
        if len({narrow.get(value, value).type for value in node.tensors}) > 1:
            narrow = {value: new for value, new in narrow.items() if value not in node.tensors}
    widened = {n: _widened(program.weights[n], v.tensor.dtype, target) for n, v in stored.items() if v not in narrow}
    program = replace(program, weights={**program.weights, **widened})
    return _with_casts(program, target, narrow) if narrow else program


def _widened(weight: Any, dtype: Any, target: Target) -> Any:
    """One array for all methods, which is how they come to share it on the device. It keeps the weight's id alive."""
    wide = as_type(weight, dtype)
    return wide if target.folded is None or not weight.ndim else target.folded.setdefault((dtype, id(weight)), wide)


def _moves(node: Node) -> bool:
    """Whether it only puts its operands' items in other places."""
    return node.has(Trait.PERMUTE, Trait.RESHAPE) or node.op == "aten.stack.default"


def _is_only_a_matrix(value: Value, users: Mapping[Value, Sequence[Node | None]], target: Target) -> bool:
    """What other ops compute from a weight is folded, which the cast of a large one would prevent."""

    def is_served(node: Node | None) -> bool:
        if node is None or target.is_overridden(node):
            return False
        if _moves(node):
            return _is_only_a_matrix(node.output, users, target)
        return node.has(Trait.PRODUCT) or node.op in ("aten.embedding.default", "exjax.grouped_linear")

    return all(map(is_served, users[value]))


def _with_casts(program: Program, target: Target, inputs: Mapping[Value, Value]) -> Program:
    """The cast comes after any transposing or stacking, which can then be folded."""
    graph, b = program.graph, Rewriter(Rules(), target, {})
    new = {value: inputs.get(value, value) for value in graph.inputs}
    b.adopt(list(new.values()), reserved=(node.name for node in graph.nodes))

    def widened(value: Value) -> Value:
        return new[value] if new[value].type == value.type else b.cast_once(new[value], value.tensor.dtype)

    for node in graph.nodes:
        b.source = node.source
        if _moves(node) and len(dtypes := {new[value].tensor.dtype for value in node.tensors}) == 1:
            args = map_args(new.__getitem__, node.args)
            copy = replace(node, args=args, types=[node.output.tensor.with_dtype(*dtypes)])
        else:
            copy = replace(node, args=map_args(widened, node.args))
        new.update(zip(node.outputs, b.append(copy).outputs))
    return replace(program, graph=b.get_graph(map_values(new.__getitem__, graph.outputs)))
