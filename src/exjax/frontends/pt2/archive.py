"""The `.pt2` archive: a zip that holds a graph as JSON and weights as raw storages."""

import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from exjax._support.mapped import MappedFile, expect_checksum
from exjax.frontends.pt2.importer import import_program
from exjax.frontends.pt2.merged import guard_merged_inputs
from exjax.frontends.pt2.samples import identify_saved, open_entry
from exjax.frontends.pt2.serde import DTYPES, WITHOUT_VALUES, Json
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.limits import INFLATION_BYTES, INFLATION_RATIO
from exjax_ir.program import InputSpec, Program

SCHEMA_MAJOR = 8
MAX_JSON_BYTES = 512 * 2**20

HOW_TO_EXPORT = "Export the PyTorch model with torch.export.save(torch.export.export(model, args), 'model.pt2')"
_AT_ROOT = re.compile(r"(.*/|)(?:models/([^./][^/]*)\.json|archive_format)")
_PICKLED = "which exjax never opens. Export again with torch 2.9 or newer"


def read_pt2(file: MappedFile, verify: bool) -> Program:
    """With `verify`, the entries that a program does not need are checked along with its weights."""
    archive = _Archive(file)
    if verify:
        _Archive(file).expect_all_checksums()  # with an allowance of its own for inflating
    exported = archive.json(f"models/{archive.model}.json")
    version = exported["schema_version"]
    if version["major"] != SCHEMA_MAJOR:
        remedy = "upgrade exjax" if version["major"] > SCHEMA_MAJOR else "export again with torch 2.9 or newer"
        raise FormatError(
            f"its schema version is {version['major']}.{version['minor']}, not {SCHEMA_MAJOR}.x; {remedy}"
        )
    weights = {}
    for folder in ("weights", "constants"):
        config = f"data/{folder}/{archive.model}_{folder}_config.json"
        if archive.has(f"data/{folder}/{archive.model}.pt"):
            raise FormatError(f"its weights are a pickle, as torch 2.8 and older wrote them, {_PICKLED}")
        for name, entry in archive.json(config)["config"].items():
            if entry["use_pickle"]:
                raise FormatError(
                    f"{name!r} is a pickled tensor subclass or object, which exjax never opens. Save "
                    "exported.run_decompositions({}), which has plain tensors, or use exjax.from_torch and exjax.save"
                )
            weights[name] = _tensor(name, entry["tensor_meta"], archive.bytes(f"data/{folder}/{entry['path_name']}"))
    return guard_merged_inputs(import_program(exported, weights), archive.identify_samples)


class _Archive:
    def __init__(self, file: MappedFile) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file.reader())
        except zipfile.BadZipFile as error:
            raise FormatError(f"the zip archive is truncated or damaged ({error}); copy or export it again") from error
        # With its own end cut off, an archive passes for the zip of sample inputs that it holds.
        if min((info.header_offset for info in self._zip.infolist()), default=0):
            raise FormatError("the zip archive is truncated; copy or export it again")
        self._entries = {info.filename.replace("\\", "/"): info for info in self._zip.infolist()}
        self._root, self.model = self._find_model()
        self._budget = INFLATION_BYTES + INFLATION_RATIO * len(file)
        self._read: dict[str, np.ndarray] = {}
        if self.has("byteorder") and self.bytes("byteorder").tobytes() == b"big":
            raise UnsupportedError("it was written on a big-endian machine")

    def _find_model(self) -> tuple[str, str]:
        """The root folder has whatever name the file had when it was saved. The user's extra files lie deeper."""
        marks = [m.groups() for name in self._entries if (m := _AT_ROOT.fullmatch(name))]
        depth = min((root.count("/") for root, _ in marks), default=0)
        found = [(root, name) for root, name in marks if name and root.count("/") == depth]
        models = [(root, name) for root, name in found if name == "model" or len(found) == 1]
        if len(models) == 1:
            return models[0]
        if found:
            raise UnsupportedError(f"it holds several models ({', '.join(name for _, name in found)}); save one alone")
        if any("/data/aotinductor/" in f"/{name}" for name in self._entries):
            raise FormatError(
                f"this is an AOTInductor package, which holds compiled code and no graph. {HOW_TO_EXPORT}"
            )
        if inner := next((name for name in self._entries if name.endswith(".pte")), None):
            raise FormatError(f"this archive holds an ExecuTorch program and no graph; unzip {inner!r}, and load that")
        names = {name.rpartition("/")[2] for name in self._entries}
        if "serialized_exported_program.json" in names:
            raise FormatError(f"its weights are a pickle, as torch 2.7 and older wrote them, {_PICKLED}")
        if "constants.pkl" in names:
            raise FormatError(f"this is a TorchScript file. {HOW_TO_EXPORT}")
        if "data.pkl" in names:
            raise FormatError(f"this is a torch.save checkpoint, which holds no graph. {HOW_TO_EXPORT}")
        raise FormatError(f"this zip archive has no models/model.json. {HOW_TO_EXPORT}")

    def has(self, name: str) -> bool:
        return self._root + name in self._entries

    def _info(self, name: str) -> zipfile.ZipInfo:
        if not self.has(name):
            raise FormatError(f"the archive lacks {name}")
        return self._entries[self._root + name]

    def json(self, name: str) -> Any:
        if self._info(name).file_size > MAX_JSON_BYTES:
            raise FormatError(f"{name} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        return json.loads(self._unzip(self._info(name)))

    def bytes(self, name: str) -> np.ndarray:
        """An entry's bytes: mapped where they are stored plainly, and the same array each time."""
        if name not in self._read:
            info = self._info(name)
            if info.compress_type == zipfile.ZIP_STORED:
                signature, name_length, extra_length = struct.unpack_from("<4s22xHH", self._file, info.header_offset)
                start = info.header_offset + 30 + name_length + extra_length
                if signature != b"PK\x03\x04" or start + info.file_size > len(self._file):
                    raise FormatError(f"{name} is truncated or damaged")
                self._read[name] = np.frombuffer(self._file, np.uint8, info.file_size, start)
                if info.CRC:  # torch writes 0 when it is told to skip them
                    expect_checksum(self._read[name], info.CRC, name)
            else:
                self._read[name] = np.frombuffer(self._unzip(info), np.uint8)
        return self._read[name]

    def identify_samples(self, program: Program, specs: Collection[InputSpec]) -> Mapping[InputSpec, Hashable]:
        name = f"data/sample_inputs/{self.model}.pt"
        if not self.has(name) or not (info := self._info(name)).file_size:
            return {}
        is_stored = info.compress_type == zipfile.ZIP_STORED
        with open_entry(self._zip, info) if is_stored else io.BytesIO(self._unzip(info)) as file:
            return identify_saved(file, program, specs)

    def expect_all_checksums(self) -> None:
        for name, info in self._entries.items():
            if name.startswith(self._root) and info.file_size:
                self.bytes(name.removeprefix(self._root))

    def _unzip(self, info: zipfile.ZipInfo) -> Any:
        self._budget -= info.file_size
        if self._budget < 0:
            raise FormatError(
                f"{info.filename} inflates past the limit, to {info.file_size} bytes; zip it uncompressed"
            )
        try:
            with self._zip.open(info) as entry:
                return entry.read(info.file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise FormatError(f"{info.filename} is damaged ({error})") from error


def _tensor(name: str, meta: Json, storage: np.ndarray) -> np.ndarray:
    dtype = DTYPES[meta["dtype"]]
    shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    offset = meta["storage_offset"]["as_int"]
    if 0 in shape:
        return np.empty(shape, dtype)
    if not storage.size or meta["device"]["type"] == "meta":
        raise FormatError(f"{name!r} has no values: {WITHOUT_VALUES}")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (last + 1) * dtype.itemsize > storage.size:
        raise FormatError(
            f"{name!r} reaches outside its storage of {storage.size} bytes: "
            f"sizes {shape}, strides {strides}, offset {offset}"
        )
    return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides])
