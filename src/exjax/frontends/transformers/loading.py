"""`exjax.from_transformers`: from a name, a folder, a .gguf file or a model to a program with its tokenizer."""

import numbers
import os
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401, which teaches NumPy the name "bfloat16"

from exjax._support.mapped import checking_files
from exjax.frontends.gguf import read_gguf
from exjax_ir.arrays import to_dtype
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program

MOST_POSITIONS = 2**24
_DTYPES = ("float32", "bfloat16", "float16")


def from_transformers(
    model: Any, max_length: int = 2048, *, tokenizer: Any = None, generate: bool | None = None, dtype: Any = None
) -> Program:
    """A model of transformers: for `exjax.Generator` if it generates, and otherwise its plain forward.

    `model` is a name on the Hugging Face hub, a folder or a .gguf file, whose weights stay in their files and keep
    their type. Or it is a model, whose weights are copied. This needs torch and transformers.
    `max_length` bounds a prompt and its answer together, and is lowered to what the model has positions for.
    `tokenizer` is a tokenizer, a name or a folder; by default, the one that is where the model came from, if any.
    `generate=False` gives the plain forward of any model, and `generate=True` refuses one that does not generate.
    `dtype` is the type to compute in; by default float32, or a live model's own.
    """
    if isinstance(max_length, bool) or not isinstance(max_length, numbers.Integral):
        raise InputError(f"max_length must be a whole number, not {max_length!r}")
    if not 2 <= int(max_length) <= MOST_POSITIONS:
        raise InputError(f"max_length must be from 2 to {MOST_POSITIONS:,}, not {max_length}")
    if not isinstance(generate, bool | None):
        raise InputError(f"generate must be True, False or None, not {generate!r}")
    type_name = None if dtype is None else _type_name(dtype)
    name = fspath(model) if isinstance(model, str | PathLike) else None
    gguf = read_gguf(name) if name and is_gguf(Path(name)) else None
    try:
        from exjax.frontends.transformers import converting
    except ImportError as error:
        raise UnsupportedError(
            f'from_transformers needs torch and transformers 5, which the extra "convert" of exjax installs: {error}'
        ) from error
    options = converting.Options(int(max_length), tokenizer, generate, type_name)
    if name is None:
        return converting.convert_live(model, options)
    program = converting.convert_gguf(gguf, name, options) if gguf else converting.convert_checkpoint(name, options)
    return checking_files(program)


def is_gguf(path: Path) -> bool:
    """By its name, or by how it begins, since Ollama's files have no suffix."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    return path.suffix.lower() == ".gguf" and not os.path.isdir(path)


def _type_name(dtype: Any) -> str:
    try:
        name = to_dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return name
