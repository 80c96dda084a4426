"""Quantizing drops custom backwards and hooks, which would hide layers from it. So it must refuse their gradients."""

from dataclasses import replace

from exjax.passes.canonicalize.backwards import BACKWARDS, LOST_BACKWARD
from exjax_ir.graph import Graph, Node, Value, map_values, values_in
from exjax_ir.program import InputKind, Program, map_methods
from exjax_ir.types import TensorType
from exjax_kernels.dtypes import is_inexact

_CAUSE = "quantize has dropped the model's custom backwards and hooks"


def refuse_dropped_gradients(original: Program, quantized: Program) -> Program:
    def refusing(method: Program) -> Program:
        if not _has_backwards(original.method(method.name)):
            return method
        results = dict.fromkeys(value for value in values_in(tuple(method.user_outputs)) if _is_float(value))
        marks = {
            value: Node(f"result.{index}", LOST_BACKWARD, {"self": value, "inputs": (), "cause": _CAUSE}, [value.type])
            for index, value in enumerate(results)
        }
        outputs = map_values(lambda value: marks[value].output if value in marks else value, method.graph.outputs)
        return replace(method, graph=Graph(method.graph.inputs, (*method.graph.nodes, *marks.values()), outputs))

    return map_methods(refusing, quantized)


def _has_backwards(program: Program) -> bool:
    """Whether a gradient with respect to a parameter or an input could pass one."""
    reached = set(filter(_is_float, program.inputs(InputKind.PARAMETER, InputKind.USER_INPUT).values()))
    for node in program.graph.nodes:
        if not reached.isdisjoint(node.inputs):
            if any(inner.op in BACKWARDS for inner in Graph((), (node,), ()).walk()):
                return True
            reached.update(filter(_is_float, node.outputs))
    return False


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and is_inexact(value.type.dtype)
