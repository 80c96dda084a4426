"""Writing and reading a whole `.exjax` file."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import IO, Any

import numpy as np

from exjax._support.atomic import replacing
from exjax._support.safetensors import METADATA, Tensors, write_tensors
from exjax.lowering.verifier import verify
from exjax.saving.decode import decode_program
from exjax.saving.encode import Json, encode_program
from exjax_ir.errors import FormatError, InputError, SpecViolationError
from exjax_ir.program import Program, held_program
from exjax_ir.types import TensorType
from exjax_ir.verifier import verify as verify_structure

FORMAT = "exjax"
VERSION = 5


def save(program: Program, path: str | PathLike[str]) -> None:
    """Write an `.exjax` file, which `load` reads. A file that is at `path` is replaced whole or not at all.

    A module from `to_flax` is saved as its program.
    """
    program = held_program(program)
    if not isinstance(program, Program):
        hint = "; for a compiled one, save its .program" if hasattr(program, "program") else ""
        raise InputError(f"save takes a Program and then a path, not {type(program).__name__}{hint}")
    if not isinstance(path, str | PathLike):
        raise InputError(f"save takes a path, not {type(path).__name__}")
    with replacing(path) as file:
        write_exjax(program, file)


def write_exjax(program: Program, file: IO[bytes]) -> None:
    verify_structure(program)
    tensors: dict[str, Any] = {}
    stored: dict[tuple[int, Any], str] = {}

    def store(name: str, weight: Any, type: TensorType) -> str:
        """A weight that several names or methods hold is stored once."""
        identity = id(weight), type.packing and type
        if identity not in stored:
            key = name.encode(errors="replace").decode()  # safetensors takes only valid Unicode
            while key in tensors or key == METADATA:
                key += "_"
            # A packed form suits one processor, and a file is for any.
            tensors[key] = type.packing.unpack(np.asarray(weight), type.shape) if type.packing else weight
            stored[identity] = key
        return stored[identity]

    def keys(method: Program) -> dict[str, str]:
        return {name: store(name, method.weights[name], value.tensor) for name, value in method.weight_inputs.items()}

    data = encode_program(program, keys)
    # A graph whose types do not hold gets no seal, so loading adds the casts that it leaves out, or else refuses it.
    with suppress(SpecViolationError):
        verify(program)
        data["seal"] = _seal(data)
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "program": text}
    write_tensors(file, tensors, {**metadata, "crc32": checksum(metadata)})


def _seal(data: Json) -> int:
    """Shows that a graph is still the one whose types `save` checked. A tool that edits it renews only the checksum."""
    return zlib.crc32(json.dumps(data).encode())


def checksum(metadata: Mapping[str, str]) -> str:
    """Of the texts and not of the header's bytes, so that it still holds once another tool has rewritten the file."""
    text = metadata["format_version"] + metadata["program"]
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def read_exjax(content: np.ndarray, check_types: bool = False) -> Program | None:
    """The program in an array of bytes, with weights that are views of it; `None` for bare safetensors.

    Checking the nodes' types takes longer than all the rest of a start from the cache. So unless `check_types` is set,
    a sealed graph, whose types `save` has checked, is not checked again.
    """
    tensors = Tensors(content)
    if tensors.metadata.get("format") != FORMAT:
        return None
    version = tensors.metadata["format_version"]
    if version not in map(str, range(1, VERSION + 1)):
        raise FormatError(f"its format version is {version}, and this exjax reads 1 to {VERSION}; upgrade exjax")
    # One flipped bit turns the digit 3 into 2 or 1, so a checksum counts in any version.
    has_checksum = int(version) >= 3 or "crc32" in tensors.metadata
    if has_checksum and tensors.metadata.get("crc32") != checksum(tensors.metadata):
        raise FormatError("the graph is damaged: it does not match its checksum; copy or save the file again")
    data = json.loads(tensors.metadata["program"])
    is_sealed = data.pop("seal", None) == _seal(data)
    program = decode_program(data, tensors, check_types or not is_sealed)
    if has_checksum:
        tensors.check_entries()
    return program
