"""Sizes that an export keeps apart, though callers give them alike.

With `Dim.AUTO`, a mask has symbols of its own if the model only picks from it. Buckets and batches treat such a symbol
as the one that it follows, and serve only the calls in which the two are equal.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from exjax_ir.graph import Graph, Node, Value, map_args, map_values
from exjax_ir.program import Program, ShapeConstraints
from exjax_ir.shape.sizes import Expr, Size, substitute, symbol
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type


def find_ties(program: Program) -> dict[str, str]:
    """For each symbol that follows another, that other. Both are the same dim of some input."""
    shapes = [value.type.shape for value in program.user_inputs.values() if isinstance(value.type, TensorType)]
    dims = {_name(size): dim for shape in shapes for dim, size in enumerate(shape) if _name(size)}
    pairs = [(_name(size), _name(taken)) for node in program.graph.walk() for size, taken in _picked(node)]
    pairs += [(_name(guard.args[1]), _name(guard.args[0])) for guard in program.constraints.guards if guard.op == "=="]
    ties: dict[str, str] = {}
    for own, theirs in pairs:
        if own in dims and dims[own] == dims.get(theirs):
            own, theirs = ties.get(own, own), ties.get(theirs, theirs)
            ties = {name: theirs if other == own else other for name, other in {**ties, own: own}.items()}
    return {own: theirs for own, theirs in ties.items() if own != theirs}


def tied(program: Program, ties: Mapping[str, str]) -> Program:
    """The program as it is where those sizes are equal. It is for analysis, and not to be run."""
    symbols, ranges = {own: symbol(theirs) for own, theirs in ties.items()}, dict(program.constraints.ranges)
    for own, theirs in ties.items():
        lowers, uppers = (
            [end for end in ends if end is not None]
            for ends in zip(ranges.pop(own, (0, None)), ranges.get(theirs, (0, None)))
        )
        ranges[theirs] = max(lowers, default=None), min(uppers, default=None)
    guards = (substitute(guard, symbols) for guard in program.constraints.guards)
    constraints = ShapeConstraints(ranges, tuple(guard for guard in guards if isinstance(guard, Expr)))
    return replace(program, graph=_renamed(program.graph, symbols), constraints=constraints)


def _picked(node: Node) -> Iterator[tuple[Size, Size]]:
    """The size of each dim of which the node takes a range, and the length of that range."""
    if node.has(Trait.SLICES):
        yield from zip(node.args["self"].tensor.shape, node.output.tensor.shape)
    elif node.has(Trait.INDEXES):
        for size, index in zip(node.args["self"].tensor.shape, node.args["indices"]):
            while index and index.node and len(index.node.tensors) == 1:
                (index,) = index.node.tensors
            if index and index.node and index.node.has(Trait.COUNTS):
                yield size, index.tensor.shape[0]


def _name(size: Any) -> str:
    return (isinstance(size, Expr) and size.name) or ""


def _renamed(graph: Graph, symbols: Mapping[str, Expr]) -> Graph:
    def retyped(type: Type) -> Type:
        if isinstance(type, TensorType):
            return replace(type, shape=tuple(substitute(size, symbols) for size in type.shape))
        return replace(type, expr=substitute(type.expr, symbols)) if isinstance(type, ScalarType) else type

    new, nodes = {value: Value(value.name, retyped(value.type)) for value in graph.inputs}, list[Node]()
    for node in graph.nodes:
        args = map_args(new.__getitem__, node.args)
        args |= {name: _renamed(arg, symbols) for name, arg in args.items() if isinstance(arg, Graph)}
        nodes.append(replace(node, args=args, types=[*map(retyped, node.types)]))
        new.update(zip(node.outputs, nodes[-1].outputs))
    return Graph(tuple(new[value] for value in graph.inputs), tuple(nodes), map_values(new.__getitem__, graph.outputs))
