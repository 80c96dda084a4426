"""Which ops return a view, and how a write through one reaches its base."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exjax.frontends.common.strides import Strides
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.schema import Schema
from exjax_ir.types import TensorType, Type

_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
# These return a view or a copy, whatever their schemas say.
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "type_as", "sum_to_size", *_DROPOUTS}
_UNMARKED_VIEWS = {"atleast_1d", "atleast_2d", "atleast_3d", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes"}
_UNMARKED_VIEWS |= {"broadcast_tensors", "meshgrid"}
_MAY_REPEAT = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "unfold", "as_strided"}
_CHANGE_VALUES = {"_neg_view", "conj", "_conj", "mH", "matrix_H", "adjoint"}
_RESHAPES = {"view", "view_as", "squeeze", "unsqueeze", "unflatten", "alias", "detach", "lift_fresh", "positive"}
_RESHAPES |= {"resolve_conj", "resolve_neg", "atleast_1d", "atleast_2d", "atleast_3d", *_MAY_COPY}
_SCATTERS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
    "aten.as_strided.default": "aten.as_strided_scatter.default",
}
_OWN_INVERSES = {"t", "transpose", "swapaxes", "swapdims", "mT", "mH", "adjoint", "numpy_T", "conj", "_conj"}
_INVERSES = {"view_as_real": "aten.view_as_complex.default", "view_as_complex": "aten.view_as_real.default"}
_POSITION = np.dtype("int64")


def _stem(op: str) -> str:
    return op.split(".")[1]


def is_view(schema: Schema, args: Mapping[str, Argument], same_dtype: bool, base: Strides, result: Strides) -> bool:
    """Whether the op's result shares memory with its first argument."""
    stem = _stem(schema.op)
    if stem not in _MAY_COPY:
        return schema.is_view or stem in _UNMARKED_VIEWS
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
    args: Mapping[str, Argument]
    types: tuple[Type, ...]
    index: int = 0

    @property
    def may_repeat(self) -> bool:
        """Whether one element of the base can appear several times."""
        return _stem(self.op) in _MAY_REPEAT

    def apply(self, builder: GraphBuilder, base: Value) -> Value:
        items = self.args.get(self.base_name)
        argument = base if items is None else (*items[: self.index], base, *items[self.index + 1 :])
        args = {**self.args, self.base_name: argument}
        return builder.add_node(self.op, args, self.types).outputs[self.index]

    def write_back(self, builder: GraphBuilder, base: Value, new: Value) -> Value:
        """The base, after this view of it has become `new`."""
        stem, type = _stem(self.op), base.tensor
        if self.op == "aten.view.dtype":
            return builder.add(self.op, type, self=new, dtype=type.dtype)
        if stem in ("detach", "data") and type.is_floating:
            return builder.add("exjax.write_detached", type, self=base, value=new)
        if stem in _RESHAPES:
            return new if new.type == type else builder.add("aten.reshape_as.default", type, self=new, other=base)
        if self.op in _SCATTERS:
            return builder.add(_SCATTERS[self.op], type, self=base, src=new, **self.args)
        if stem in _OWN_INVERSES or stem in _INVERSES:
            return builder.add(_INVERSES.get(stem, self.op), type, self=new, **self.args)
        if stem == "permute":
            dims = np.argsort([dim % type.rank for dim in self.args["dims"]])
            return builder.add(self.op, type, self=new, dims=tuple(dims.tolist()))
        if stem in ("real", "imag") and new.type != type:
            parts = {part: builder.add(f"aten.{part}.default", new.type, self=base) for part in ("real", "imag")}
            return builder.add("aten.complex.default", type, **parts | {stem: new})
        return write_by_position(builder, [self], base, new)


def write_by_position(builder: GraphBuilder, views: Sequence[View], base: Value, new: Value) -> Value:
    """Views that only pick elements, applied in turn to the positions in `base`, tell where those of `new` go."""
    index = builder.add("exjax.positions", TensorType(_POSITION, base.tensor.shape), self=base)
    for view in views:
        types = [type for type in view.types if isinstance(type, TensorType)]
        if types[view.index].dtype != base.tensor.dtype or _stem(view.op) in _CHANGE_VALUES:
            raise UnsupportedError(f"a write through {view.op} is not supported; clone the view first")
        types[view.index] = types[view.index].with_dtype(_POSITION)
        siblings = types if view.base_name in view.args else [type.with_dtype(_POSITION) for type in types]
        index = replace(view, types=tuple(siblings)).apply(builder, index)
    return builder.add("aten.put.default", base.tensor, self=base, index=index, source=new)
