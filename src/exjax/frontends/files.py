"""Opening a program's file, whose kind is told by its content."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from exjax.frontends.pt2 import HOW_TO_EXPORT, read_pt2
from exjax.saving.file import read_exjax
from exjax.weights import MappedFile
from exjax_ir.errors import ExjaxError, FormatError, InputError
from exjax_ir.program import Program


def load(path: str | PathLike[str]) -> Program:
    """Read a `.pt2` or `.exjax` file. Its weights stay in the file, mapped, until the program is compiled."""
    if not isinstance(path, str | PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}; for a module, use exjax.from_torch")
    file = MappedFile.open(Path(path))
    with _blaming(file.path):
        if file[8:9] == b"{" and (program := read_exjax(np.frombuffer(file, np.uint8))):
            return program
        if file[:2] == b"PK":
            return read_pt2(file)
        raise FormatError(_describe_other(file[:64]))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Readers trust the structure of a file: whatever they trip over is damage."""
    try:
        yield
    except ExjaxError as error:
        raise type(error)(f"{path}: {error.args[0]}") from error
    except RecursionError as error:
        raise FormatError(f"{path}: its content nests too deep") from error
    except Exception as error:
        raise FormatError(f"{path}: the file is damaged ({type(error).__name__}: {error})") from error


def _describe_other(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model itself; run `git lfs pull`"
    if head[8:9] == b"{":
        return f"this is a bare safetensors file, with weights but no graph. {HOW_TO_EXPORT}"
    if head.startswith(b"\x80"):
        return f"this is a pickle, such as a torch.save checkpoint, which exjax never opens. {HOW_TO_EXPORT}"
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a", b"\x42"):
        return f"this is an ONNX file. {HOW_TO_EXPORT}"
    return f"this is not an exported program; it starts with {head[:16]!r}"
