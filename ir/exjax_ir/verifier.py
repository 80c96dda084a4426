"""The rules that every program must keep."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from exjax_ir.arrays import can_store
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import DELEGATE, Graph, Node, Value, values_in
from exjax_ir.limits import MAX_GRAPH_NESTING, MAX_RANK, MAX_TENSOR_BYTES, MAX_TREE_NESTING
from exjax_ir.op_def import check_not_misspelled, find_schema
from exjax_ir.printer import format_node
from exjax_ir.program import SHARED_KINDS, InputKind, OutputKind, Program, Tree
from exjax_ir.quantization import Quantization
from exjax_ir.schema import functional_schema
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type

Verifier = Callable[[Program], None]

MUTATED_KIND = {OutputKind.BUFFER_MUTATION: InputKind.BUFFER, OutputKind.USER_INPUT_MUTATION: InputKind.USER_INPUT}


def verify(program: Program) -> None:
    """Values are defined before use, nodes match their schemas, and the signature matches the graph."""
    _verify_method(program)
    shared = {name: value.type for name, value in program.inputs(*SHARED_KINDS).items()}
    for name, method in program.methods.items():
        if name != method.name or name == program.name or method.methods:
            raise SpecViolationError(f"the method {name!r} must have that name alone, and no methods of its own")
        _verify_method(method)
        for weight, value in method.inputs(*SHARED_KINDS).items():
            if shared.setdefault(weight, value.type) != value.type:
                raise SpecViolationError(f"{weight!r} is {value.type} in {name!r}, and {shared[weight]} elsewhere")


def _verify_method(program: Program) -> None:
    graph, signature = program.graph, program.graph_signature
    _verify_graph(graph)
    if (len(signature.input_specs), len(signature.output_specs)) != (len(graph.inputs), len(graph.outputs)):
        raise SpecViolationError("the signature does not have one spec for each input and output")
    _verify_call(program)
    leaves = program.call.arguments.leaf_count, program.call.result.leaf_count
    if leaves != (len(program.user_inputs), len(program.user_outputs)):
        raise SpecViolationError("the call structure does not have one leaf for each user input and output")
    names = [spec.name for spec in signature.input_specs if spec.kind is not InputKind.USER_INPUT]
    if len(set(names)) != len(names):
        raise SpecViolationError("two weights have the same name")
    for spec, value in zip(signature.input_specs, graph.inputs):
        if spec.kind is not InputKind.USER_INPUT:
            weight, type = program.weights.get(spec.name), value.tensor
            if weight is None or weight.shape != type.array_shape or not can_store(weight.dtype, type.dtype):
                raise SpecViolationError(f"the weight {spec.name!r} is missing, or is not {type}")
    targets = {kind: program.inputs(input_kind) for kind, input_kind in MUTATED_KIND.items()}
    for output_spec, output in zip(signature.output_specs, graph.outputs):
        if output_spec.kind in targets:
            target = targets[output_spec.kind].pop(output_spec.target or "", None)
            if target is None or getattr(output, "type", None) != target.tensor:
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


def _verify_call(program: Program) -> None:
    def verify_tree(tree: Tree, depth: int) -> None:
        if depth > MAX_TREE_NESTING:
            raise SpecViolationError(f"the inputs or outputs nest more than {MAX_TREE_NESTING} deep")
        key_count = len(tree.children) if tree.kind in ("dict", "namedtuple", "record") else 0
        if not len(tree.keys) == len(set(tree.keys)) == key_count:
            raise SpecViolationError(f"a {tree.kind} of {len(tree.children)} items cannot have the keys {tree.keys}")
        for child in tree.children:
            verify_tree(child, depth + 1)

    call = program.call
    if call.arguments.kind != "dict" or not 0 <= call.positional <= len(call.arguments.children):
        raise SpecViolationError("the call structure does not name each argument")
    verify_tree(call.arguments, 0)
    verify_tree(call.result, 0)


def verify_size(what: object, shape: Sequence[object], dtype: np.dtype) -> None:
    sizes = [size for size in shape if isinstance(size, int)]
    if len(shape) > MAX_RANK or min(sizes, default=0) < 0:
        raise SpecViolationError(f"{what} has the shape {shape}, with a negative size or more than {MAX_RANK} dims")
    # An empty tensor's other sizes count too: strides are computed from them.
    if math.prod(filter(None, sizes)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise SpecViolationError(f"{what} has the shape {shape}, past the limit of {MAX_TENSOR_BYTES >> 40} TiB")


def verify_value(value: Value) -> None:
    if isinstance(value.type, TensorType):
        verify_size(value, value.type.shape, value.type.dtype)


def verify_node(node: Node) -> None:
    """What can be told from the op's definition alone."""
    definition = node.definition
    if not node.custom:
        check_not_misspelled(node.op)
    if schema := definition.schema:
        if list(node.args) != list(schema.parameters):
            raise SpecViolationError(f"{node.op} must have the arguments {', '.join(schema.parameters)}")
        if not _has_sane_counts(node):
            raise SpecViolationError(f"{node.op} has a size past the limit, or the wrong number of results")
        if "quantization" in schema.parameters and not _has_its_tables(node):
            raise SpecViolationError(
                f"{node.op} must have a quantization, and the scales and zero points that it names"
            )
    if (node.op == DELEGATE or node.has(Trait.FUSED)) and not _fits_its_graph(node):
        raise SpecViolationError("a delegate or a fused node must have the inputs and outputs of its graph")
    for value in node.outputs:
        verify_value(value)


def _has_sane_counts(node: Node) -> bool:
    """Kernels loop over some numbers, and XLA aborts where sizes, strides or paddings overflow."""
    items = (item for argument in node.args.values() if isinstance(argument, tuple) for item in argument)
    return all(abs(item) <= MAX_TENSOR_BYTES for item in items if isinstance(item, int)) and (
        not isinstance(sections := node.args.get("sections"), int) or sections == len(node.outputs)
    )


def _has_its_tables(node: Node) -> bool:
    quantization, tables = node.args["quantization"], map(node.args.get, ("scales", "zero_points", "offsets"))
    if not isinstance(quantization, Quantization):
        return False
    given = [table.tensor.dtype.name if isinstance(table, Value) else table for table in tables]
    named = quantization.scale_dtype, quantization.zero_point_dtype, quantization.offset_dtype
    return given == [None if dtype is None else dtype.name for dtype in named]


def _fits_its_graph(delegate: Node) -> bool:
    graph, operands = delegate.args.get("graph"), delegate.args.get("operands")
    if not isinstance(graph, Graph) or not isinstance(operands, tuple):
        return False
    inner, outer = (*graph.inputs, *graph.outputs), (*operands, *delegate.outputs)
    pairs = [(a.type, b.type) for a, b in zip(inner, outer) if isinstance(a, Value) and isinstance(b, Value)]
    counts_agree = (len(operands), len(delegate.outputs)) == (len(graph.inputs), len(graph.outputs))
    return counts_agree and all(may_be_equal(a, b) for a, b in pairs)


def may_be_equal(a: Type, b: Type) -> bool:
    """Layouts and symbolic sizes aside. Only a tensor is told from a number."""
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return {type(a), type(b)} != {TensorType, ScalarType}
    sizes = ((x, y) for x, y in zip(a.shape, b.shape) if isinstance(x, int) and isinstance(y, int))
    return (a.dtype, a.rank) == (b.dtype, b.rank) and all(x == y for x, y in sizes)


def _verify_graph(graph: Graph, depth: int = 0) -> None:
    if depth > MAX_GRAPH_NESTING:
        raise SpecViolationError(f"the graphs nest more than {MAX_GRAPH_NESTING} deep")
    for value in graph.inputs:
        verify_value(value)
    defined = set(graph.inputs)
    for index, node in enumerate(graph.nodes):
        if undefined := [value for value in node.inputs if value not in defined]:
            raise _fault(f"{undefined[0]!r} is used where it is not defined", graph.nodes, index)
        try:
            verify_node(node)
        except SpecViolationError as error:
            raise _fault(error.args[0], graph.nodes, index) from None
        for subgraph in node.subgraphs:
            _verify_graph(subgraph, depth + 1)
        defined.update(node.outputs)
    if undefined := [value for value in values_in(graph.outputs) if value not in defined]:
        raise SpecViolationError(f"the output {undefined[0]!r} is not defined in its graph")


def _fault(problem: str, nodes: tuple[Node, ...], index: int) -> SpecViolationError:
    around = range(max(index - 2, 0), min(index + 3, len(nodes)))
    return SpecViolationError("\n".join([problem, *(f"{' >'[i == index]} {format_node(nodes[i])}" for i in around)]))
