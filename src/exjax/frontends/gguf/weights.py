"""A parameter of the model, made of the file's tensors with their integers untouched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from exjax._support.deferred import Deferred, Joined
from exjax.frontends.gguf.formats import FLOATS, Quantized, Tensor

# Undoes what llama.cpp did to a tensor. It gives back the very array if that was nothing.
Converter = Callable[[np.ndarray], np.ndarray]


class Moves(NamedTuple):
    """A converter that only moves a matrix's elements: it takes these rows and columns, and may then transpose."""

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    transposes: bool = False


@dataclass(frozen=True, eq=False)
class Weight:
    """The `parts` have one row after another, for each expert of a stack. Their rows are in the model's order."""

    parts: Sequence[Tensor]
    moves: Moves

    @classmethod
    def of(cls, tensors: Sequence[Tensor], moves: Moves) -> "Weight":
        if len(tensors) > 1 and len({tensor.type for tensor in tensors}) == 1:
            tensors = [Tensor(tensors[0].type, _joined([tensor.data for tensor in tensors]))]
        if (rows := moves.rows) is not None:
            ((type, data),) = ((tensor.type, tensor.data) for tensor in tensors)
            tensors = [Tensor(type, Deferred(data.shape, data.dtype, lambda a, b: data[rows[a:b]], [data]))]
        return cls(tensors, moves)

    @cached_property
    def quantized(self) -> list[Quantized]:
        """Each part's integers, or none at all unless every part has some. The columns are in the file's order."""
        is_quantized = all(part.type not in FLOATS and len(part.shape) > 1 for part in self.parts)
        return [part.quantized() for part in self.parts] if is_quantized else []

    def floats(self) -> Any:
        whole, columns = _joined([part.floats() for part in self.parts]), self.moves.columns
        ordered = whole
        if columns is not None:
            ordered = Deferred(whole.shape, whole.dtype, lambda a, b: whole[a:b][:, columns], [whole])
        if self.moves.transposes:
            return Deferred(whole.shape[::-1], whole.dtype, lambda a, b: np.asarray(ordered).T[a:b].copy(), [whole])
        return ordered


def _joined(stacks: Sequence[Any]) -> Any:
    if len(stacks) == 1:
        return stacks[0]
    dtype = stacks[0].dtype if len({stack.dtype for stack in stacks}) == 1 else np.dtype(np.float32)
    return Joined(stacks, 1, dtype)


def moves_of(convert: Converter, shape: tuple[int, ...]) -> Moves | None:
    """What a converter does, as seen on the numbers of a matrix's rows and columns. `None` if it does more."""
    with np.errstate(all="ignore"):
        zeros = np.broadcast_to(np.float32(0), shape)
        if convert(zeros) is zeros:
            return Moves()
        if len(shape) != 2:
            return None
        by_row, by_column = (convert(np.broadcast_to(i, shape)) for i in np.indices(shape, np.float32, sparse=True))
    for transposes in (False, True):
        row_of, column_of = (by_row.T, by_column.T) if transposes else (by_row, by_column)
        if row_of.shape == shape and (row_of == row_of[:, :1]).all() and (column_of == column_of[:1]).all():
            orders = row_of[:, 0], column_of[0]
            if all(np.array_equal(np.sort(order), np.arange(len(order))) for order in orders):
                return Moves(_unless_sorted(orders[0]), _unless_sorted(orders[1]), transposes)
    return None


def _unless_sorted(order: np.ndarray) -> np.ndarray | None:
    return order.astype(np.int32) if (np.diff(order) < 0).any() else None
