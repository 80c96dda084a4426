"""Flatbuffer tables, read by field number."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

from exjax_ir.errors import FormatError

# Many fields can point to one vector, so a small file could take any time to read.
_ITEMS_PER_BYTE = 4


@dataclass
class _Buffer:
    data: np.ndarray
    view: memoryview
    budget: int

    def spend(self, items: int) -> None:
        self.budget -= items
        if self.budget < 0:
            raise FormatError("the file is damaged: its lists are longer than it is")


class Table:
    """An absent field reads as zero, as empty, or as `None`. A union takes two numbers: its kind, then its table."""

    def __init__(self, buffer: _Buffer, position: int) -> None:
        self._buffer = buffer
        self._table = flatbuffers.table.Table(buffer.view, position)

    @classmethod
    def root(cls, data: np.ndarray) -> Table:
        return cls(_Buffer(data, data.data, _ITEMS_PER_BYTE * data.size), struct.unpack_from("<I", data.data)[0])

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def number(self, field: int, code: str = "I") -> Any:
        """`code` is a format character of `struct`."""
        offset = self._offset(field)
        source, position = (self._buffer.view, self._table.Pos + offset) if offset else (bytes(8), 0)
        return struct.unpack_from(f"<{code}", source, position)[0]

    def numbers(self, first: int, count: int) -> list[int]:
        """Unsigned fields that follow each other."""
        return [self.number(field) for field in range(first, first + count)]

    def array(self, field: int, code: str = "B") -> np.ndarray:
        """A vector, in the file's own memory."""
        offset, dtype = self._offset(field), np.dtype(f"<{code}")
        start, length = (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        return cut(self._buffer.data, start, length * dtype.itemsize, "a list").view(dtype)

    def items(self, field: int, code: str = "I") -> tuple[Any, ...]:
        array = self.array(field, code)
        self._buffer.spend(array.size)
        return tuple(array.tolist())

    def text(self, field: int) -> str:
        return bytes(self.items(field, "B")).decode()

    def optional(self, field: int) -> Table | None:
        offset = self._offset(field)
        return Table(self._buffer, self._table.Indirect(self._table.Pos + offset)) if offset else None

    def table(self, field: int) -> Table:
        if (table := self.optional(field)) is None:
            raise FormatError("the file is damaged: a table is missing")
        return table

    def tables(self, field: int) -> list[Table]:
        distances = self.items(field)
        start = self._table.Vector(self._offset(field)) if distances else 0
        return [Table(self._buffer, start + 4 * index + distance) for index, distance in enumerate(distances)]

    def union(self) -> tuple[int, Table]:
        """The kind and the table of the union that this table starts with."""
        return self.number(0, "B"), self.table(1)


def cut(data: np.ndarray, start: int, size: int, what: str) -> np.ndarray:
    if start + size > data.size:
        raise FormatError(
            f"the file is truncated or damaged: {what} reaches outside its storage, to byte {start + size} of "
            f"{data.size}; copy or export it again"
        )
    return data[start : start + size]
