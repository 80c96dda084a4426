"""Sizes that an export keeps apart, though callers give them alike.

With `Dim.AUTO`, a mask has symbols of its own if the model only picks from it. Buckets and batches treat such a symbol
as the one that it follows, and serve only the calls in which the two are equal.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from exjax_ir.graph import Graph, Node, Value, map_args, map_values
from exjax_ir.program import Program
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Expr, Size
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type


def tied(program: Program) -> Program:
    """The program as it is where those sizes are equal. It is for analysis, and not to be run."""
    shapes = [value.type.shape for value in program.user_inputs.values() if isinstance(value.type, TensorType)]
    dims = {_name(size): dim for shape in shapes for dim, size in enumerate(shape) if _name(size)}
    pairs = [(_name(taken), _name(size)) for node in program.graph.walk() for size, taken in _picked(node)]
    pairs += [(_name(guard.args[0]), _name(guard.args[1])) for guard in program.constraints.guards if guard.op == "=="]
    # Only the same dim of two inputs is likely to be given alike.
    ties = [(one, other) for one, other in pairs if one != other and one in dims and dims[one] == dims.get(other)]
    if not ties:
        return program
    sizes = SymbolicDimManager.of(program)
    for leader, follower in ties:
        sizes.map_equal(sizes.named(leader), sizes.named(follower))
    return replace(program, graph=_simplified(program.graph, sizes), constraints=sizes.constraints())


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


def _simplified(graph: Graph, sizes: SymbolicDimManager) -> Graph:
    def retyped(type: Type) -> Type:
        if isinstance(type, TensorType):
            return replace(type, shape=tuple(map(sizes.simplify, type.shape)))
        return replace(type, expr=sizes.simplify(type.expr)) if isinstance(type, ScalarType) else type

    new, nodes = {value: Value(value.name, retyped(value.type)) for value in graph.inputs}, list[Node]()
    for node in graph.nodes:
        args = map_args(new.__getitem__, node.args)
        args |= {name: _simplified(arg, sizes) for name, arg in args.items() if isinstance(arg, Graph)}
        nodes.append(replace(node, args=args, types=[*map(retyped, node.types)]))
        new.update(zip(node.outputs, nodes[-1].outputs))
    return Graph(tuple(new[value] for value in graph.inputs), tuple(nodes), map_values(new.__getitem__, graph.outputs))
