"""Weights that are mapped from a file, which is checked before they are read."""

from __future__ import annotations

import mmap
import os
import time
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from exjax_ir.errors import FormatError
from exjax_ir.program import Program

_CHUNK_BYTES = 2**23
_YEAR_2000 = 946_684_800
_LFS_POINTER = b"version https://git-lfs"


class MappedFile(mmap.mmap):
    """A file mapped for reading, which can tell whether it has been written since, and whether it is damaged."""

    path: Path
    # The CRC-32 that a range of bytes should have, and what it holds.
    checksums: dict[tuple[int, int], tuple[int, str]]
    # Whether every weight in the file has one.
    has_all_checksums = False
    # Whether they have been compared, in this process or in an earlier one that left a note in the cache.
    is_checked = False
    _descriptor: int
    _full_path: str
    # As of when the file was last known to hold what it held when it was opened.
    _status: os.stat_result
    _attributes: tuple[int, ...]

    @classmethod
    def open(cls, path: Path) -> MappedFile:
        try:
            with path.open("rb") as file:
                status, full_path = os.fstat(file.fileno()), os.path.realpath(path)
                mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
                mapped._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise FormatError(f"{path} is empty; export or download it again") from error
        weakref.finalize(mapped, os.close, mapped._descriptor)
        if mapped[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise FormatError(f"{path} is only a Git LFS pointer; fetch the file itself with `git lfs pull`")
        mapped.path, mapped._full_path, mapped.checksums = path, full_path, {}
        mapped._status, mapped._attributes = status, mapped._attributes_in(status)
        return mapped

    def identity(self) -> tuple[int, ...] | None:
        """What every change to the file changes; `None` where its clock cannot be relied on for that."""
        status = os.fstat(self._descriptor)
        tick = 5 * 10**7 if status.st_ctime_ns % 10**9 else 2 * 10**9
        is_too_recent = time.time_ns() < status.st_ctime_ns + tick
        # On Windows, ctime is when the file was made, and a reproducible image gives all its files a fixed, early one.
        has_real_ctime = os.name == "posix" and status.st_ctime > _YEAR_2000
        if is_too_recent or not has_real_ctime:
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def offset_of(self, array: np.ndarray) -> int:
        return array.ctypes.data - np.frombuffer(self, np.uint8).ctypes.data

    def reader(self) -> BinaryIO:
        """This very file, whatever has become of its path."""
        return open(self._descriptor, "rb", closefd=False)

    def check_unchanged(self) -> None:
        old, new = self._status, os.fstat(self._descriptor)
        is_same = (new.st_size, new.st_mtime_ns) == (old.st_size, old.st_mtime_ns)
        if is_same and new.st_ctime_ns != old.st_ctime_ns:
            # `cp -p` writes a file and keeps its mtime. But ctime also moves when a file is only renamed, unlinked or
            # given another mode, so checksums decide, and without them such a change must be there to explain it.
            attributes = self._attributes_in(new)
            is_explained = attributes != self._attributes
            is_same = (self.has_all_checksums or is_explained) and self._first_damaged() is None
            if is_same:
                self._status, self._attributes = new, attributes
        if not is_same:
            raise FormatError(f"{self.path} has been overwritten since it was loaded; load it again")

    def check(self) -> None:
        self.check_unchanged()
        if not self.is_checked and (what := self._first_damaged()) is not None:
            raise FormatError(
                f"{self.path}: {what} is damaged: it does not match its checksum; copy or export the file again"
            )
        self.is_checked = True

    def _attributes_in(self, status: os.stat_result) -> tuple[int, ...]:
        try:
            is_in_place = os.path.samestat(os.stat(self._full_path), status)
        except OSError:
            is_in_place = False
        return is_in_place, status.st_nlink, status.st_mode, status.st_uid, status.st_gid

    def _first_damaged(self) -> str | None:
        for (start, end), (expected, what) in self.checksums.items():
            if self._crc32(start, end) != expected:
                return what
        return None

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


def files_of(weight: Any) -> set[MappedFile]:
    """The file that an array lies in, if any, or those that a deferred weight reads."""
    if file := file_of(weight):
        return {file}
    return {file for source in getattr(weight, "sources", ()) for file in files_of(source)}


def expect_checksum(data: np.ndarray, crc32: int, what: str) -> None:
    """Bytes in a file are checked when its weights are first read, and any others now."""
    if (file := file_of(data)) is not None:
        start = file.offset_of(data)
        file.checksums[start, start + data.size] = crc32, what
    elif zlib.crc32(data.data) != crc32:
        raise FormatError(f"{what} is damaged: it does not match its checksum")


class MappedProgram(Program):
    """Checks its files whenever its weights are asked for: reading one that has been cut short kills the process."""

    files: set[MappedFile]
    unchecked_weights: Mapping[str, np.ndarray]

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        for file in self.files:
            file.check()
        return self.unchecked_weights

    @weights.setter
    def weights(self, weights: Mapping[str, np.ndarray]) -> None:
        vars(self).update(unchecked_weights=weights, files=set().union(*map(files_of, weights.values())))

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, tuple(getattr(self, field.name) for field in fields(self))


def checking_files(program: Program) -> Program:
    """A program that was just read from files, with each method as a `MappedProgram`."""
    return _as(MappedProgram, program)


def unchecked(program: Program) -> Program:
    """As a plain `Program`, for those who look only at where its weights lie, or check the files themselves."""
    return _as(Program, program)


def _as(cls: type[Program], program: Program) -> Program:
    others = {field.name: getattr(program, field.name) for field in fields(program) if field.name != "weights"}
    others["methods"] = {name: _as(cls, method) for name, method in program.methods.items()}
    return cls(weights=program.unchecked_weights if isinstance(program, MappedProgram) else program.weights, **others)
