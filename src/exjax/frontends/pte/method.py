"""One method of a `.pte` file as a `Program`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from exjax.frontends.common.trees import call_of
from exjax.frontends.pte.container import Container
from exjax.frontends.pte.instructions import Instruction, Interpreter, read_instructions
from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.sizes import fixed_sizes
from exjax.frontends.pte.slots import References, TensorSlot, read_slots
from exjax.frontends.pte.tables import Table
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import values_in
from exjax_ir.program import CallSpec, InputKind, InputSpec, Program
from exjax_ir.shape.sizes import Size
from exjax_ir.types import FixedType, ScalarType, TensorType, Type

_NO_ARGUMENTS = """[1, {"type": "builtins.tuple", "context": "null", "children_spec": [
    {"type": "builtins.tuple", "context": "null", "children_spec": []},
    {"type": "builtins.dict", "context": "[]", "children_spec": []}]}]"""
_SCALAR_KINDS: dict[type, Any] = {float: "float", bool: "bool"}  # a dynamic int is written as None


def import_method(container: Container, name: str) -> tuple[Program, Memory]:
    """The memory tells which state has no initial value, and the slot of each weight."""
    plan = container.methods[name]
    slots, code = read_slots(container, plan), read_instructions(plan)
    program, memory = _import(container, plan, slots, code, set())
    if fixed := fixed_sizes(program):
        program, memory = _import(container, plan, slots, code, fixed)
    _refuse_hidden_writes(program)
    return replace(program, name=name), memory


def _import(
    container: Container, plan: Table, slots: list[Any], code: list[Instruction], fixed: set[str]
) -> tuple[Program, Memory]:
    """The symbols in `fixed` stay at their bounds."""
    inputs, outputs = plan.items(3, "i"), plan.items(4, "i")
    memory = Memory(container, slots, inputs)
    builder, call, used = memory.builder, _call(plan, len(inputs)), _used(slots, code)

    def bounded(bound: int) -> Size:
        if bound <= 1 or (dim := builder.sizes.new_dim()).name in fixed:
            return bound
        builder.sizes.bound(dim, None, bound)
        return dim.size

    for index, input_name in zip(inputs, _input_names(call, len(inputs)), strict=True):
        slot = memory.slot(index)
        if isinstance(slot, TensorSlot):
            type: Type = TensorType(slot.dtype, tuple(map(bounded, slot.shape)) if slot.is_dynamic else slot.shape)
        else:  # a number that the export fixed was written into the instructions, so none of them reads its slot
            type = ScalarType(_SCALAR_KINDS.get(slot.__class__, "int")) if index in used else FixedType(slot)
        value = builder.declare(InputSpec(InputKind.USER_INPUT, input_name), type)
        if not isinstance(type, FixedType):
            memory.declare(index, value)
    Interpreter(memory, code, plan.tables(7)).run(0, len(code))

    # The inputs that the method writes come first among its outputs.
    results = [memory.read(index) for index in outputs[len(memory.written_inputs().intersection(inputs)) :]]
    builder.finish(results)
    if call and call.result.leaf_count != len(results):  # a training method also gives gradients and parameters
        call = CallSpec(call.arguments, call.positional, CallSpec.flat([], len(results)).result)
    return builder.get_program(call, builder.sizes.constraints()), memory


def _call(plan: Table, input_count: int) -> CallSpec | None:
    """The exporter writes the call structure as torch's JSON; without that, arguments and results are flat."""
    metadata = plan.optional(1)
    inputs, result = (metadata.text(0) or _NO_ARGUMENTS, metadata.text(1)) if metadata else ("", "")
    if not (inputs.startswith("[") and result.startswith("[")):
        return None
    call = call_of(inputs, result)
    return call if call.arguments.leaf_count == input_count else None


def _input_names(call: CallSpec | None, count: int) -> list[str]:
    if call is None:
        return [f"arg{index}" for index in range(count)]
    pairs = zip(call.arguments.keys, call.arguments.children)
    return [f"{key}_{i}" if tree.kind != "leaf" else str(key) for key, tree in pairs for i in range(tree.leaf_count)]


def _used(slots: list[Any], code: list[Instruction]) -> set[int]:
    lists = [*(step.args for step in code), *(slot.indices for slot in slots if isinstance(slot, References))]
    return {index for indices in lists for index in indices}


def _refuse_hidden_writes(program: Program) -> None:
    """The exporter drops unused ops, unless they write. Without a schema we could not tell which argument."""
    graphs = [program.graph, *(graph for node in program.graph.walk() for graph in node.subgraphs)]
    used = {value for graph in graphs for value in values_in(graph.outputs)}
    used.update(value for node in program.graph.walk() for value in node.inputs)
    for node in program.graph.walk():
        if node.custom and used.isdisjoint(node.outputs):
            raise UnsupportedError(
                f"the custom op {node.op} must return its results, not write them into its arguments"
            )
