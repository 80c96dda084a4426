"""Turning PyTorch's mutable, aliasing tensors into the IR's immutable values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exjax.frontends.strides import Strides
from exjax.frontends.views import View, is_view
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.schema import Schema, find_schema, functional_schema
from exjax_ir.types import Type

Result = tuple[Type, Strides | None]

# These write their running statistics when the named argument is true, and their schemas do not say so.
_WRITES_STATISTICS = {
    "aten.batch_norm.default": "training",
    "aten.native_batch_norm.default": "training",
    "aten._batch_norm_impl_index.default": "training",
    "aten.instance_norm.default": "use_input_stats",
}
_READS_STORAGE = ("aten.as_strided.default", "aten.as_strided_copy.default", "aten.as_strided_scatter.default")


@dataclass(eq=False)
class Variable:
    """A tensor as PyTorch sees it. A view's `value` is current while its `version` is that of its root."""

    value: Value
    strides: Strides | None = None
    base: Variable | None = None
    view: View | None = None
    version: int = 0
    root: Variable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.root = self.base.root if self.base else self
        self.version = self.root.version


class Functionalizer:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder

    def read(self, argument: Any) -> Argument:
        """The current value of every variable in `argument`; stale views are taken from their base again."""
        if isinstance(argument, tuple):
            return tuple(map(self.read, argument))
        if not isinstance(argument, Variable):
            return argument
        stale, current = [], argument
        while current.base and current.version != current.root.version:
            stale.append(current)
            current = current.base
        for variable in reversed(stale):
            assert variable.view and variable.base
            variable.value = variable.view.apply(self.builder, variable.base.value)
            variable.version = variable.root.version
        return argument.value

    def write(self, variable: Variable, value: Value) -> None:
        self.read(variable)
        variable.root.version += 1
        while variable.base and variable.view:
            value = variable.view.write_back(self.builder, variable.base.value, value)
            variable = variable.base
        variable.value = value

    def call(self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str = "") -> list[Variable]:
        """Add what the op does to the graph. Returns a variable for each of its results."""
        schema = find_schema(op)
        if schema is None:
            return self._add(op, args, results, name)
        args = schema.bind((), args)
        if schema.written:
            return self._call_writing(schema, args, results, name)
        if op in _READS_STORAGE:
            return self._call_on_storage(schema, args, results, name)
        variables = self._add_with_views(schema, args, results, name)
        if args.get(_WRITES_STATISTICS.get(op, "")) and args["running_mean"] is not None:
            self._update_statistics(args, per_instance="instance" in op)
        return variables

    def _add(self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str) -> list[Variable]:
        values = {key: self.read(argument) for key, argument in args.items()}
        node = self.builder.add_node(op, values, [type for type, _ in results], name)
        return [Variable(value, strides) for value, (_, strides) in zip(node.outputs, results)]

    def _add_with_views(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str = ""
    ) -> list[Variable]:
        variables = self._add(schema.op, args, results, name)
        base_name, base = next(iter(args.items()), ("", None))
        if not (isinstance(base, Variable) and base.strides and variables and variables[0].strides):
            return variables
        same_dtype = base.value.tensor.dtype == variables[0].value.tensor.dtype
        if not is_view(schema, args, same_dtype, base.strides, variables[0].strides):
            return variables
        others = {key: self.read(argument) for key, argument in args.items() if key != base_name}
        types = tuple(type for type, _ in results)
        return [
            Variable(variable.value, variable.strides, base, View(schema.op, base_name, others, types, index))
            for index, variable in enumerate(variables)
        ]

    def _call_writing(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str
    ) -> list[Variable]:
        targets = [item for key in schema.written for item in _as_tuple(args[key]) if item is not None]
        if schema.op in ("aten.requires_grad_.default", "aten.retain_grad.default"):
            return targets[: len(results)]
        functional = functional_schema(schema) or schema
        inputs = {key: argument for key, argument in args.items() if key in functional.parameters}
        if functional.is_view:  # `t_` and its kin change the tensor's shape, not its data
            return self.call(functional.op, inputs, results, name)
        if "dtype" in functional.parameters and inputs.get("dtype") is None:
            inputs["dtype"] = targets[0].value.tensor.dtype
        if schema.returns and schema.returns[0].is_written:
            for target, new in zip(targets, variables := self._add(functional.op, inputs, results, name), strict=True):
                if new.value.type != target.value.type:  # resized, so it has new memory
                    return variables
                self.write(target, new.value)
            return targets
        # The functional form returns the new values after the op's own results.
        written = [(target.value.type, None) for target in targets]
        own = results if schema.returns else []
        variables = self._add(functional.op, inputs, [*own, *written], name)
        for target, new in zip(targets, variables[len(own) :]):
            self.write(target, new.value)
        return variables[: len(own)]

    def _update_statistics(self, args: Mapping[str, Any], per_instance: bool) -> None:
        statistics = [args["running_mean"], args["running_var"]]
        inputs = {key: args[key] for key in ("input", "running_mean", "running_var", "momentum")}
        results = [(variable.value.type, None) for variable in statistics]
        updated = self._add("exjax.running_statistics", {**inputs, "per_instance": per_instance}, results, "")
        for variable, new in zip(statistics, updated):
            self.write(variable, new.value)

    def _call_on_storage(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str
    ) -> list[Variable]:
        """`as_strided` addresses the memory behind its input, so its kernel gets that memory's owner, in memory order."""
        scatter = "scatter" in schema.op
        source: Variable = args["self"]
        owner = source if scatter else source.root
        order = owner.strides and owner.strides.storage_order()
        offset = source.strides and source.strides.offset if args["storage_offset"] is None else args["storage_offset"]
        if order is None or offset is None or not owner.strides or owner.strides.offset != 0:
            raise UnsupportedError(f"{schema.op} reads memory that is not part of a dense tensor; call .clone() first")
        type = owner.value.tensor
        if type.dtype != source.value.tensor.dtype:
            raise UnsupportedError(f"{schema.op} on a view of another dtype is not supported; call .clone() first")
        permuted = type.with_shape([type.shape[dim] for dim in order])
        (memory,) = self.call("aten.permute.default", {"self": owner, "dims": order}, [(permuted, owner.strides)])
        args = {**args, "self": memory, "storage_offset": offset}
        if not scatter:
            return self._add_with_views(schema, args, results, name)
        (updated,) = self._add(schema.op, args, [(permuted, None)], "")
        back = tuple(order.index(dim) for dim in range(type.rank))
        return self._add("aten.permute.default", {"self": updated, "dims": back}, results, name)


def _as_tuple(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)
