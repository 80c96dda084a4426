"""Writing a file so that it is either wholly new or as it was."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from exjax_ir.errors import InputError

_PARTIAL = re.compile(r"\.exjax-[0-9a-f]{16}")
_ATTEMPTS = 10


@contextmanager
def replacing(path: str | PathLike[str], durable: bool = True, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what `path` links to, once the block has ended well.

    One that is not `durable` may be damaged if the machine stops. Without a `mode` it gets that of the old file.
    """
    with _writing(path) as target:
        remove_abandoned(target.parent)
        with _partial_file(target.parent, mode or 0o666) as partial:
            with partial.open("r+b") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if mode is None and target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)


def check_writable(path: str | PathLike[str]) -> None:
    """For a caller with long work to do before it writes."""
    with _writing(path) as target, _partial_file(target.parent, 0o600):
        pass


@contextmanager
def _writing(path: str | PathLike[str]) -> Iterator[Path]:
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        yield target
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed writers. One that is alive, even if paused, holds its file's lock."""
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
            with suppress(OSError), _locked(folder / name):
                (folder / name).unlink()


@contextmanager
def _partial_file(folder: Path, mode: int) -> Iterator[Path]:
    """A new, empty file, which is locked during the block and gone after it."""
    for _ in range(_ATTEMPTS):
        path = folder / f".exjax-{secrets.token_hex(8)}"
        with ExitStack() as stack:
            stack.callback(path.unlink, missing_ok=True)
            path.touch(mode, exist_ok=False)
            try:
                stack.enter_context(_locked(path))
            except BlockingIOError:
                continue
            except OSError:  # a file system without locks, where nothing is taken for abandoned
                pass
            # Until it was locked, another process could take it for abandoned and remove it.
            if path.exists():
                yield path
                return
    raise OSError("a new file cannot be locked there")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Never waits: it raises `BlockingIOError` if somebody else has the lock."""
    if sys.platform == "win32":  # which does not delete a file that is being written
        yield
        return
    import fcntl

    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
