"""Writing and reading a whole `.exjax` file."""

import json
from os import PathLike
from typing import IO, Any

import numpy as np

from exjax._support.atomic import replacing
from exjax.saving.decode import decode_program
from exjax.saving.encode import encode_program
from exjax.saving.tensors import METADATA, Tensors, write_tensors
from exjax_ir.errors import FormatError, InputError
from exjax_ir.program import InputKind, Program
from exjax_ir.verifier import verify

FORMAT = "exjax"
VERSION = 1


def save(program: Program, path: str | PathLike[str]) -> None:
    """Write an `.exjax` file, which `load` reads. A file that is at `path` is replaced whole or not at all."""
    if not isinstance(program, Program):
        hint = "; for a compiled one, save its .program" if hasattr(program, "program") else ""
        raise InputError(f"save takes a Program and then a path, not {type(program).__name__}{hint}")
    if not isinstance(path, str | PathLike):
        raise InputError(f"save takes a path, not {type(path).__name__}")
    with replacing(path) as file:
        write_exjax(program, file)


def write_exjax(program: Program, file: IO[bytes]) -> None:
    verify(program)
    tensors: dict[str, Any] = {}
    stored: dict[int, str] = {}
    keys = {}
    for name, value in program.inputs(InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR).items():
        weight, type = program.weights[name], value.tensor
        if type.packing:  # it suits one processor, and a file is for any
            weight = type.packing.unpack(np.asarray(weight), type.shape)
        if id(weight) not in stored:
            key = name.encode(errors="replace").decode()  # safetensors takes only valid Unicode
            while key in tensors or key == METADATA:
                key += "_"
            tensors[key], stored[id(weight)] = weight, key
        keys[name] = stored[id(weight)]
    text = json.dumps(encode_program(program, keys), separators=(",", ":"), allow_nan=False)
    write_tensors(file, tensors, {"format": FORMAT, "format_version": str(VERSION), "program": text})


def read_exjax(content: np.ndarray) -> Program | None:
    """The program in an array of bytes, with weights that are views of it; `None` for bare safetensors."""
    tensors = Tensors(content)
    if tensors.metadata.get("format") != FORMAT:
        return None
    version = tensors.metadata["format_version"]
    if version != str(VERSION):
        raise FormatError(f"its format version is {version}, and this exjax reads version {VERSION}; upgrade exjax")
    return decode_program(json.loads(tensors.metadata["program"]), tensors)
