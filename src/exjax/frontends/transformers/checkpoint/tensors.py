"""The tensors of one file of a checkpoint, as arrays that are mapped from it."""

import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exjax._support.mapped import MappedFile
from exjax._support.safetensors import Tensors
from exjax.frontends import torch_private
from exjax_ir.arrays import to_dtype, to_numpy
from exjax_ir.errors import ExjaxError, FormatError


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Of a safetensors file, or of one from `torch.save`."""
    file = MappedFile.open(path)
    arrays = _read_safetensors(file) if path.suffix == ".safetensors" else _read_saved(file)
    file.check_unchanged()
    return arrays


def _read_safetensors(file: MappedFile) -> dict[str, np.ndarray]:
    try:
        return Tensors(np.frombuffer(file, np.uint8)).as_stored()
    except ExjaxError as error:
        raise type(error)(f"{file.path}: {error.args[0]}") from error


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
            f"{file.path} is cut off or damaged, or holds more than tensors ({type(error).__name__}); "
            "download or copy it again"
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
