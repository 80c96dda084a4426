"""Checking that each node states the types that its op gives, which only the op's kernel knows."""

from exjax.lowering.infer import NotInferableError, infer_types
from exjax_ir import verifier
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Node
from exjax_ir.printer import format_node
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type


def verify(program: Program) -> None:
    """Values are defined before use, nodes match their ops' schemas and results, and the signature fits the graph."""
    verifier.verify(program)
    for method in (program, *program.methods.values()):
        for node in method.graph.walk():
            verify_types(node)


def verify_types(node: Node) -> None:
    """What depends on data, or on a custom kernel, is checked when the node is traced for a call."""
    is_open = any(isinstance(value.type, ScalarType) and value.type.expr is None for value in node.inputs)
    if is_open or node.subgraphs or node.has(Trait.ARITHMETIC):
        return
    try:
        given = infer_types(node.op, node.args)
    except NotInferableError:
        return
    except SpecViolationError as error:
        # JAX cannot follow every op through sizes that it does not know.
        if all(value.type.is_static if isinstance(value.type, TensorType) else False for value in node.inputs):
            raise SpecViolationError(f"{node!r}: {error.args[0]}") from error
        return
    # An export drops the result of a question about sizes once it knows the answer.
    if node.types and (len(given) != len(node.types) or not all(map(_fits, given, node.types))):
        gives = ", ".join(map(str, given)) or "nothing"
        raise SpecViolationError(f"{node!r} gives {gives}, and not what the graph states:\n  {format_node(node)}")


def _fits(given: Type, stated: Type) -> bool:
    """A kernel may give a Python number for a tensor of no dims."""
    return not isinstance(given, TensorType) or verifier.may_be_equal(given, stated)
