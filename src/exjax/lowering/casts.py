"""PyTorch casts what an op writes into an existing tensor. In a graph, that cast is a node of its own."""

from collections.abc import Mapping, Sequence

from exjax.lowering.infer import infer_dtypes
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.op_def import find_schema
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import verify_node
from exjax_kernels.dtypes import can_cast


def add_stored(
    b: GraphBuilder, op: str, args: Mapping[str, Argument], types: Sequence[Type], name: str = "", edge: bool = False
) -> tuple[Value, ...]:
    """Add an op whose results are stored in tensors of `types`, and a cast for each that has another dtype."""
    schema, own = find_schema(op), list(types)
    stated = Node(name, op, schema.bind((), args) if schema else args, types, custom=True)
    verify_node(stated)  # before a kernel sees its sizes
    is_in_doubt = schema and not stated.subgraphs and not _keeps_dtype(stated)
    dtypes = infer_dtypes(op, stated.args) if is_in_doubt else ()
    for index, (type, dtype) in enumerate(zip(types, dtypes)):
        if isinstance(type, TensorType) and dtype is not None:
            # For the side results of an op, PyTorch's tracing may record any dtype.
            if len(types) == 1 and not can_cast(dtype, type.dtype):
                raise SpecViolationError(f"{op} gives {dtype.name}, which cannot be stored in {type}")
            own[index] = type.with_dtype(dtype)
    results = b.add_node(op, args, own, name, edge).outputs
    return tuple(b.cast(v, t.dtype) if isinstance(t, TensorType) else v for v, t in zip(results, types))


def _keeps_dtype(node: Node) -> bool:
    """True of the usual in-place ops. Reading then imports no kernels, and neither does a start from the cache."""
    if len(node.types) != 1 or not isinstance(result := node.types[0], TensorType):
        return False
    if node.has(Trait.REPLACES_SOME):
        return node.tensors[0].tensor.dtype == result.dtype
    if any(value.tensor.dtype != result.dtype for value in node.tensors):
        return False
    if result.dtype.kind in "iu":
        may_be_float = node.inputs != node.tensors or any(isinstance(x, float | complex) for x in node.args.values())
        return node.has(Trait.KEEPS_INTEGERS) and not may_be_float
    is_complex = any(isinstance(argument, complex) for argument in node.args.values())
    return result.is_floating and node.has(Trait.KEEPS_DTYPE) and not is_complex
