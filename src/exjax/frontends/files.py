"""Opening a program's file, whose kind is told by its content."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from exjax._support.mapped import MappedFile, MappedProgram
from exjax.frontends.pt2.archive import HOW_TO_EXPORT, read_pt2
from exjax.frontends.pte.container import Container, is_ptd, is_pte, read_ptd
from exjax.frontends.pte.model import read_pte
from exjax.saving.file import read_exjax
from exjax_ir.errors import ExjaxError, FormatError, InputError
from exjax_ir.program import Program

AnyPath = str | PathLike[str]


def load(
    path: AnyPath, *, method: str | None = None, data: AnyPath | Sequence[AnyPath] | None = None, verify: bool = False
) -> Program:
    """Read a `.pt2`, `.pte` or `.exjax` file. Its weights stay in the file, mapped, until the program is compiled.

    `method` chooses one of the file's methods. `data` names the `.ptd` files that hold a `.pte` file's weights.
    Checksums are compared when the weights are first read; with `verify=True`, at once.
    """
    if not isinstance(method, str | None):
        raise InputError(f"method= takes a method's name, not {type(method).__name__}")
    file = _open(path)
    with _blaming(file.path):
        program = MappedProgram.of(_read(file, method, data))
    if verify:
        file.check()
    return program


def _read(file: MappedFile, method: str | None, data: AnyPath | Sequence[AnyPath] | None) -> Program:
    if is_pte(file[:8]):
        return read_pte(Container(np.frombuffer(file, np.uint8), _external(data)), method)
    if data is not None:
        raise InputError("this is not a .pte file, so it holds its weights; omit data=")
    program = read_exjax(np.frombuffer(file, np.uint8)) if file[8:9] == b"{" else None
    if program is None and file[:2] != b"PK":
        raise FormatError(_describe_other(file[:64]))
    program = program or read_pt2(file)
    return program if method is None else program.method(method)


def methods(path: AnyPath) -> list[str]:
    """The names of a `.pte` file's methods; other files have none."""
    file = _open(path)
    with _blaming(file.path):
        return list(Container(np.frombuffer(file, np.uint8)).methods) if is_pte(file[:8]) else []


def _open(path: AnyPath) -> MappedFile:
    if not isinstance(path, str | PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}; for a module, use exjax.from_torch")
    return MappedFile.open(Path(path))


def _external(data: AnyPath | Sequence[AnyPath] | None) -> dict[str, np.ndarray] | None:
    if data is None:
        return None
    named: dict[str, np.ndarray] = {}
    for path in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(path, str | PathLike):
            raise InputError(f"data= takes the path of a .ptd file, or a list of them, not {type(path).__name__}")
        file = MappedFile.open(Path(path))
        with _blaming(file.path):
            named |= read_ptd(np.frombuffer(file, np.uint8))
    return named


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Readers trust the structure of a file: whatever they trip over is damage."""
    try:
        yield
    except ExjaxError as error:
        raise type(error)(f"{path}: {error.args[0]}") from error
    except Warning:  # which the user has turned into an error
        raise
    except RecursionError as error:
        raise FormatError(f"{path}: its content nests too deep") from error
    except Exception as error:
        raise FormatError(f"{path}: the file is damaged ({type(error).__name__}: {error})") from error


def _describe_other(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model itself; run `git lfs pull`"
    if is_ptd(head):
        return 'this is a .ptd file, with weights but no graph; call exjax.load("model.pte", data="weights.ptd")'
    if head[8:9] == b"{":
        return f"this is a bare safetensors file, with weights but no graph. {HOW_TO_EXPORT}"
    if head.startswith(b"\x80"):
        return f"this is a pickle, such as a torch.save checkpoint, which exjax never opens. {HOW_TO_EXPORT}"
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a", b"\x42"):
        return f"this is an ONNX file. {HOW_TO_EXPORT}"
    return f"this is not an exported program; it starts with {head[:16]!r}"
