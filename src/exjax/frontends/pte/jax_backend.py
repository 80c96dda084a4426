"""Our own delegates, from `exjax.executorch.JaxPartitioner`. A blob is an `.exjax` program."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.frontends.pte.builder import MethodBuilder
from exjax.frontends.pte.memory import Memory
from exjax.saving.file import read_exjax
from exjax_ir.errors import FormatError
from exjax_ir.graph import Argument, Graph, Value, map_args, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import InputKind, Program
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Expr, call, substitute, symbols_of
from exjax_ir.types import ScalarType, TensorType, Type, sizes_in


def import_jax(memory: Memory, blob: np.ndarray, slots: Sequence[int]) -> None:
    builder, program = memory.builder, read_exjax(blob)
    builder.spend(blob.size)
    if program is None or len(slots) != len(program.user_inputs) + len(program.graph.outputs):
        raise FormatError("a JaxBackend delegate is damaged: it is not a program with the arguments of its call")
    given = {formal: memory.read(slot) for formal, slot in zip(program.user_inputs.values(), slots)}
    operands = [
        given[formal]
        if spec.kind is InputKind.USER_INPUT
        else builder.weight(program.weights[spec.name], spec.kind, spec.name)
        for spec, formal in zip(program.graph_signature.input_specs, program.graph.inputs)
    ]
    results = _splice(builder, program.graph, operands, _bind_sizes(builder, program, given))
    memory.write_all(slots[len(given) :], results)


def _sizes(item: Argument) -> tuple[Any, ...]:
    type = item.type if isinstance(item, Value) else ScalarType("int", item if isinstance(item, int) else None)
    return sizes_in(type)


def _bind_sizes(builder: MethodBuilder, program: Program, given: Mapping[Value, Argument]) -> dict[str, Any]:
    """The blob's symbols in terms of the method's. It knows the sizes better, so what it requires becomes guards."""
    pairs = [pair for formal, actual in given.items() for pair in zip(_sizes(formal), _sizes(actual), strict=True)]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None]
    sizes: dict[str, Any] = defaultdict(builder.unknown)
    sizes.update((ours.name, theirs) for ours, theirs in reversed(pairs) if isinstance(ours, Expr) and ours.name)
    blob = SymbolicDimManager.of(program)
    for ours, theirs in pairs:
        builder.sizes.require(call("==", theirs, _renamed(ours, sizes)))
    for condition in (*blob.bounds(), *blob.guards()):
        builder.sizes.require(_renamed(condition, sizes))
    return sizes


def _renamed(size: Any, sizes: Mapping[str, Any]) -> Any:
    return substitute(size, {name: sizes[name] for name in sorted(symbols_of(size))})


def _splice(builder: GraphBuilder, graph: Graph, operands: Sequence[Argument], sizes: Mapping[str, Any]) -> Any:
    """Add the graph's nodes to `builder`, and return what stands for its outputs."""

    def renamed(type: Type) -> Type:
        if isinstance(type, TensorType):
            return replace(type, shape=tuple(_renamed(size, sizes) for size in type.shape))
        return replace(type, expr=_renamed(type.expr, sizes)) if isinstance(type, ScalarType) else type

    def nested(inner: Graph) -> Graph:
        own = GraphBuilder()
        inputs = [own.add_input(value.name, renamed(value.type)) for value in inner.inputs]
        return own.get_graph(_splice(own, inner, inputs, sizes))

    new = dict(zip(graph.inputs, operands))
    for node in graph.nodes:
        args = map_args(new.__getitem__, node.args)
        args |= {name: nested(argument) for name, argument in args.items() if isinstance(argument, Graph)}
        builder.source = node.source
        new.update(zip(node.outputs, builder.add_node(node.op, args, list(map(renamed, node.types))).outputs))
    return map_values(new.__getitem__, graph.outputs)
