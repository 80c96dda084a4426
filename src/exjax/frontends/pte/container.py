"""The outside of `.pte` and `.ptd` files: headers, segments, and the data that methods refer to."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from exjax.frontends.pte.tables import Table, cut
from exjax_ir.errors import FormatError, InputError
from exjax_ir.program import DEFAULT_METHOD

_NEWER = "which is newer than this exjax reads; upgrade exjax"


def is_pte(head: bytes) -> bool:
    """A `.pte` file, or a `.bpte` one, which bundles it with test cases."""
    return head[4:6] in (b"ET", b"BP") and head[6:8].isdigit()


def is_ptd(head: bytes) -> bool:
    return head[4:6] == b"FT" and head[6:8].isdigit()


def read_ptd(file: np.ndarray) -> dict[str, np.ndarray]:
    """The bytes of each weight, by name."""
    if not is_ptd(start := file[:24].tobytes()):
        raise FormatError(f"data= takes a .ptd file, but this one starts with {start!r}")
    head = cut(file, 0, 48, "the header").tobytes()
    index_start, index_size, base = struct.unpack_from("<QQQ", head, 16)
    cut(file, index_start, index_size, "the index")
    root = Table.root(file)
    if head[4:12] != b"FT01FH01" or root.number(0):
        raise FormatError(f"its format is {head[4:12]!r}, version {root.number(0)}, {_NEWER}")
    segments = _segments(file, base, root.tables(1))
    return {entry.text(0): segments[entry.number(1)] for entry in root.tables(2)}


def _segments(file: np.ndarray, base: int, tables: Sequence[Table]) -> list[np.ndarray]:
    extents = [(base + table.number(0, "Q"), table.number(1, "Q")) for table in tables]
    return [cut(file, start if size else 0, size, "a segment") for start, size in extents]


def _unbundled(file: np.ndarray) -> np.ndarray:
    if (identifier := file[4:8].tobytes()) != b"BP08":
        raise FormatError(
            f"it is a bundled program of the schema {identifier.decode()}, not BP08; load the .pte itself"
        )
    return Table.root(file).array(2)


class Container:
    """A `.pte` file, with the named data of the `.ptd` files that go with it."""

    def __init__(self, file: np.ndarray, external: dict[str, np.ndarray] | None = None) -> None:
        file = _unbundled(file) if file[4:6].tobytes() == b"BP" else file
        head = cut(file, 0, 32, "the header").tobytes()
        # A file without segments has no extended header.
        size, base = struct.unpack_from("<QQ", head, 16) if head[8:12] == b"eh00" else (file.size, 0)
        root = Table.root(cut(file, 0, size, "the program"))
        if head[4:8] != b"ET12" or root.number(0):
            raise FormatError(f"its schema is {head[4:8].decode()}, version {root.number(0)}, {_NEWER}")
        self.methods = {plan.text(0): plan for plan in root.tables(1)}
        self.size = file.size + sum(data.size for data in (external or {}).values())
        self._inline_constants, self._inline_blobs = root.tables(2), root.tables(3)
        self._segments = _segments(file, base, root.tables(4))
        self._constants, self._initial_values = root.optional(5), root.tables(6)
        self._has_external = external is not None
        self._named = {entry.text(0): self._segments[entry.number(1)] for entry in root.tables(7)} | (external or {})

    def choose(self, name: str | None) -> str:
        """By default `forward`, or the only method, or the only one that takes inputs."""
        if name is None:
            with_inputs = [key for key, plan in self.methods.items() if plan.array(3, "i").size]
            choices = with_inputs or list(self.methods)
            name = choices[0] if len(choices) == 1 and DEFAULT_METHOD not in self.methods else DEFAULT_METHOD
        if name not in self.methods:
            raise InputError(f"it has no method {name!r}; with method=, choose one of: {', '.join(self.methods)}")
        return name

    def named(self, key: str) -> np.ndarray:
        if key not in self._named:
            remedy = "; give all that were written with it" if self._has_external else '; pass data="weights.ptd"'
            place = "in none of the .ptd files given" if self._has_external else "kept in a separate .ptd file"
            raise FormatError(f"the weight {key!r} is {place}{remedy}")
        return self._named[key]

    def constant(self, index: int) -> np.ndarray:
        """The bytes from the start of a constant tensor on."""
        if self._inline_constants:
            return self._inline_constants[index].array(0)
        if self._constants is None:
            raise FormatError("the file is damaged: it has no constants")
        return self._subsegment(self._constants, index)

    def initial_value(self, group: int, index: int) -> np.ndarray:
        return self._subsegment(self._initial_values[group], index)

    def _subsegment(self, offsets: Table, index: int) -> np.ndarray:
        return self._segments[offsets.number(0)][int(offsets.array(1, "Q")[index]) :]

    def blob(self, reference: Table) -> np.ndarray:
        index = reference.number(1)
        return self._segments[index] if reference.number(0, "b") else self._inline_blobs[index].array(0)
