"""The safetensors container: the length of a JSON header, the header, and the tensors' bytes with no gaps."""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from exjax._support.deferred import blocks
from exjax._support.mapped import expect_checksum
from exjax._support.progress import progress
from exjax_ir.errors import FormatError, UnsupportedError

METADATA = "__metadata__"
MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit

_CODES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
DTYPES = {name: jnp.dtype(name) for name in (*_CODES, "complex128", "int4", "uint4")}
_BY_CODE = {code: DTYPES[name] for name, code in _CODES.items()}
_AGAIN = "download, copy or save it again"
_ALIGNMENT = 64
_FIELDS = {"dtype", "shape", "data_offsets", "crc32"}
_CRC32 = re.compile("[0-9a-f]{8}")


def _entry(dtype: np.dtype, shape: tuple[int, ...]) -> dict[str, Any]:
    """A dtype that safetensors has no code for is stored as bytes, along one more axis."""
    if dtype.name in _CODES:
        return {"dtype": _CODES[dtype.name], "shape": list(shape)}
    return {"dtype": "U8", "shape": [*shape, dtype.itemsize]}


def write_tensors(file: IO[bytes], tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    # The widest items go first, which keeps every tensor aligned without the gaps that the format forbids.
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for key in keys:
        start, end = end, end + tensors[key].nbytes
        header[key] = {**_entry(tensors[key].dtype, tensors[key].shape), "data_offsets": [start, end], "crc32": "0" * 8}
    # The header is written again once the checksums are known, which leaves its length as it is.
    beginning = file.tell()
    _write_header(file, header)
    for key in progress(keys, "Saving weights"):
        crc32 = 0
        for _, block in blocks(tensors[key]):
            data = np.ascontiguousarray(block, DTYPES[block.dtype.name]).reshape(-1).view(np.uint8).data
            crc32 = zlib.crc32(data, crc32)
            file.write(data)
        header[key]["crc32"] = f"{crc32:08x}"
    file.seek(beginning)
    _write_header(file, header)
    file.seek(end, os.SEEK_CUR)


def _write_header(file: IO[bytes], header: Mapping[str, Any]) -> None:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > MOST_HEADER_BYTES:
        raise UnsupportedError(f"the graph takes {len(text)} bytes as JSON, past the limit of {MOST_HEADER_BYTES}")
    file.write(len(text).to_bytes(8, "little") + text)


class Tensors:
    """The tensors in `content`, an array of bytes. Each is a view of it, and the same one each time."""

    def __init__(self, content: np.ndarray) -> None:
        length = int.from_bytes(content[:8].tobytes(), "little")
        if length > MOST_HEADER_BYTES:
            raise FormatError(
                f"its header would have {length:,} bytes, and the limit is {MOST_HEADER_BYTES:,}; "
                f"it is damaged, or not a safetensors file; {_AGAIN}"
            )
        if 8 + length > len(content):
            raise FormatError(f"the file is truncated: its header is cut off; {_AGAIN}")
        try:
            self._header = dict(json.loads(content[8 : 8 + length].tobytes()).items())
        except (ValueError, AttributeError, RecursionError) as error:
            raise FormatError(f"it has a damaged header ({error}); {_AGAIN}") from error
        self._data = content[8 + length :]
        self.metadata: Mapping[str, str] = self._header.pop(METADATA, None) or {}
        self._views: dict[tuple[str, np.dtype], np.ndarray] = {}

    def as_stored(self) -> dict[str, np.ndarray]:
        """Every tensor, in the type and shape that the header states."""
        return {key: self._view(key, *self._stated_type(key)) for key in self._header}

    def get(self, key: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """A tensor that must have this type and shape, and its checksum if the header has one."""
        if key not in self._header:
            raise FormatError(f"the weight {key!r} is missing")
        entry = self._header[key]
        if any(entry[field] != value for field, value in _entry(dtype, shape).items()):
            raise FormatError(f"{key!r} is {entry['dtype']}{entry['shape']}, but the graph needs {dtype}{list(shape)}")
        view = self._view(key, dtype, shape)
        if "crc32" in entry:
            expect_checksum(self._data[slice(*entry["data_offsets"])], int(entry["crc32"], 16), f"the weight {key!r}")
        return view

    def _stated_type(self, key: str) -> tuple[np.dtype, tuple[int, ...]]:
        match self._header[key]:
            case {"dtype": str(code)} if code not in _BY_CODE:
                raise UnsupportedError(f"{key!r} has the type {code}, which exjax cannot read; use float weights")
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(), int()]} if _is_shape(shape):
                return _BY_CODE[code], tuple(shape)
        raise _damaged_entry(key)

    def _view(self, key: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        start, end = self._header[key]["data_offsets"]
        if start < 0 or end - start != math.prod(shape) * dtype.itemsize:
            raise FormatError(
                f"{key!r} reaches outside its storage: sizes {list(shape)} in bytes {start} to {end}; {_AGAIN}"
            )
        if end > len(self._data):
            raise FormatError(f"the file is truncated: {key!r} reaches past its end, and is cut off; {_AGAIN}")
        return self._views.setdefault((key, dtype), self._data[start:end].view(dtype).reshape(shape))

    def check_entries(self) -> None:
        """Finds the damage that `get` cannot: to a checksum's own key or spelling, or to the header's length."""
        for key, entry in self._header.items():
            if entry.keys() - _FIELDS or ("crc32" in entry and not _CRC32.fullmatch(entry["crc32"])):
                raise _damaged_entry(key)
        end = max((entry["data_offsets"][1] for entry in self._header.values()), default=0)
        if end != len(self._data):
            raise FormatError(f"the file is damaged: its tensors end at byte {end} of {len(self._data)}; {_AGAIN}")


def _is_shape(sizes: list[Any]) -> bool:
    """One that NumPy can hold, even for an empty tensor."""
    are_counts = len(sizes) <= 32 and all(type(size) is int and size >= 0 for size in sizes)
    return are_counts and math.prod(filter(None, sizes)) < 2**56


def _damaged_entry(key: str) -> FormatError:
    return FormatError(f"the header's entry for {key!r} is damaged; {_AGAIN}")
