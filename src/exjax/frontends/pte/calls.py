"""Kernel calls: out-variants with their arguments by position, as functional ops with arguments by name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.slots import References, dtype_of
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.op_def import find_schema
from exjax_ir.program import InputKind
from exjax_ir.schema import Parameter, Schema, functional_schema
from exjax_ir.types import ScalarType

# Every value is in logical order here, so an op that chooses a dim order is the plain op that it replaced.
_PLAIN = {
    "dim_order_ops._to_dim_order_copy.default": "aten._to_copy.default",
    "dim_order_ops._clone_dim_order.default": "aten.clone.default",
    "dim_order_ops._empty_dim_order.default": "aten.empty.memory_format",
}
_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "not")


def import_call(memory: Memory, op: str, indices: Sequence[int]) -> None:
    """`indices` are the op's arguments, and then its result."""
    schema = find_schema(op)
    if op == "executorch_prim.et_view.default":
        base, size, out = indices
        args = {"self": memory.read(base), "size": memory.read(size)}
        memory.write(out, memory.builder.add("aten.view.default", memory.type(out), **args))
    elif op.startswith("executorch_prim."):
        _arithmetic(memory, op.split(".")[1].removeprefix("sym_"), indices)
    elif schema is None:
        _custom(memory, op, indices)
    elif len(indices) <= len(schema.parameters):
        raise FormatError(f"{op} has {len(indices) - 1} arguments, not {len(schema.parameters)}")
    else:
        _known(memory, schema, dict(zip(schema.parameters, indices)), indices[len(schema.parameters) :])


def _arithmetic(memory: Memory, name: str, indices: Sequence[int]) -> None:
    *operands, result = indices
    args = {f"arg{position}": memory.read(index) for position, index in enumerate(operands)}
    has_float = any(isinstance(a, float) or getattr(a, "type", None) == ScalarType("float") for a in args.values())
    is_float = name in ("truediv", "float") or (has_float and name not in ("ceil", "round", "trunc", "int"))
    kind: Literal["int", "float", "bool"] = "bool" if name in _PREDICATES else "float" if is_float else "int"
    memory.write(result, memory.builder.add(f"operator.{name}", ScalarType(kind), **args))


def _custom(memory: Memory, op: str, indices: Sequence[int]) -> None:
    """The file has no schemas, so an op from outside PyTorch keeps only the order of its arguments."""
    outs = _flat(memory, indices[-1:])
    operands = [index for index in indices[:-1] if index not in outs]
    args = {f"arg{position}": memory.read(index) for position, index in enumerate(operands)}
    name, _, overload = op.rpartition(".")
    _add(memory, f"{name}.{overload.removesuffix('out').rstrip('_') or 'default'}", args, outs)


def _known(memory: Memory, schema: Schema, slots: dict[str, int], results: Sequence[int]) -> None:
    functional = _functional(schema.op)
    args = {
        name: _argument(memory, parameter, slots[name])
        for name, parameter in schema.parameters.items()
        if name in functional.parameters and not (parameter.is_written and parameter.keyword_only)
    }
    outs = _flat(memory, [slots[name] for name in schema.written] or results)
    if functional.returns and functional.returns[0].type.rstrip("[]") != "Tensor":
        is_float = functional.returns[0].type == "Scalar" and args["self"].tensor.is_floating
        memory.write(outs[0], memory.builder.add(functional.op, ScalarType("float" if is_float else "int"), **args))
    elif schema.written and not schema.parameters[schema.written[0]].keyword_only:
        value = memory.builder.add(functional.op, args[schema.written[0]].type, **args)
        memory.update(outs[0], value, results[0])
    else:
        if "dtype" in functional.parameters and "dtype" not in args:
            args["dtype"] = memory.tensor(outs[0]).dtype
        _add(memory, functional.op, args, outs if functional.returns else [])


@functools.cache
def _functional(op: str) -> Schema:
    """The op as a `.pt2` file would spell it, which is how the passes know it."""
    schema = find_schema(op)
    assert schema
    in_place = [name for name in schema.written if not schema.parameters[name].keyword_only]
    functional = functional_schema(schema) if schema.written else schema
    if functional is None or (in_place and len(schema.written) > 1):
        raise UnsupportedError(f"{op} writes to its arguments, and has no functional form")
    plain = find_schema(_PLAIN.get(functional.op) or functional.op.replace("_copy.", "."))
    if plain and (functional.op in _PLAIN or (plain.is_view and [*plain.parameters] == [*functional.parameters])):
        return plain
    return functional


def _argument(memory: Memory, parameter: Parameter, index: int) -> Argument:
    name = parameter.name
    is_fixed = "scale" in name or "zero_point" in name
    kind = InputKind.BUFFER if name.startswith("running_") else InputKind.CONSTANT_TENSOR if is_fixed else None
    value = memory.read(index, kind)
    if value is None or isinstance(value, Value):
        return value
    match parameter.type.rstrip("?"):
        case "ScalarType":
            return dtype_of(value)
        case "MemoryFormat":
            return ("contiguous_format", "preserve_format")[value]
        case "Layout":
            return ("strided",)[value]
    return value


def _flat(memory: Memory, indices: Sequence[int]) -> list[int]:
    slots = [(index, memory.slot(index)) for index in indices]
    return [item for index, slot in slots for item in (slot.indices if isinstance(slot, References) else [index])]


def _add(memory: Memory, op: str, args: dict[str, Any], outs: Sequence[int]) -> None:
    node = memory.builder.add_node(op, args, [memory.type(index) for index in outs])
    for index, value in zip(outs, node.outputs):
        memory.write(index, value)
