"""Custom ops, which may write to their arguments. A file has no schemas, so it says so only if it is decomposed."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from exjax.frontends.common.functionalize import Functionalizer, Result
from exjax.frontends.common.storage import AS_STRIDED
from exjax.frontends.common.variables import Variable, variables_in
from exjax.frontends.custom_ops import defined_schema
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import MAY_WRITE, WRITES
from exjax_ir.op_def import op_def
from exjax_ir.shape.sizes import Size

AUTO_FUNCTIONALIZED = "higher_order.auto_functionalized_v2"


def call_custom(
    tensors: Functionalizer, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str, is_used: bool
) -> list[Variable]:
    """An op with no known schema is taken to write nothing, unless there can be no other reason to call it."""
    if schema := defined_schema(op):
        variables = _call_writing(tensors, op, args, results, name, WRITES, schema.written)
        viewed = [args.get(key) for key, parameter in schema.parameters.items() if parameter.alias]
        for result in variables if any(returned.alias for returned in schema.returns) else ():
            for operand in variables_in(viewed):
                result.may_share_with(operand, op)
        return variables
    return _call_writing(tensors, op, args, results, name, MAY_WRITE, [] if is_used else list(args))


def _call_writing(
    tensors: Functionalizer,
    op: str,
    args: Mapping[str, Any],
    results: Sequence[Result],
    name: str,
    marker: str,
    written: Sequence[str],
) -> list[Variable]:
    """The node gives the op's results, and then the new values of the arguments that it lists under `marker`."""
    names = tuple(key for key in written if variables_in(args.get(key)))
    if not names:
        return tensors.call(op, args, results, name)
    targets = variables_in([args[key] for key in names])
    before = [tensors.read(target) for target in targets]
    variables = tensors.call(op, {**args, marker: names}, [*results, *((v.type, None) for v in before)], name)
    for index, (target, old, new) in enumerate(zip(targets, before, variables[len(results) :])):
        value = new.value
        if any(other.root is target.root for other in targets[:index]):
            # Where this argument has kept its elements, an earlier one in the same memory may have changed them.
            kept = tensors.builder.add("aten.eq.Tensor", old.tensor.with_dtype(bool), self=value, other=old)
            value = tensors.builder.add(
                "aten.where.self", old.type, condition=kept, self=tensors.read(target), other=value
            )
        tensors.write(target, value)
    return variables[: len(results)]


def call_functionalized(
    tensors: Functionalizer, args: Mapping[str, Any], results: Sequence[Result]
) -> list[Variable | None]:
    """The op writes views of copies of `_all_bases`. Gives its results, or `None` for none, and then those copies."""
    args = dict(args)
    op, bases = args.pop("arg0").removeprefix("torch.ops."), args.pop("_all_bases", ())
    copies = [Variable(tensors.read(base), base.strides) for base in bases]
    own, view = results[: len(results) - len(bases)], functools.partial(_described_view, tensors, args, copies)
    written: dict[str, Any] = {}
    for key in list(args):
        if key in args and (match := re.fullmatch(r"_(\w+)_(length|base_index)", key)):
            if match[2] == "base_index":
                written[match[1]] = view(f"_{match[1]}")
            else:
                count = args.pop(key)
                written[match[1]] = None if count is None else tuple(view(f"_{match[1]}_{i}") for i in range(count))
    if not written:
        raise UnsupportedError(f"{op} fills its out= arguments; call the overload that returns its results")
    gives = [] if len(own) == 1 and getattr(own[0][0], "value", "") is None else own
    if op_def(op).is_custom:
        variables = _call_writing(tensors, op, {**args, **written}, gives, "", WRITES, list(written))
    else:
        variables = tensors.call(op, {**args, **written}, gives)
    return [*variables, *copies] if variables else [*[None] * len(own), *copies]


def _described_view(
    tensors: Functionalizer, args: dict[str, Any], bases: Sequence[Variable], prefix: str
) -> Variable | None:
    """Takes the arguments that start with `prefix` out of `args`."""
    args.pop(f"{prefix}_alias", None)
    if (index := args.pop(f"{prefix}_base_index")) is None:
        return None
    base = bases[index]
    type = base.value.tensor
    if f"{prefix}_slice_dim" in args:
        dim, start, end = (args.pop(f"{prefix}_slice_{part}") for part in ("dim", "start", "end"))
        shape = (*type.shape[:dim], _size(end) + -1 * _size(start), *type.shape[dim + 1 :])
        bounds = {"start": tensors.read(start), "end": tensors.read(end)}
        return tensors.view(base, "aten.slice.Tensor", type.with_shape(shape), dim=dim, **bounds)
    if f"{prefix}_storage_offset" in args:
        window = {part: args.pop(f"{prefix}_{part}") for part in ("size", "stride", "storage_offset")}
        result = type.with_shape(list(map(_size, window["size"]))), base.strides and base.strides.hidden()
        return tensors.call(AS_STRIDED, {"self": base, **window}, [result])[0]
    return base


def _size(number: Any) -> Size:
    return number.value.type.expr if isinstance(number, Variable) else number  # type: ignore[union-attr,return-value]
