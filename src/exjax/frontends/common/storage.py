"""The ops that see a tensor's memory, and not only its elements."""

import math
from collections.abc import Mapping
from typing import Any

from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable, Variables
from exjax_ir.errors import UnsupportedError
from exjax_ir.types import TensorType

AS_STRIDED = "aten.as_strided.default"
READS_STRIDES = ("aten.sym_stride.int", "aten.sym_is_contiguous.default", "aten.sym_storage_offset.default")
READS_STORAGE = (AS_STRIDED, "aten.as_strided_copy.default", "aten.as_strided_scatter.default")
RESIZES = ("aten.resize_.default", "aten.resize_as_.default")


def memory_order(owner: Variable, op: str) -> tuple[int, ...]:
    """The dims of a tensor that fills its memory, from the outermost in."""
    order = owner.strides.storage_order() if owner.strides and owner.strides.offset == 0 else None
    if order is None:
        raise _not_dense(op)
    return order


def as_memory(tensors: Variables, owner: Variable, order: tuple[int, ...]) -> Variable:
    """A view of all of `owner` whose elements come as they do in memory, where its dims have this order."""
    owner.root.layout_readers.add(AS_STRIDED)
    type = owner.value.tensor
    return tensors.view(owner, "aten.permute.default", type.with_shape([type.shape[d] for d in order]), dims=order)


def addressed(tensors: Variables, source: Variable, op: str, offset: Any = None) -> tuple[Variable, Any]:
    """The memory behind `source`, and `offset`, which by default is where `source` starts."""
    if source.owner.value.tensor.dtype != source.value.tensor.dtype or source.is_lazy:
        raise UnsupportedError(
            f"{op} on a conjugate, or a view of another dtype, is not supported; call .clone() first"
        )
    if offset is None and (offset := source.strides and source.strides.offset) is None:
        raise _not_dense(op)
    return as_memory(tensors, source.owner, memory_order(source.owner, op)), offset


def resized(
    tensors: Variables, source: Variable, type: TensorType, strides: Strides | None, op: str
) -> Variable | None:
    """`source` with other sizes, from where it starts; `None` if its memory is not known to be large enough."""
    old, room = source.value.tensor, source.owner.value.tensor
    if old.shape == type.shape and (not strides or not source.strides or strides.runs() == source.strides.runs()):
        return source
    if not (strides and type.is_static and room.is_static) or 0 in room.shape:
        return None
    memory, offset = addressed(tensors, source, op)
    if offset + math.prod(type.shape) > math.prod(room.shape):
        return None
    window = {"size": type.shape, "stride": strides.strides, "storage_offset": offset}
    return tensors.view(memory, AS_STRIDED, type, strides, **window)


def outgrown(tensors: Variables, source: Variable, strides: Strides | None, op: str) -> Variable:
    """The elements that `source` keeps when it is resized past that: those from its start, as memory has them."""
    room = source.owner.value.tensor
    if 0 in room.shape:
        return source
    is_whole = source is source.owner and source.strides and source.strides.is_contiguous()
    if not (strides and strides.is_contiguous() and (is_whole or room.is_static)):
        raise UnsupportedError(f"{op} of a view, or to another memory format, is not supported here; use a new tensor")
    if is_whole:
        return source
    memory, offset = addressed(tensors, source, op)
    rest = (math.prod(room.shape) - offset,)
    return tensors.view(memory, AS_STRIDED, room.with_shape(rest), size=rest, stride=(1,), storage_offset=offset)


def require_plain_memory(op: str, args: Mapping[str, Any]) -> None:
    strides = args["self"].strides
    if op == "aten.sym_storage_offset.default":
        if not strides or strides.offset != 0:
            raise UnsupportedError(
                f"{op} asks where a view starts in memory, which depends on data; call .clone() first"
            )
    elif not strides or not strides.is_contiguous() or "channels" in str(args.get("memory_format")):
        raise UnsupportedError(f"{op} asks about memory that is not known to be contiguous; call .contiguous() first")


def _not_dense(op: str) -> UnsupportedError:
    return UnsupportedError(f"{op} reads memory that is not part of a dense tensor; call .clone() first")
