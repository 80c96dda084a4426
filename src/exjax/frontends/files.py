"""Opening a program's file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from exjax._support.mapped import MappedFile, checking_files
from exjax._support.memory import collector_paused
from exjax.frontends.formats import read_program
from exjax.frontends.pte.container import Container, is_pte, read_ptd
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
    file, external = _open(path), _open_data(data)
    with _blaming(file.path), collector_paused():
        program = read_program(file, method, _external(external), verify)
    for each in (file, *(external or ())):
        each.check_unchanged()
        if verify:
            each.check()
    return checking_files(program)


def methods(path: AnyPath) -> list[str]:
    """The names of a `.pte` file's methods; other files have none."""
    file = _open(path)
    with _blaming(file.path):
        return list(Container(np.frombuffer(file, np.uint8)).methods) if is_pte(file[:8]) else []


def _open(path: AnyPath) -> MappedFile:
    if not isinstance(path, str | PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}; for a module, use exjax.from_torch")
    return MappedFile.open(Path(path))


def _open_data(data: AnyPath | Sequence[AnyPath] | None) -> list[MappedFile] | None:
    if data is None:
        return None
    files = []
    for path in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(path, str | PathLike):
            raise InputError(f"data= takes the path of a .ptd file, or a list of them, not {type(path).__name__}")
        files.append(MappedFile.open(Path(path)))
    return files


def _external(files: Sequence[MappedFile] | None) -> dict[str, np.ndarray] | None:
    if files is None:
        return None
    named: dict[str, np.ndarray] = {}
    for file in files:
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
    except (Warning, ImportError):  # a warning that the user has turned into an error, or a broken installation
        raise
    except RecursionError as error:
        raise FormatError(f"{path}: its content nests too deep") from error
    except Exception as error:
        raise FormatError(f"{path}: the file is damaged ({type(error).__name__}: {error})") from error
