"""A GGUF file's metadata and tensors.

The `gguf` package has a reader too, but it makes arrays for each item of a vocabulary. For Llama 3's, that takes 11 s
and 620 MB, where this takes 0.4 s and 50 MB. And like transformers' reader, it trusts the lengths in a damaged file.
"""

import math
import os
import re
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from exjax._support.mapped import MappedFile
from exjax.frontends.gguf.formats import FLOATS, FORMATS, Tensor
from exjax_ir.errors import FormatError, UnsupportedError, some_of

MOST_HEADER_BYTES = 2**28
MOST_ENTRIES = 2**16  # keys, or tensors
MOST_ITEMS = 2**22  # of an array, such as the vocabulary
_VERSIONS = 2, 3
# struct's code for each type of number.
_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GgufFile:
    """For a model that is split into parts, `path` and `metadata` are the first one's."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


def open_gguf(path: Path) -> GgufFile:
    if not os.path.lexists(path):
        raise FormatError(f"cannot read {path}: there is no such file. If it is on the hub, download it first")
    file = _open_part(path)
    if (count := file.metadata.get("split.count", 0)) not in (0, 1):
        file = _joined(path, count)
    if not isinstance(file.metadata.get("general.architecture"), str):
        raise _damaged(file.path, "it names no architecture")
    return file


def _joined(path: Path, count: int) -> GgufFile:
    match = _PART.fullmatch(path.name)
    if not match or int(match[2]) != count:
        raise FormatError(
            f"{path} is one of a model's {count} parts, whose names must end like -00001-of-{count:05}.gguf; "
            "give them their names back"
        )
    paths = [path.with_name(f"{match[1]}-{number + 1:05}-of-{count:05}.gguf") for number in range(count)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise FormatError(f"{path} is one of {count} parts; download the missing {some_of(missing)} into its folder")
    parts = [_open_part(each) for each in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    is_in_order = [part.metadata.get("split.no") for part in parts] == list(range(count))
    if not is_in_order or {part.metadata.get("split.tensors.count") for part in parts} != {len(tensors)}:
        raise FormatError(f"the {count} parts of {path} do not belong together; download them again")
    return GgufFile(paths[0], parts[0].metadata, tensors)


def _open_part(path: Path) -> GgufFile:
    mapped = MappedFile.open(path)
    header = _Header(mapped)
    tensor_count, key_count = header.counts()
    metadata = {header.string(): header.value(header.number("I")) for _ in range(key_count)}
    entries = [header.entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise _damaged(path, f"its alignment is {alignment!r:.40}")
    _check_formats(path, entries)

    content, position, tensors = np.frombuffer(mapped, np.uint8), header.position, {}
    position += -position % alignment
    start, end = position, position
    for entry in sorted(entries, key=lambda entry: entry.offset):
        type_ = GGMLQuantizationType(entry.type)
        block_size, block_bytes = GGML_QUANT_SIZES[type_]
        if entry.name in tensors or 0 in entry.shape or entry.shape[-1] % block_size or start + entry.offset < end:
            raise _damaged(path, f"the tensor {entry.name!r:.80} has an impossible shape or place, or comes twice")
        end = start + entry.offset + math.prod(entry.shape) // block_size * block_bytes
        if end > len(content):
            raise FormatError(
                f"{path} is cut off: it ends at byte {len(content):,}, before the end of the tensor "
                f"{entry.name!r:.80}; download or convert it again"
            )
        tensors[entry.name] = Tensor(type_, content[start + entry.offset : end].reshape(*entry.shape[:-1], -1))
    mapped.release()
    return GgufFile(path, metadata, tensors)


def _check_formats(path: Path, entries: list[_Entry]) -> None:
    served = [*FLOATS, *FORMATS]
    if lacking := [entry for entry in entries if entry.type not in served]:
        names = {type.value: type.name for type in GGMLQuantizationType}
        counts = Counter(names.get(entry.type, f"ggml's type {entry.type}") for entry in lacking)
        raise UnsupportedError(
            f"{path} has tensors in {' and '.join(counts)}, such as {lacking[0].name!r:.80}, which exjax does not "
            f"read. Convert the original checkpoint, which exjax can quantize, or take a file of the model that has "
            f"only {', '.join(type.name for type in served)}, as most in Q4_K_M or Q8_0 do"
        )


class _Header:
    """Reads one item after another, and none past the end."""

    def __init__(self, file: MappedFile) -> None:
        self.file, self.position = file, 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.file):
            raise FormatError(f"{self.file.path} is cut off or damaged in its header; download or convert it again")
        if self.position > MOST_HEADER_BYTES:
            raise _damaged(self.file.path, f"its header is past the limit of {MOST_HEADER_BYTES >> 20} MiB")
        return self.file[start : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise _damaged(self.file.path, f"it has a list of {count:,} entries, past the limit of {most:,}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def counts(self) -> tuple[int, int]:
        """Of the tensors and of the metadata."""
        path, head = self.file.path, self.file[:32]
        if not b"GGUF".startswith(head[:4]):
            raise FormatError(f"{path} is not a GGUF file; it starts with {head[:16]!r}")
        _, version = self.numbers("I", 2)
        if version not in _VERSIONS:
            kind = "is big-endian" if version >> 24 in _VERSIONS else f"has version {version} of GGUF"
            raise UnsupportedError(
                f"{path} {kind}, but exjax reads little-endian files of versions 2 and 3; convert the model again"
            )
        return self.count(MOST_ENTRIES), self.count(MOST_ENTRIES)

    def value(self, type: int) -> Any:
        if type != GGUFValueType.ARRAY:
            return self._values(type, 1)[0]
        return self._values(self.number("I"), self.count(MOST_ITEMS))

    def _values(self, type: Any, count: int) -> list[Any]:
        if type == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if type not in _CODES:
            raise _damaged(self.file.path, f"its metadata has a value of the type {type}")
        return list(self.numbers(_CODES[type], count))

    def entry(self) -> _Entry:
        name, rank = self.string(), self.number("I")
        if not 1 <= rank <= 4:
            raise _damaged(self.file.path, f"the tensor {name!r:.80} has {rank} dims")
        return _Entry(name, self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q"))


def _damaged(path: Path, reason: str) -> FormatError:
    return FormatError(f"{path} is damaged: {reason}; download or convert it again")
