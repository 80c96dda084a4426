"""The tensors of one file of a checkpoint, as arrays that are mapped from it."""

import json
import math
import struct
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from exjax._support.mapped import MappedFile
from exjax.frontends import torch_private
from exjax_ir.arrays import to_dtype, to_numpy
from exjax_ir.errors import FormatError, UnsupportedError

MOST_HEADER_BYTES = 100_000_000  # as in the safetensors library
_AGAIN = "download or copy it again"
_DTYPES = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("<c8"),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Of a safetensors file, or of one from `torch.save`."""
    file = MappedFile.open(path)
    if file[:23] == b"version https://git-lfs":
        raise FormatError(f"{path} is only a pointer of Git LFS; fetch the weights with `git lfs pull`")
    arrays = _read_safetensors(file) if path.suffix == ".safetensors" else _read_saved(file)
    file.check_unchanged()
    return arrays


def _read_safetensors(file: MappedFile) -> dict[str, np.ndarray]:
    """Its header's length in 8 bytes, the header in JSON, and then the tensors' bytes."""
    length = int.from_bytes(file[:8], "little")
    if length > MOST_HEADER_BYTES:
        raise FormatError(
            f"{file.path} is not a safetensors file: its header would have {length:,} bytes, "
            f"and the limit is {MOST_HEADER_BYTES:,}; {_AGAIN}"
        )
    if 8 + length > len(file):
        raise FormatError(f"{file.path} is cut off within its header; {_AGAIN}")
    try:
        entries = dict(json.loads(file[8 : 8 + length]).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"{file.path} has a damaged header ({error}); {_AGAIN}") from error
    entries.pop("__metadata__", None)
    data = np.frombuffer(file, np.uint8)[8 + length :]
    return {name: _tensor(file.path, name, entry, data) for name, entry in entries.items()}


def _tensor(path: Path, name: str, entry: Any, data: np.ndarray) -> np.ndarray:
    match entry:
        case {"dtype": str(kind)} if kind not in _DTYPES:
            raise UnsupportedError(f"{path}: `{name}` has the type {kind}, which exjax cannot read; use float weights")
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, end]} if _are_sizes(start, end, *shape):
            if end > len(data):
                raise FormatError(f"{path} is cut off: it ends before `{name}` does; {_AGAIN}")
            if end - start == math.prod(shape) * _DTYPES[kind].itemsize:
                return data[start:end].view(_DTYPES[kind]).reshape(shape)
    raise FormatError(f"{path} has a damaged header: the shape of `{name}` does not fit its bytes; {_AGAIN}")


def _are_sizes(start: Any, end: Any, *shape: Any) -> bool:
    are_counts = len(shape) <= 32 and all(type(number) is int and number >= 0 for number in (start, end, *shape))
    return are_counts and math.prod(filter(None, shape)) < 2**56


def _read_saved(file: MappedFile) -> dict[str, np.ndarray]:
    """torch's restricted loader reads tensors and containers, and runs no code of the file's."""
    try:
        if records := _plain_records(file):
            tensors = _load(file, "meta")
            if all(torch_private.offset_in_file(x.untyped_storage()) in records for x in tensors.values()):
                return {name: _mapped(file, tensor, records) for name, tensor in tensors.items()}
        return {name: to_numpy(tensor) for name, tensor in _load(file, "cpu").items()}
    except MemoryError:
        raise
    except Exception as error:
        raise FormatError(
            f"{file.path} is cut off or damaged, or holds more than tensors ({type(error).__name__}); {_AGAIN}"
        ) from error


def _load(file: MappedFile, device: str) -> dict[str, Any]:
    with file.reader() as reader:
        reader.seek(0)
        return {name: x for name, x in torch.load(reader, device, weights_only=True).items() if torch.is_tensor(x)}


def _plain_records(file: MappedFile) -> dict[int, int]:
    """The size of each record that can be mapped, by where its bytes start. Files before torch 1.6 have none."""
    if file[:2] != b"PK":
        return {}
    with file.reader() as reader, zipfile.ZipFile(reader) as archive:
        if any(name.endswith("/byteorder") and archive.open(name).read(3) == b"big" for name in archive.namelist()):
            return {}
        plain = [record for record in archive.infolist() if record.compress_type == zipfile.ZIP_STORED]
    # A record's header has 30 bytes, which end with the lengths of the name and the extra field that follow.
    return {
        x.header_offset + 30 + sum(struct.unpack_from("<HH", file, x.header_offset + 26)): x.file_size for x in plain
    }


def _mapped(file: MappedFile, tensor: Any, records: dict[int, int]) -> np.ndarray:
    start, size = torch_private.offset_in_file(tensor.untyped_storage()) or 0, tensor.itemsize
    data, strides = np.frombuffer(file, np.uint8, records[start], start), [step * size for step in tensor.stride()]
    return np.ndarray(tensor.shape, to_dtype(tensor.dtype), data, tensor.storage_offset() * size, strides)
