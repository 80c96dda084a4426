"""Which ops return a view, and how a write through one reaches its base."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax.frontends.common.strides import Strides
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.op_def import op_def
from exjax_ir.schema import Schema
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type

_SCATTERS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
    "aten.as_strided.default": "aten.as_strided_scatter.default",
}
_INVERSES = {
    "aten.view_as_real.default": "aten.view_as_complex.default",
    "aten.view_as_complex.default": "aten.view_as_real.default",
}
_PARTS = {"aten.real.default": "real", "aten.imag.default": "imag"}
_POSITION = np.dtype("int64")


def is_view(schema: Schema, args: Mapping[str, Argument], same_dtype: bool, base: Strides, result: Strides) -> bool:
    """Whether the op's result shares memory with its first argument."""
    definition = op_def(schema.op)
    if not definition.has(Trait.MAY_COPY):
        return definition.has(Trait.VIEW)
    if args.get("copy") or (args.get("train") and args.get("p")) or not same_dtype:
        return False
    return base.runs() == result.runs()


@dataclass(frozen=True)
class View:
    """Result number `index` of `op`, applied to a base that goes by `base_name`, with the other arguments `args`.

    For an op that views each tensor of a list, `args` holds that list too, and the base is its item number `index`.
    """

    op: str
    base_name: str
    args: Mapping[str, Any]
    types: tuple[Type, ...]
    index: int = 0

    @property
    def may_repeat(self) -> bool:
        """Whether one element of the base can appear several times."""
        return op_def(self.op).has(Trait.REPEATS)

    def apply(self, builder: GraphBuilder, base: Value) -> Value:
        items = self.args.get(self.base_name)
        argument = (*items[: self.index], base, *items[self.index + 1 :]) if isinstance(items, tuple) else base
        args = {**self.args, self.base_name: argument}
        return builder.add_node(self.op, args, self.types).outputs[self.index]

    def write_back(self, builder: GraphBuilder, base: Value, new: Value) -> Value:
        """The base, after this view of it has become `new`."""
        has, type = op_def(self.op).has, base.tensor
        if self.op == "aten.view.dtype":
            return builder.add(self.op, type, self=new, dtype=type.dtype)
        if has(Trait.STOPS_GRADIENT) and type.is_floating:
            return builder.add("exjax.write_detached", type, self=base, value=new)
        if has(Trait.KEEPS_ORDER):
            return new if new.type == type else builder.add("aten.reshape_as.default", type, self=new, other=base)
        if self.op in _SCATTERS:
            return builder.add(_SCATTERS[self.op], type, self=base, src=new, **self.args)
        if has(Trait.OWN_INVERSE) or self.op in _INVERSES:
            return builder.add(_INVERSES.get(self.op, self.op), type, self=new, **self.args)
        if self.op == "aten.permute.default":
            dims = np.argsort([dim % type.rank for dim in self.args["dims"]])
            return builder.add(self.op, type, self=new, dims=tuple(dims.tolist()))
        if self.op in _PARTS and new.type != type:
            parts = {part: builder.add(op, new.type, self=base) for op, part in _PARTS.items()}
            return builder.add("aten.complex.default", type, **parts | {_PARTS[self.op]: new})
        return write_by_position(builder, [self], base, new)


def write_by_position(builder: GraphBuilder, views: Sequence[View], base: Value, new: Value) -> Value:
    """Views that only pick elements, applied in turn to the positions in `base`, tell where those of `new` go."""
    index = builder.add("exjax.positions", TensorType(_POSITION, base.tensor.shape), self=base)
    for view in views:
        types = [type for type in view.types if isinstance(type, TensorType)]
        if types[view.index].dtype != base.tensor.dtype or op_def(view.op).has(Trait.CHANGES_SIGN):
            raise UnsupportedError(f"a write through {view.op} is not supported; clone the view first")
        types[view.index] = types[view.index].with_dtype(_POSITION)
        siblings = types if view.base_name in view.args else [type.with_dtype(_POSITION) for type in types]
        index = replace(view, types=tuple(siblings)).apply(builder, index)
    return builder.add("aten.put.default", base.tensor, self=base, index=index, source=new)
