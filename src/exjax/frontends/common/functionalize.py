"""Turning PyTorch's mutable, aliasing tensors into the IR's immutable values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, overload

from exjax.frontends.common.strides import Strides
from exjax.frontends.common.views import View, is_view, write_by_position
from exjax.lowering.casts import add_stored
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.op_def import find_schema
from exjax_ir.schema import Schema, functional_schema
from exjax_ir.types import ScalarType, Type

Result = tuple[Type, Strides | None]

# These write their running statistics when the named argument is true, and their schemas do not say so.
_WRITES_STATISTICS = {
    "aten.batch_norm.default": "training",
    "aten.native_batch_norm.default": "training",
    "aten._batch_norm_impl_index.default": "training",
    "aten.cudnn_batch_norm.default": "training",
    "aten.miopen_batch_norm.default": "training",
    "aten.instance_norm.default": "use_input_stats",
}
_READS_STRIDES = ("aten.sym_stride.int", "aten.sym_is_contiguous.default", "aten.sym_storage_offset.default")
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


Operand: TypeAlias = "Variable | Argument | tuple[Operand, ...]"


class Functionalizer:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self._refreshed: list[tuple[Variable, Value, int]] = []

    @contextmanager
    def nested(self) -> Iterator[None]:
        """While the builder makes a nested graph. A view that is taken again in there is still stale afterwards."""
        outer, self._refreshed = self._refreshed, []
        yield
        for variable, value, version in reversed(self._refreshed):
            variable.value, variable.version = value, version
        self._refreshed = outer

    @overload
    def read(self, argument: Variable) -> Value: ...
    @overload
    def read(self, argument: Operand) -> Argument: ...
    def read(self, argument: Operand) -> Argument:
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
            self._refreshed.append((variable, variable.value, variable.version))
            variable.value = variable.view.apply(self.builder, variable.base.value)
            variable.version = variable.root.version
        return argument.value

    def write(self, variable: Variable, value: Value) -> None:
        self.read(variable)
        variable.root.version += 1
        chain, root = [], variable
        while root.base and root.view:
            chain.append((root.view, root.base.value))
            root = root.base
        # Written back step by step, one copy of a repeated element would compete with its stale twins.
        if depth := max((place for place, (view, _) in enumerate(chain) if view.may_repeat), default=0):
            value = write_by_position(self.builder, [view for view, _ in chain[depth::-1]], chain[depth][1], value)
            chain = chain[depth + 1 :]
        for view, base in chain:
            value = view.write_back(self.builder, base, value)
        root.value = value

    def view(self, base: Variable, op: str, type: Type, **args: Argument) -> Variable:
        """For a file that says outright what is a view; `call` tells that from the strides."""
        view = View(op, "self", args, (type,))
        return Variable(view.apply(self.builder, self.read(base)), None, base, view)

    def call(
        self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str = "", cast: bool = False
    ) -> list[Variable]:
        """Add what the op does to the graph. Returns a variable for each of its results.

        `cast`: the op itself may give other dtypes than those of `results`.
        """
        schema = find_schema(op)
        if schema is None:
            return self._add(op, args, results, name)
        args = schema.bind((), args)
        if schema.written:
            return self._call_writing(schema, args, results, name)
        if op in _READS_STRIDES and any(isinstance(type, ScalarType) for type, _ in results):
            _require_plain_memory(op, args)
        if op in _READS_STORAGE:
            return self._call_on_storage(schema, args, results, name)
        variables = self._add_with_views(schema, args, results, name, cast)
        if args.get(_WRITES_STATISTICS.get(op, "")) and args["running_mean"] is not None:
            self._update_statistics(args, per_instance=op == "aten.instance_norm.default")
        return variables

    def _add(
        self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str, cast: bool = False
    ) -> list[Variable]:
        call = op, {key: self.read(argument) for key, argument in args.items()}, [type for type, _ in results], name
        values = add_stored(self.builder, *call) if cast else self.builder.add_node(*call).outputs
        return [Variable(value, strides) for value, (_, strides) in zip(values, results)]

    def _add_with_views(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str, cast: bool = False
    ) -> list[Variable]:
        variables = self._add(schema.op, args, results, name, cast)
        base_name, first = next(iter(args.items()), ("", None))
        is_list, types = isinstance(first, tuple), tuple(type for type, _ in results)
        bases = first if isinstance(first, tuple) else (first,) * len(variables)
        for index, (result, base) in enumerate(zip(variables, bases)):
            if not (isinstance(base, Variable) and base.strides and result.strides):
                continue
            if is_view(
                schema, args, base.value.tensor.dtype == result.value.tensor.dtype, base.strides, result.strides
            ):
                others = {key: self.read(argument) for key, argument in args.items() if is_list or key != base_name}
                view = View(schema.op, base_name, others, types, index)
                variables[index] = Variable(result.value, result.strides, base, view)
        return variables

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
            # A copy converts by itself, which spares its kernel a trace.
            variables = self._add(functional.op, inputs, results, name, cast=functional.op != "aten.copy.default")
            for target, new in zip(targets, variables, strict=True):
                if new.value.type != target.value.type:  # resized, so it has new memory
                    return variables
                self.write(target, new.value)
            return targets
        # The functional form returns the new values after the op's own results.
        written = [(target.value.type, None) for target in targets]
        own = results if schema.returns else []
        variables = self._add(functional.op, inputs, [*own, *written], name, cast=True)
        for target, new in zip(targets, variables[len(own) :]):
            self.write(target, new.value)
        return variables[: len(own)]

    def _update_statistics(self, args: Mapping[str, Any], per_instance: bool) -> None:
        statistics = [args["running_mean"], args["running_var"]]
        inputs = {key: args[key] for key in ("input", "running_mean", "running_var")}
        inputs["momentum"] = args.get("momentum", args.get("exponential_average_factor"))
        results = [(variable.value.type, None) for variable in statistics]
        updated = self._add("exjax.running_statistics", {**inputs, "per_instance": per_instance}, results, "")
        for variable, new in zip(statistics, updated):
            self.write(variable, new.value)

    def _call_on_storage(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str
    ) -> list[Variable]:
        """`as_strided` addresses the memory behind its input, so its kernel gets the owner, in memory order."""
        scatter = schema.op == "aten.as_strided_scatter.default"
        source: Variable = args["self"]
        owner = source if scatter else source.root
        order = owner.strides.storage_order() if owner.strides else None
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


def _require_plain_memory(op: str, args: Mapping[str, Any]) -> None:
    strides = args["self"].strides
    if op == "aten.sym_storage_offset.default":
        if not strides or strides.offset != 0:
            raise UnsupportedError(
                f"{op} asks where a view starts in memory, which depends on data; call .clone() first"
            )
        return
    runs = strides and strides.runs()
    if runs is None or [stride for _, stride in runs] not in ([], [1]) or "channels" in str(args.get("memory_format")):
        raise UnsupportedError(f"{op} asks about memory that is not known to be contiguous; call .contiguous() first")


def _as_tuple(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)
