"""Keeping results that are costly to compute, such as quantized weights, out of memory."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from exjax._support.deferred import blocks
from exjax._support.mapped import MappedFile
from exjax._support.weights import ALIGNMENT, owned
from exjax_ir.errors import ExecutionError

_IN_MEMORY_BYTES = 2**28
# Each file takes two descriptors, so many arrays share one. What is not written to takes no space.
_FILE_BYTES = 2**30


class _Scratch(MappedFile):
    """A temporary file with no name, so nobody else can change it, and it is gone with its last array."""

    _file: IO[bytes]
    used: int

    @classmethod
    def of_size(cls, size: int) -> _Scratch:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(size)
        scratch = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        scratch._file, scratch.used, scratch.path = file, 0, Path("a temporary file")
        weakref.finalize(scratch, file.close)
        return scratch

    def append(self, array: Any) -> np.ndarray:
        """Writing through the file, and not its mapping, makes a full disk an error instead of a signal."""
        first = self.used
        self._file.seek(first)
        for _, block in blocks(array):
            self._file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        self._file.flush()
        self.used = first + array.nbytes + -array.nbytes % ALIGNMENT
        return np.frombuffer(self, np.uint8, array.nbytes, first).view(array.dtype).reshape(array.shape)

    def identity(self) -> None:
        return None

    def check(self) -> None:
        pass

    def check_unchanged(self) -> None:
        pass


class Spill:
    def __init__(self) -> None:
        self._room = _IN_MEMORY_BYTES
        self._scratch: _Scratch | None = None

    def keep(self, array: Any) -> np.ndarray:
        """A copy of any kind of weight: in memory at first, and mapped from a file once there is much to keep."""
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            return owned(array)
        try:
            if self._scratch is None or self._scratch.used + array.nbytes > len(self._scratch):
                self._scratch = _Scratch.of_size(max(array.nbytes, _FILE_BYTES))
            return self._scratch.append(array)
        except OSError as error:
            raise ExecutionError(
                f"cannot keep weights in a temporary file: {error.strerror or error}; "
                "make room, or set TMPDIR to a folder on another disk"
            ) from error
