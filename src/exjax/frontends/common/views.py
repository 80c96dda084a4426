"""How a view is taken from its base, and how a write through it gets there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax.frontends.common.strides import Case
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type

DETACH = "aten.detach.default"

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


def is_differentiable(value: Value) -> bool:
    return isinstance(value.type, TensorType) and (value.type.is_floating or value.type.dtype.kind == "c")


def with_derivative_of(builder: GraphBuilder, old: Value, new: Value) -> Value:
    return builder.add("exjax.write_detached", old.type, self=old, value=new) if is_differentiable(old) else new


@dataclass(frozen=True)
class View:
    """Result number `index` of `op`, applied to a base that goes by `base_name`, with the other arguments `args`.

    For an op that views each tensor of a list, `args` holds that list too, and the base is its item number `index`.
    With `only_at`, it is a copy unless the base has one of those sets of sizes.
    """

    op: str
    base_name: str
    args: Mapping[str, Any]
    types: tuple[Type, ...]
    index: int = 0
    only_at: tuple[Case, ...] = ()

    @property
    def may_repeat(self) -> bool:
        """Whether one element of the base can appear several times."""
        return op_def(self.op).has(Trait.REPEATS)

    @property
    def stops_gradient(self) -> bool:
        return op_def(self.op).has(Trait.STOPS_GRADIENT)

    @property
    def holds_value(self) -> bool:
        """Whether it can have something that its base has not: other elements, or another derivative."""
        return bool(self.only_at) or self.stops_gradient

    @property
    def is_lazy(self) -> bool:
        """Whether PyTorch only marks the result as conjugated or negated."""
        type = self.types[self.index]
        is_complex = isinstance(type, TensorType) and type.dtype.kind == "c"
        return op_def(self.op).has(Trait.CHANGES_SIGN) and (is_complex or self.op == "aten._neg_view.default")

    def apply(self, builder: GraphBuilder, base: Value) -> Value:
        items = self.args.get(self.base_name)
        argument = (*items[: self.index], base, *items[self.index + 1 :]) if isinstance(items, tuple) else base
        args = {**self.args, self.base_name: argument}
        return builder.add_node(self.op, args, self.types).outputs[self.index]

    def take_again(self, builder: GraphBuilder, base: Value, own: Value | None) -> Value:
        """The view of a base that has been written. `own` is what it held, if that counts."""
        new = self.apply(builder, base)
        return new if own is None else self._seen(builder, base, own, new)

    def write_back(self, builder: GraphBuilder, base: Value, new: Value) -> Value:
        """The base, after this view of it has become `new`."""
        return self._seen(builder, base, base, self._scatter(builder, base, new))

    def _seen(self, builder: GraphBuilder, base: Value, old: Value, new: Value) -> Value:
        """What a tensor on one side of this view gets to see of a write on the other."""
        if self.only_at:
            return builder.add("exjax.if_sizes", old.type, self=base, cases=self.only_at, then=new, otherwise=old)
        return with_derivative_of(builder, old, new) if self.stops_gradient else new

    def _scatter(self, builder: GraphBuilder, base: Value, new: Value) -> Value:
        has, type = op_def(self.op).has, base.tensor
        if self.op == "aten.view.dtype":
            return builder.add(self.op, type, self=new, dtype=type.dtype)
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
        return _put(builder, [self], base, new)


def write_by_position(
    builder: GraphBuilder, chain: Sequence[tuple[View, Value]], new: Value, mask: Value | None
) -> Value:
    """The first base, after a write through these views, each of which is beside its own base.

    With a `mask`, only those elements of `new` are written.
    """
    base = chain[0][1]
    value = _put(builder, [view for view, _ in chain], base, new, mask)
    for view, own_base in chain:
        value = view._seen(builder, own_base, base, value)
    return value


def _put(builder: GraphBuilder, views: Sequence[View], base: Value, new: Value, mask: Value | None = None) -> Value:
    """Views that only pick elements, applied in turn to the positions in `base`, tell where those of `new` go."""
    index = builder.add("exjax.positions", TensorType(_POSITION, base.tensor.shape), self=base)
    for view in views:
        types = [type for type in view.types if isinstance(type, TensorType)]
        if types[view.index].dtype != base.tensor.dtype or view.is_lazy:
            raise UnsupportedError(f"a write through {view.op} is not supported; clone the view first")
        if op_def(view.op).has(Trait.CAST, Trait.COPY) and types[view.index].shape == index.tensor.shape:
            continue
        types[view.index] = types[view.index].with_dtype(_POSITION)
        siblings = types if view.base_name in view.args else [type.with_dtype(_POSITION) for type in types]
        index = replace(view, types=tuple(siblings)).apply(builder, index)
    if mask is not None:
        return builder.add("exjax.put_where", base.tensor, self=base, index=index, source=new, mask=mask)
    return builder.add("aten.put.default", base.tensor, self=base, index=index, source=new)
