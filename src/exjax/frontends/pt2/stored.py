"""Tensors whose values stay in an array, mapped or deferred, and are read only while an op needs them.

A model with such weights runs and exports as any other. Taking a view of one, casting it, and joining several read
nothing, and so transformers' conversions of a checkpoint cost neither time nor memory.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exjax._support.deferred import Deferred, Joined, as_type
from exjax._support.mapped import MappedFile, files_of
from exjax._support.weights import owned
from exjax.frontends import torch_private
from exjax.frontends.pt2.streaming import in_blocks
from exjax_ir.arrays import can_store, to_dtype, to_numpy

aten = torch.ops.aten


class RepeatedRows(Deferred):
    """`distinct[choices]`. A product with it costs only the distinct rows."""

    distinct: np.ndarray
    choices: np.ndarray

    def __init__(self, distinct: np.ndarray, choices: np.ndarray) -> None:
        shape = (*choices.shape, distinct.shape[1])
        super().__init__(shape, distinct.dtype, lambda start, stop: distinct[choices[start:stop]])
        vars(self).update(distinct=distinct, choices=choices)


class _Storage:
    """What a tensor shares with its views. Their strides and offsets count the array's items, row by row."""

    def __init__(self, array: Any) -> None:
        self.array = array if array.ndim else array.reshape(1)

    @cached_property
    def files(self) -> set[MappedFile]:
        return files_of(self.array)

    def layout(self, shape: Sequence[int], strides: Sequence[int], offset: Any) -> Tensor:
        """A tensor without values, on which torch works out what a view's strides are."""
        return torch.empty(self.array.size, device="meta").as_strided(shape, strides, offset)


class StoredTensor(Tensor):
    """Made by `stored`. A float32 one may have its array in a half type. A write goes to a copy of the array."""

    _storage: _Storage

    @staticmethod
    def __new__(cls: type[StoredTensor], storage: _Storage, layout: Tensor, dtype: torch.dtype) -> StoredTensor:
        place = {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
        self = torch_private.make_wrapper_subclass(cls, layout.shape, dtype=dtype, device="cpu", **place)
        self._storage = storage
        return self

    @property
    def array(self) -> Any:
        """The values, still unread: a view of the array where one will do, and otherwise a `Deferred`."""
        whole, shape, strides, offset = (
            self._storage.array,
            tuple(self.shape),
            self.stride(),
            int(self.storage_offset()),
        )
        if shape == whole.shape and self.is_contiguous():
            return whole
        if not shape or (isinstance(whole, np.ndarray) and whole.flags.c_contiguous):
            return _window(whole, shape, strides, offset)

        def rows(start: int, stop: int) -> np.ndarray:
            return _window(whole, (stop - start, *shape[1:]), strides, offset + start * strides[0])

        return Deferred(shape, whole.dtype, rows, [whole])

    @property
    def least_read(self) -> int:
        """The items in a row of the array, such as a whole expert's. To read fewer of a `Deferred` costs as much."""
        return math.prod(self._storage.array.shape[1:])

    def repeated_rows(self) -> tuple[Tensor, Tensor] | None:
        """The distinct rows and the choice for each row, if this is a matrix of whole rows of `RepeatedRows`."""
        array, (first, rest) = self._storage.array, divmod(int(self.storage_offset()), self.shape[-1])
        has_whole_rows = self.shape[1:] == array.shape[-1:] and self.is_contiguous() and not rest
        if not isinstance(array, RepeatedRows) or not has_whole_rows:
            return None
        choices = array.choices.reshape(-1)[first : first + len(self)]
        return _as_tensor(array.distinct), torch.from_numpy(choices).long()

    def peek(self) -> Tensor:
        """The values in the array's own type. They may lie in a file, so do not write to them, and call `release`."""
        for file in self._storage.files:
            file.check()
        window = _window(self._storage.array, self.shape, self.stride(), int(self.storage_offset()))
        return _as_tensor(np.require(window, requirements="A"))

    def release(self) -> None:
        for file in self._storage.files:
            file.release()

    def read(self) -> Tensor:
        """As an ordinary tensor."""
        values = self.peek().to(self.dtype, copy=True)
        self.release()
        return values

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch_private.op_schema(op).is_mutable:
            return _write(op, args, kwargs)
        if op in _UNREAD:
            result = _UNREAD[op](*args, **kwargs)
        elif op.is_view or op is torch_private.unsafe_view:
            result = _view(op, *args, **kwargs)
        else:
            result = in_blocks(op, args, kwargs, StoredTensor)
        if result is not None:
            return result
        args, kwargs = torch_private.tree_map_only(StoredTensor, StoredTensor.read, (args, kwargs))
        return op(*args, **kwargs)

    # What follows does not pass through torch's dispatcher.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.dtype != self.dtype or not torch.equal(self, values):
            new = stored(values.array if isinstance(values, StoredTensor) else to_numpy(values), values.dtype)
            Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            self._storage = new._storage

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.read().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = stored(self.array, self.dtype)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<stored {to_dtype(self.dtype).name}{list(self.shape)}>"


def stored(array: Any, dtype: torch.dtype | None = None) -> StoredTensor:
    """A tensor of a NumPy array or a `Deferred`, by default in the array's type."""
    dtype = dtype or _torch_dtype(array.dtype)
    return StoredTensor(_Storage(_for_type(array, dtype)), torch.empty(array.shape, device="meta"), dtype)


def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _for_type(array: Any, dtype: torch.dtype) -> Any:
    return array if can_store(array.dtype, to_dtype(dtype)) else as_type(array, to_dtype(dtype))


def _window(array: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> np.ndarray:
    """What `as_strided` gives, from only the rows of the array that it reaches."""
    if 0 in shape:
        return np.empty(shape, array.dtype)
    width, last = array.size // len(array), offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    data = np.ascontiguousarray(array[offset // width : last // width + 1]).reshape(-1).view(np.uint8)
    size = array.dtype.itemsize
    return np.ndarray(shape, array.dtype, data, offset % width * size, [stride * size for stride in strides])


def _as_tensor(array: np.ndarray) -> Tensor:
    """torch takes no bfloat16 from NumPy, but it takes the bits. It would warn that a mapped array is read-only."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype))


def _view(op: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
    if op is aten.view.dtype or op in (aten.view_as_complex.default, aten.view_as_real.default):
        return None
    layouts = op(base._storage.layout(base.shape, base.stride(), base.storage_offset()), *args, **kwargs)
    return torch_private.tree_map(lambda layout: StoredTensor(base._storage, layout, base.dtype), layouts)


def _cast(x: Any, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Tensor | None:
    """The result has the strides of `x`, as torch's has unless they leave gaps or overlap."""
    dtype, layout = dtype or x.dtype, x._storage.layout(x.shape, x.stride(), x.storage_offset())
    is_dense = layout.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
    keeps_strides = is_dense and options.get("memory_format") in (None, torch.preserve_format)
    if not keeps_strides or not dtype.is_floating_point or device not in (None, x.device):
        return None
    return StoredTensor(_Storage(_for_type(x._storage.array, dtype)), layout, dtype)


def _clone(x: Any, memory_format: Any = None) -> Tensor | None:
    return stored(x.array, x.dtype) if memory_format == torch.contiguous_format else None


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    first = tensors[0]
    dim %= max(first.ndim, 1)
    kinds = {(type(x), x.dtype, x.ndim, x.shape[:dim], x.shape[dim + 1 :]) for x in tensors}
    if len(kinds) > 1 or not all(x.numel() for x in tensors):
        return None
    parts = [x.array for x in tensors]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else to_dtype(first.dtype)
    return stored(Joined(parts, dim, dtype), first.dtype)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return _concatenate([x.unsqueeze(dim) for x in tensors], dim)


# Each gives `None` where the values must be read after all.
_UNREAD: dict[Any, Callable[..., Tensor | None]] = {
    torch_private.to_copy: _cast,
    aten.clone.default: _clone,
    aten.cat.default: _concatenate,
    aten.stack.default: _stack,
}


def _write(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Whatever was made of the array before, such as a cast, keeps the old values."""
    arguments = torch_private.op_schema(op).arguments
    given = dict(zip((argument.name for argument in arguments), args)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    targets = {id(x): x for x in torch_private.tree_leaves(written) if isinstance(x, StoredTensor)}
    if targets and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} would give a weight of the checkpoint another shape in place")
    for x in targets.values():
        x._storage.array = owned(x._storage.array, to_dtype(x.dtype))
    args, kwargs = torch_private.tree_map_only(
        StoredTensor, lambda x: x.peek() if id(x) in targets else x.read(), (args, kwargs)
    )
    return op(*args, **kwargs)
