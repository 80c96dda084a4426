"""A call's inputs and outputs as NumPy files."""

import codecs
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exjax._support.atomic import replacing
from exjax.runtime.calling.structure import leaf_names, unflatten
from exjax_ir.errors import FormatError, InputError
from exjax_ir.program import Program
from exjax_ir.types import FixedType, TensorType, Type


def read_leaves(program: Program, paths: Sequence[Path]) -> list[Any]:
    """A value for each user input, from arrays that go by its name, or in order: `arr_0`, … or one `.npy` each."""
    named: dict[str, np.ndarray] = {}
    ordered: list[np.ndarray] = []
    for path in paths:
        arrays = _read(path)
        numbered = sorted((name for name in arrays if re.fullmatch(r"arr_\d+", name)), key=lambda name: int(name[4:]))
        ordered += [arrays.pop(name) for name in numbered]
        if twice := named.keys() & arrays.keys():
            raise InputError(f"{path} gives {', '.join(twice)} a second time")
        named |= arrays
    leaves: list[Any] = []
    wanted = input_names(program)
    for name, (graph_name, value) in zip(wanted, program.user_inputs.items()):
        leaf = named.pop(name) if name in named else named.pop(graph_name, None)
        if leaf is None and isinstance(value.type, FixedType):
            leaves.append(value.type.value)
            continue
        if leaf is None and not ordered and name in program.call.defaults:
            leaves.append(None)
            continue
        if leaf is None and not ordered:
            found = f"; the files have {', '.join(named)}" if named else ""
            raise InputError(f"the input `{name}`, {value.type}, is missing{found}")
        leaf = ordered.pop(0) if leaf is None else leaf
        # NumPy's files cannot hold a bfloat16, so it comes as float32.
        foreign = isinstance(value.type, TensorType) and value.type.dtype.isbuiltin != 1 and leaf.dtype == np.float32
        leaves.append(leaf.astype(value.tensor.dtype) if foreign else leaf)
    if extra := [*named, *["an unnamed array"] * len(ordered)]:
        raise InputError(f"the program has no input for {', '.join(extra)}; it takes {', '.join(wanted) or 'none'}")
    return leaves


def read_calls(program: Program, path: Path) -> list[Any]:
    """The arguments of one call, or of several: stacked on a new first dim, or as a batch larger than the program's.

    For a generator's program, a file that is not NumPy's holds a text, which `quantize` takes in their place.
    """
    if "generation.json" in program.attachments and (text := _read_text(path)) is not None:
        return [text]
    leaves, types = read_leaves(program, [path]), [value.type for value in program.user_inputs.values()]

    def pieces(leaf: Any, type: Type) -> list[Any]:
        if not isinstance(type, TensorType) or leaf is None or leaf.ndim not in (type.rank, type.rank + 1):
            return [leaf]
        if leaf.ndim > type.rank:
            return list(leaf)
        batch = type.shape[0] if type.rank else None
        return np.split(leaf, range(batch, len(leaf), batch)) if isinstance(batch, int) and batch else [leaf]

    columns = list(map(pieces, leaves, types))
    counts = {len(column) for column in columns} - {1}
    if len(counts) > 1:
        raise InputError(f"the arrays of {path} hold different numbers of calls: {sorted(counts)}")
    calls = zip(*(column * max(counts, default=1) if len(column) == 1 else column for column in columns))
    return [as_keywords(program, call) for call in calls]


def input_names(program: Program) -> list[str]:
    return list(leaf_names(program.call.arguments))


def as_keywords(program: Program, leaves: Sequence[Any]) -> dict[str, Any]:
    return unflatten(program.call.arguments, iter(leaves))


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, allow_pickle=False)
        return {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        problem = "it holds pickled objects or is not from NumPy" if "pickle" in str(error) else error
        raise FormatError(f"{path} is not a .npy or .npz file of numbers: {problem}") from error


def _read_text(path: Path) -> str | None:
    """As much of it as calibration uses."""
    from exjax.generation.calibration import MOST_CHARACTERS

    try:
        with path.open("rb") as file:
            data = file.read(4 * MOST_CHARACTERS)
        is_numpy = path.suffix in (".npy", ".npz") or data.startswith((np.lib.format.MAGIC_PREFIX, b"PK\x03\x04"))
        return None if is_numpy else codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is neither a text in UTF-8 nor a .npy or .npz file") from error


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    # Not np.savez, which reserves some names for its own arguments.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array if array.dtype.isbuiltin != 2 else array.astype(np.float32))


def read_one(path: Path) -> np.ndarray:
    arrays = list(_read(path).values())
    if len(arrays) != 1:
        raise InputError(f"{path} must hold one array, not {len(arrays)}")
    return arrays[0]
