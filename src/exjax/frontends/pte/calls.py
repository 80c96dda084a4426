"""Kernel calls: out-variants with their arguments by position, as functional ops with arguments by name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

from exjax.frontends.common.operators import operator_named
from exjax.frontends.pte.memory import VIEW, Memory
from exjax.frontends.pte.slots import References, dtype_of
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument
from exjax_ir.op_def import find_schema, op_def
from exjax_ir.program import InputKind
from exjax_ir.schema import Parameter, Schema, functional_schema
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType

_VIEWS = (
    "_conj _fw_primal _make_dual _neg_view _reshape_alias alias as_strided detach diagonal expand lift_fresh "
    "narrow permute select slice split split_with_sizes squeeze t transpose unbind unfold unsqueeze view "
    "view_as_complex view_as_real"
)
# The exporter replaces each view by an op that copies. In a functional graph the two are the same.
_COPIES = {f"aten.{name}_copy": f"aten.{name}" for name in _VIEWS.split()}
# Every value is in logical order here, so an op that chooses a dim order is the plain op that it replaced.
_PLAIN = {
    "dim_order_ops._to_dim_order_copy.default": "aten._to_copy.default",
    "dim_order_ops._clone_dim_order.default": "aten.clone.default",
    "dim_order_ops._empty_dim_order.default": "aten.empty.memory_format",
}
# What an operator gives; the others give a float if they take one.
_KINDS: dict[str, Literal["int", "float", "bool"]] = {
    **{f"operator.{name}": "bool" for name in ("eq", "ne", "lt", "le", "gt", "ge", "not")},
    **{f"operator.{name}": "int" for name in ("ceil", "round", "trunc", "int")},
    **{f"operator.{name}": "float" for name in ("truediv", "float")},
}


def operator_of(op: str) -> str | None:
    """Our name for one of the runtime's own ops on numbers, such as `executorch_prim.add.Scalar`."""
    namespace, _, rest = op.partition(".")
    return operator_named(rest.partition(".")[0]) if namespace == "executorch_prim" else None


def import_call(memory: Memory, op: str, indices: Sequence[int]) -> None:
    """`indices` are the op's arguments, and then its result."""
    schema = find_schema(op)
    if op == "executorch_prim.et_view.default":
        base, size, out = indices
        memory.bind(out, memory.tensors.view(memory.variable(base), VIEW, memory.type(out), size=memory.read(size)))
    elif operator := operator_of(op):
        _arithmetic(memory, operator, indices)
    elif schema is None:
        _custom(memory, op, indices)
    elif len(indices) <= len(schema.parameters):
        raise FormatError(f"{op} has {len(indices) - 1} arguments, not {len(schema.parameters)}")
    else:
        _known(memory, schema, dict(zip(schema.parameters, indices)), indices[len(schema.parameters) :])


def _arithmetic(memory: Memory, op: str, indices: Sequence[int]) -> None:
    *operands, result = indices
    args = {f"arg{position}": memory.read(index) for position, index in enumerate(operands)}
    has_float = any(isinstance(a, float) or getattr(a, "type", None) == ScalarType("float") for a in args.values())
    memory.write(result, memory.builder.add(op, ScalarType(_KINDS.get(op, "float" if has_float else "int")), **args))


def _custom(memory: Memory, op: str, indices: Sequence[int]) -> None:
    """The file has no schemas, so an op from outside PyTorch keeps only the order of its arguments."""
    outs = _flat(memory, indices[-1:])
    operands = [index for index in indices[:-1] if index not in outs]
    args = {f"arg{position}": memory.read(index) for position, index in enumerate(operands)}
    name, _, overload = op.rpartition(".")
    memory.add(f"{name}.{overload.removesuffix('out').rstrip('_') or 'default'}", args, outs)


def _known(memory: Memory, schema: Schema, slots: dict[str, int], results: Sequence[int]) -> None:
    in_place = [name for name in schema.written if not schema.parameters[name].keyword_only]
    functional = _functional(schema.op)
    args: dict[str, Any] = {
        name: memory.target(slots[name]) if name in in_place else _argument(memory, parameter, slots[name])
        for name, parameter in schema.parameters.items()
        if name in in_place or (name in functional.parameters and not parameter.is_written)
    }
    outs = _flat(memory, [slots[name] for name in schema.written if name not in in_place] or results)
    if functional.written:  # it writes some arguments, and has results besides
        variables = memory.tensors.call(functional.op, args, [(memory.type(index), None) for index in outs])
        memory.write_all(outs, [variable.value for variable in variables])
    elif in_place:
        (result,) = memory.tensors.call(schema.op, args, [(args[in_place[0]].value.type, None)])
        memory.bind(results[0], result)
    elif functional.returns and functional.returns[0].type.rstrip("[]") != "Tensor":
        is_float = functional.returns[0].type == "Scalar" and args["self"].tensor.is_floating
        memory.write(outs[0], memory.builder.add(functional.op, ScalarType("float" if is_float else "int"), **args))
    else:
        if "dtype" in functional.parameters and "dtype" not in args:
            args["dtype"] = memory.tensor(outs[0]).dtype
        memory.add(functional.op, args, outs if functional.returns else [])


@functools.cache
def _functional(op: str) -> Schema:
    """The op as a `.pt2` file would spell it, which is how the passes know it."""
    schema = find_schema(op)
    assert schema
    in_place = [name for name in schema.written if not schema.parameters[name].keyword_only]
    functional = functional_schema(schema) if schema.written else schema
    if functional is None or (in_place and len(schema.written) > 1):
        plain = find_schema(f"{op.rpartition('.')[0]}.default")
        if plain and Trait.CACHE in op_def(op).traits:
            return plain
        raise UnsupportedError(f"{op} writes to its arguments, and has no functional form")
    name, _, overload = functional.op.rpartition(".")
    plain = find_schema(_PLAIN.get(functional.op) or f"{_COPIES.get(name, name)}.{overload}")
    if plain and (functional.op in _PLAIN or (plain.is_view and [*plain.parameters] == [*functional.parameters])):
        return plain
    return functional


def _argument(memory: Memory, parameter: Parameter, index: int) -> Argument:
    name = parameter.name
    is_fixed = "scale" in name or "zero_point" in name
    kind = InputKind.BUFFER if name.startswith("running_") else InputKind.CONSTANT_TENSOR if is_fixed else None
    value = memory.read(index, kind)
    if not isinstance(value, int):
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
