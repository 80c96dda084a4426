"""llama.cpp's GGUF files, as transformers models whose weights keep their integers and scales."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from exjax_ir.errors import UnsupportedError

if TYPE_CHECKING:
    from exjax.frontends.gguf.model import GgufModel


def read_gguf(path: str | PathLike[str]) -> GgufModel:
    """The model in a file, or in all the parts of a split one. Only the headers are read, and checked in full."""
    try:
        from exjax.frontends.gguf.container import open_gguf
    except ImportError as error:
        raise UnsupportedError(f"reading {path} needs the package gguf; run `pip install gguf` ({error})") from error
    file = open_gguf(Path(path))  # before the slow import of transformers, so that a bad file is refused at once
    try:
        from exjax.frontends.gguf.model import GgufModel
    except ImportError as error:
        raise UnsupportedError(
            f"reading {path} needs torch, and the GGUF tables that transformers 5.27 has; "
            f"run `pip install --upgrade transformers` ({error})"
        ) from error
    return GgufModel(file)
