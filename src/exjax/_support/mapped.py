"""Weights that are mapped from a file, which is checked before they are read."""

from __future__ import annotations

import mmap
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from exjax_ir.errors import FormatError
from exjax_ir.program import Program

_CHUNK_BYTES = 2**23


class MappedFile(mmap.mmap):
    """A file mapped for reading, which can tell whether it has been written since, and whether it is damaged."""

    path: Path
    # The CRC-32 that a range of bytes should have, and what it holds.
    unchecked: dict[tuple[int, int], tuple[int, str]]
    _descriptor: int
    _stamp: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> MappedFile:
        try:
            with path.open("rb") as file:
                mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
                mapped.path, mapped._descriptor = path, os.dup(file.fileno())
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise FormatError(f"{path} is empty; export or download it again") from error
        weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped._stamp, mapped.unchecked = mapped._current_stamp(), {}
        return mapped

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def identity(self) -> tuple[int, ...] | None:
        """What every change to the file changes; `None` while its clock may not have moved on since the last one."""
        status = os.fstat(self._descriptor)
        tick = 5 * 10**7 if status.st_ctime_ns % 10**9 else 2 * 10**9
        if time.time_ns() < status.st_ctime_ns + tick or os.name != "posix":  # elsewhere, ctime is when it was made
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def reader(self) -> BinaryIO:
        """This very file, whatever has become of its path."""
        return open(self._descriptor, "rb", closefd=False)

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise FormatError(f"{self.path} has been overwritten since it was loaded; load it again")

    def check(self) -> None:
        self.check_unchanged()
        for (start, end), (expected, what) in tuple(self.unchecked.items()):
            if self._crc32(start, end) != expected:
                raise FormatError(
                    f"{self.path}: {what} is damaged: it does not match its checksum; copy or export the file again"
                )
        self.unchecked = {}

    def _crc32(self, start: int, end: int) -> int:
        crc32 = 0
        for at in range(start, end, _CHUNK_BYTES):
            crc32 = zlib.crc32(memoryview(self)[at : min(at + _CHUNK_BYTES, end)], crc32)
            self.release()
        return crc32

    def release(self) -> None:
        """Drop the pages read so far from this process's memory; they come back if read again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)


def file_of(array: Any) -> MappedFile | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, MappedFile) else None


def expect_checksum(data: np.ndarray, crc32: int, what: str) -> None:
    """Bytes in a file are checked when its weights are first read, and any others now."""
    if (file := file_of(data)) is not None:
        start = data.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
        file.unchecked[start, start + data.size] = crc32, what
    elif zlib.crc32(data.data) != crc32:
        raise FormatError(f"{what} is damaged: it does not match its checksum")


class MappedProgram(Program):
    """Checks its files whenever its weights are asked for: reading one that has been cut short kills the process."""

    files: set[MappedFile]
    unchecked_weights: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, program: Program) -> Program:
        first, *others = (cls(*_fields(method)) for method in (program, *program.methods.values()))
        vars(first)["methods"] = {other.name: other for other in others}
        return first

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        vars(self).pop("origin", None)  # whoever has the weights can change them
        for file in self.files:
            file.check()
        return self.unchecked_weights

    @weights.setter
    def weights(self, weights: Mapping[str, np.ndarray]) -> None:
        vars(self).update(unchecked_weights=weights, files={*filter(None, map(file_of, weights.values()))})

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, _fields(self)


class UnreadProgram(MappedProgram):
    """Stands for a file that the cache knows to be sound. It is read when first looked at: in a cached start, never."""

    _reading = threading.RLock()

    @classmethod
    def reading(cls, read: Callable[[], Program]) -> Program:
        program = object.__new__(cls)
        vars(program)["read"] = read
        return program

    def __getattribute__(self, name: str) -> Any:
        if name not in ("__dict__", "__class__"):
            with UnreadProgram._reading:
                if read := vars(self).get("read"):
                    vars(self).update(vars(read()), read=None)
                    object.__setattr__(self, "__class__", MappedProgram)
        return object.__getattribute__(self, name)


def set_origin(program: Program, origin: str | None) -> Program:
    vars(program)["origin"] = origin
    return program


def origin_of(program: Program) -> str | None:
    """The name of the cache's note on the files that `load` read, if this is still just what it read."""
    return vars(program).get("origin")


def _fields(program: Program) -> tuple[Any, ...]:
    return tuple(getattr(program, field.name) for field in fields(program))
