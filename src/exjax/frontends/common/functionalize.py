"""Turning ops that write to tensors, or return views of them, into functional ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax.frontends.common import sharing, storage
from exjax.frontends.common.overwriting import written_elements
from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable, Variables, variables_in
from exjax.frontends.common.views import View
from exjax.lowering.casts import add_stored
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Value
from exjax_ir.op_def import find_schema, op_def
from exjax_ir.schema import Schema, functional_schema
from exjax_ir.traits import Trait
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


class Functionalizer(Variables):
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
        if schema.written and op_def(op).has(Trait.FOR_EACH) and not isinstance(args.get("scalars"), Variable):
            for index in range(len(args["self"])):  # in turn, since the items may overlap
                items = {key: arg[index : index + 1] if isinstance(arg, tuple) else arg for key, arg in args.items()}
                self._call_writing(schema, items, (), "")
            return []
        if schema.written:
            return self._call_writing(schema, args, results, name)
        if op in storage.READS_STRIDES and any(isinstance(type, ScalarType) for type, _ in results):
            storage.require_plain_memory(op, args)
        if op in storage.READS_STORAGE:
            return self._call_on_storage(op, args, results, name)
        variables = self._add_with_views(op, args, results, name, cast)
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
        self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str, cast: bool = False
    ) -> list[Variable]:
        variables = self._add(op, args, results, name, cast)
        if (record := sharing.recorded().get(op)) is None:
            return variables
        types = tuple(type for type, _ in results)
        for key in record.operands:
            is_list = isinstance(args[key], tuple)
            others = {other: self.read(argument) for other, argument in args.items() if is_list or other != key}
            for index, result in enumerate(variables):
                paired = args[key][index : index + 1] if is_list and record.rule is not sharing.unknown else args[key]
                for base in variables_in(paired):
                    variables[index] = _related(self, record, args, base, result, View(op, key, others, types, index))
        return variables

    def _call_writing(
        self, schema: Schema, args: Mapping[str, Any], results: Sequence[Result], name: str
    ) -> list[Variable]:
        targets = variables_in([args[key] for key in schema.written])
        if schema.op in ("aten.requires_grad_.default", "aten.retain_grad.default"):
            return targets[: len(results)]
        if schema.op.startswith(("aten.set_.", "aten.set_data.")):
            if schema.op != "aten.set_.source_Tensor":
                raise UnsupportedError("this op gives a tensor other memory; use copy_(), or a new tensor")
            targets[0].successor = self.detach(args["source"])
            return [targets[0].successor]
        functional = functional_schema(schema) or schema
        inputs = {key: argument for key, argument in args.items() if key in functional.parameters}
        if functional.is_view:  # `t_` and its kin change the tensor's shape, not its data
            (targets[0].successor,) = variables = self.call(functional.op, inputs, results, name)
            return variables
        if schema.op in storage.RESIZES:
            return [self._resize(schema.op, functional.op, inputs, results[0], name)]
        if "dtype" in functional.parameters and inputs.get("dtype") is None:
            inputs["dtype"] = targets[0].value.tensor.dtype
        written: list[Result] = [(target.value.type, None) for target in targets]
        if schema.returns and schema.returns[0].is_written:
            is_out = schema.parameters[schema.written[0]].keyword_only
            # A copy converts by itself, which spares its kernel a trace.
            cast = functional.op != "aten.copy.default"
            mask = None if is_out else written_elements(self, functional.op, inputs, targets[0])
            variables = self._add(functional.op, inputs, results if is_out else written, name, cast)
            return [self._store(schema.op, target, new, mask) for target, new in zip(targets, variables, strict=True)]
        # The functional form returns the new values after the op's own results.
        own = results if schema.returns else []
        variables = self._add(functional.op, inputs, [*own, *written], name, cast=True)
        for target, new in zip(targets, variables[len(own) :]):
            self.write(target, new.value)
        return variables[: len(own)]

    def _store(self, op: str, target: Variable, new: Variable, mask: Value | None) -> Variable:
        """An out-variant first resizes its target."""
        if new.value.type != target.value.type:
            fitted = storage.resized(self, target, new.value.tensor, new.strides, op)
            target = fitted or _moved(target, new, op)
        self.write(target, new.value, mask)
        return target

    def _resize(self, op: str, functional: str, args: Mapping[str, Any], result: Result, name: str) -> Variable:
        source, (type, strides) = args["self"], result
        if fitted := storage.resized(self, source, type, strides, op):  # type: ignore[arg-type]
            return fitted
        kept = storage.outgrown(self, source, strides, op)
        return _moved(source, self._add(functional, {**args, "self": kept}, [result], name)[0], op)

    def _update_statistics(self, args: Mapping[str, Any], per_instance: bool) -> None:
        statistics = [args["running_mean"], args["running_var"]]
        inputs = {key: args[key] for key in ("input", "running_mean", "running_var")}
        inputs["momentum"] = args.get("momentum", args.get("exponential_average_factor"))
        results = [(variable.value.type, None) for variable in statistics]
        updated = self._add("exjax.running_statistics", {**inputs, "per_instance": per_instance}, results, "")
        for variable, new in zip(statistics, updated):
            self.write(variable, new.value)

    def _call_on_storage(
        self, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str
    ) -> list[Variable]:
        """`as_strided` addresses the memory behind its input, so its kernel gets the owner, in memory order."""
        if op != "aten.as_strided_scatter.default":
            memory, offset = storage.addressed(self, args["self"], op, args["storage_offset"])
            return self._add_with_views(op, {**args, "self": memory, "storage_offset": offset}, results, name)
        order = storage.memory_order(args["self"], op)
        memory = storage.as_memory(self, args["self"], order)
        args = {**args, "self": memory, "storage_offset": args["storage_offset"] or 0}
        (updated,) = self._add(op, args, [(memory.value.type, None)], "")
        back = tuple(order.index(dim) for dim in range(len(order)))
        return self._add("aten.permute.default", {"self": updated, "dims": back}, results, name)


def _related(
    tensors: Variables, record: sharing.Sharing, args: Mapping[str, Any], base: Variable, result: Variable, view: View
) -> Variable:
    """The variable of a result that may be a view of `base`."""
    if not result.strides:  # a number, or from a file whose ops all copy
        return result
    shares: bool | None = True
    if record.rule is not sharing.always:
        operand = base.strides and replace(base.strides, is_lazy=base.is_lazy)
        shares = record.rule(args, operand, result.strides) if operand else None
        if record.reads_strides:
            base.root.layout_readers.add(view.op)
        if shares is False and operand and (cases := record.exceptions(args, operand, result.strides)):
            return Variable(result.value, result.strides, base, replace(view, only_at=cases))
    if shares is None:
        result.may_share_with(base, view.op)
    if not shares:
        return result
    if record.returns_operand and result.value.type == base.value.type:
        tensors.originals[result.value] = tensors.originals.get(base.value, base.value)
        base.value = result.value
        return base
    return Variable(result.value, result.strides, base, view)


def _moved(old: Variable, new: Variable, op: str) -> Variable:
    """A tensor that may have outgrown its memory. The views of that memory move along, which we do not follow."""
    if 0 not in old.root.value.tensor.shape:
        new.may_share_with(old, op)
    return new
