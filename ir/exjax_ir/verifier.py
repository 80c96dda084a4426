"""The rules that every program must keep."""

from collections.abc import Callable

from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Graph, Node, values_in
from exjax_ir.printer import format_node
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.schema import find_schema, functional_schema

Verifier = Callable[[Program], None]

MUTATED_KIND = {OutputKind.BUFFER_MUTATION: InputKind.BUFFER, OutputKind.USER_INPUT_MUTATION: InputKind.USER_INPUT}


def verify(program: Program) -> None:
    """Values are defined before use, nodes match their schemas, and the signature matches the graph."""
    graph, signature = program.graph, program.graph_signature
    _verify_graph(graph)
    if (len(signature.input_specs), len(signature.output_specs)) != (len(graph.inputs), len(graph.outputs)):
        raise SpecViolationError("the signature does not have one spec for each input and output")
    leaves = program.call.arguments.leaf_count, program.call.result.leaf_count
    if leaves != (len(program.user_inputs), len(program.user_outputs)):
        raise SpecViolationError("the call structure does not have one leaf for each user input and output")
    for spec, value in zip(signature.input_specs, graph.inputs):
        if spec.kind is not InputKind.USER_INPUT:
            weight, type = program.weights.get(spec.name), value.tensor
            shape = tuple(type.shape[dim] for dim in type.dim_order)
            if weight is None or (weight.dtype, weight.shape) != (type.dtype, shape):
                raise SpecViolationError(f"the weight {spec.name!r} is missing, or is not {type}")
    targets = {kind: program.inputs(input_kind) for kind, input_kind in MUTATED_KIND.items()}
    for output_spec, output in zip(signature.output_specs, graph.outputs):
        if output_spec.kind in targets:
            target = targets[output_spec.kind].pop(output_spec.target or "", None)
            if target is None or getattr(output, "type", None) != target.type:
                raise SpecViolationError(f"{output!r} cannot be the new value of {output_spec.target!r}")


def verify_edge(program: Program) -> None:
    """The edge dialect is functional."""
    verify(program)
    for node in program.graph.walk():
        schema = find_schema(node.op)
        if schema and schema.written and functional_schema(schema):
            raise SpecViolationError(f"{node!r} writes to an argument, which the edge dialect does not allow")


def verify_aten(program: Program) -> None:
    verify(program)
    for node in program.graph.walk():
        if node.edge:
            raise SpecViolationError(f"edge.{node.op} is an edge op; use IrMode.EXIR, or the ATen op {node.op}")


def _verify_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    for index, node in enumerate(graph.nodes):
        schema = find_schema(node.op)
        if undefined := [value for value in node.inputs if value not in defined]:
            raise _fault(f"{undefined[0]!r} is used where it is not defined", graph.nodes, index)
        if schema and list(node.args) != list(schema.parameters):
            raise _fault(f"{node.op} must have the arguments {', '.join(schema.parameters)}", graph.nodes, index)
        for subgraph in node.subgraphs:
            _verify_graph(subgraph)
        defined.update(node.outputs)
    if undefined := [value for value in values_in(graph.outputs) if value not in defined]:
        raise SpecViolationError(f"the output {undefined[0]!r} is not defined in its graph")


def _fault(problem: str, nodes: tuple[Node, ...], index: int) -> SpecViolationError:
    around = range(max(index - 2, 0), min(index + 3, len(nodes)))
    return SpecViolationError("\n".join([problem, *(f"{' >'[i == index]} {format_node(nodes[i])}" for i in around)]))
