"""Writing a file so that it is either wholly new or as it was."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from exjax_ir.errors import InputError


@contextmanager
def replacing(path: str | PathLike[str], durable: bool = True, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what `path` links to, once the block has ended well.

    One that is not `durable` may be damaged if the machine stops. Without a `mode` it gets that of the old file.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    partial = target.with_name(f".exjax-{secrets.token_hex(8)}")
    try:
        _remove_abandoned(target.parent)
        with ExitStack() as stack:
            stack.callback(partial.unlink, missing_ok=True)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode or 0o666)) as file:
                stack.enter_context(_locked(partial))
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if mode is None and target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _remove_abandoned(folder: Path) -> None:
    """What a killed writer left. A living one holds its file's lock from before the first byte."""
    for partial in folder.glob(".exjax-" + "[0-9a-f]" * 16):
        with suppress(OSError):
            if partial.stat().st_size:
                with _locked(partial) as is_ours:
                    if is_ours:
                        partial.unlink()


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    if sys.platform == "win32":  # which does not delete a file that is being written
        yield True
        return
    import fcntl

    with path.open("r+b") as file:
        is_held = False
        with suppress(OSError):  # somebody else has it, or the file system has no locks
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        yield is_held
