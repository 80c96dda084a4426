"""The cache's files. Each is whole or absent, checked before it is used, and private to its user.

A file has a checksum of its name and of all that follows, the length of a JSON header, the header, and blobs of bytes,
each aligned so that XLA can use it where it is mapped.
"""

from __future__ import annotations

import contextlib
import functools
import json
import mmap
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from exjax._support.atomic import remove_abandoned, replacing
from exjax_ir.errors import InputError

LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "EXJAX_CACHE_GB", 20
PROGRAM, CODE, NOTE = ".program", ".code", ".note"
_MOST_FILES = 8192
_CHECKSUM, _PREFIX, _ALIGNMENT = 16, 24, 64
_CHUNK_BYTES = 2**20  # which is written while it is still in the processor's cache


def cache_directory(folder: str | PathLike[str] | None = None) -> Path:
    """`folder`, or else the default one. Raises `OSError` if it lies in a home folder that this user does not have."""
    default = os.environ.get("EXJAX_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "exjax")
    path = Path(folder or default)
    try:
        return path.expanduser().absolute()
    except RuntimeError as error:
        raise OSError(f"there is no home folder for {path}; set EXJAX_CACHE_DIR to a folder for the cache") from error


def size_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    with contextlib.suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e9)) >= 0:
            return limit
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 20 or 0.5, not {text!r}")


def digest(*parts: Any) -> str:
    """Of parts whose `repr` tells all."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@functools.cache
def own_version() -> str:
    """A digest of exjax's source, which tells apart two checkouts of one release too."""
    import exjax_ir
    import exjax_kernels

    hasher = xxhash.xxh3_128()
    for package in (str(Path(__file__).parent.parent), *exjax_ir.__path__, *exjax_kernels.__path__):
        for folder, _, names in sorted(os.walk(package)):
            for name in sorted(name for name in names if name.endswith((".py", ".txt"))):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    hasher.update(file.read())
    return hasher.hexdigest()


class Record(NamedTuple):
    header: Any
    blobs: list[np.ndarray]
    checksum: str


class Store:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / "programs"

    def read(self, name: str, trusted: bool = False) -> Record | None:
        """`None` if the file is absent, damaged or open to others. The blobs are views of its mapping."""
        try:
            with (self.folder / name).open("rb") as file:
                if not _is_private(status := os.fstat(file.fileno())):
                    return None
                content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except (OSError, ValueError):  # the latter for an empty file
            return None
        checksum = content[:_CHECKSUM].tobytes()
        if not trusted:
            (hasher := xxhash.xxh3_128(name.encode())).update(content[_CHECKSUM:].data)
            if hasher.digest() != checksum:
                return None
        end = _PREFIX + int.from_bytes(content[_CHECKSUM:_PREFIX].tobytes(), "little")
        try:
            header, sizes = json.loads(content[_PREFIX:end].tobytes())
        except ValueError:
            if trusted:  # wrongly so, since the file is damaged
                return None
            raise
        blobs = []
        for size in sizes:
            start = end + -end % _ALIGNMENT
            blobs.append(content[start : (end := start + size)])
        if not trusted:
            with contextlib.suppress(OSError):  # a file system may not note reads by itself
                os.utime(self.folder / name, ns=(time.time_ns(), status.st_mtime_ns))
        return Record(header, blobs, checksum.hex())

    def write(
        self, name: str, header: Any, blobs: Sequence[np.ndarray] = (), confirm: Callable[[], None] = lambda: None
    ) -> None:
        """Raises `OSError` if it cannot be written. The files that have been unused for longest make room.

        `confirm` is called once all is written. If it raises, nobody ever sees the file.
        """
        text = json.dumps([header, [blob.size for blob in blobs]], separators=(",", ":")).encode()
        size, limit = _PREFIX + len(text) + sum(blob.size + _ALIGNMENT for blob in blobs), size_limit()
        if size > limit:
            raise OSError(f"it takes {size / 1e9:.3g} GB, and {LIMIT_VARIABLE} allows {limit / 1e9:g}")
        self._make_folder()
        self._shrink(limit - size)
        try:
            # The checksum catches what a crash leaves, so there is no need to wait for the disk.
            with replacing(self.folder / name, durable=False, mode=0o600) as file:
                _write(file, name, text, blobs)
                confirm()
        except InputError as error:
            raise OSError(error.args[0]) from error

    def files(self) -> dict[Path, os.stat_result]:
        """The most recently used first."""
        found = {}
        for path in (path for path in self.folder.glob("*") if path.suffix in (PROGRAM, CODE, NOTE)):
            with contextlib.suppress(OSError):  # another process may remove it
                found[path] = path.lstat()
        return dict(sorted(found.items(), key=lambda item: -item[1].st_atime_ns))

    def clear(self) -> None:
        """Processes that have a file mapped go on using it, and those that are writing one finish it."""
        for path in self.files():
            path.unlink(missing_ok=True)
        remove_abandoned(self.folder)

    def _make_folder(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        status = self.folder.stat()
        if os.name == "posix" and status.st_uid != os.geteuid():
            raise OSError(f"{self.folder} belongs to another user")
        if status.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _shrink(self, room: int) -> None:
        for number, (path, status) in enumerate(self.files().items(), 1):
            room -= status.st_size
            if room < 0 or number >= _MOST_FILES:
                with contextlib.suppress(OSError):
                    path.unlink()


def _is_private(status: os.stat_result) -> bool:
    is_ours = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    return is_ours and stat.S_ISREG(status.st_mode)


def _write(file: BinaryIO, name: str, text: bytes, blobs: Sequence[np.ndarray]) -> None:
    def pieces() -> Iterator[Any]:
        yield len(text).to_bytes(_PREFIX - _CHECKSUM, "little") + text
        for blob in blobs:
            yield bytes(-file.tell() % _ALIGNMENT)
            yield from (blob[start : start + _CHUNK_BYTES].data for start in range(0, blob.size, _CHUNK_BYTES))

    hasher = xxhash.xxh3_128(name.encode())
    file.write(bytes(_CHECKSUM))
    for piece in pieces():
        hasher.update(piece)
        file.write(piece)
    file.seek(0)
    file.write(hasher.digest())
