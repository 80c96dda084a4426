"""A checkpoint's files, in a folder or on the hub, from which only those that are asked for are downloaded."""

import glob
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from exjax._support.mapped import MappedFile
from exjax._support.safetensors import MOST_HEADER_BYTES
from exjax.frontends.transformers.checkpoint.tensors import read_tensors
from exjax_ir.errors import FormatError, InputError, some_of

# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# What a folder may hold in the place of a checkpoint, and what to do then.
_INSTEAD = {
    "*.gguf": "give the path of one such file",
    "*/config.json": "give one such folder",
    "snapshots/*/config.json": "give one such folder",
    "*.safetensors": "download the rest of the checkpoint, or rename a whole one's weights",
}


class Files:
    """`revision` is the commit that the first file came from, and that all the others are then taken from."""

    def __init__(self, name: str) -> None:
        self.name, self.is_local = name, os.path.isdir(name)
        self.revision: str | None = None
        self._is_offline = False
        if os.path.isfile(name):
            raise InputError(f"{name} is a file; give the folder that holds the model's config.json, or a .gguf file")
        if not self.is_local and (Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1):
            raise FormatError(f"there is no folder {name}")

    def find(self, filename: Any) -> Path | None:
        # A Windows path splits at either kind of slash, and has an anchor if it is absolute on any system.
        if not isinstance(filename, str) or ".." in (path := PureWindowsPath(filename)).parts or path.anchor:
            raise FormatError(f"{self.name} names the file {filename!r}, which is not within its folder")
        if self.is_local:
            return _if_present(Path(self.name, filename))
        try:
            found = Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision))
        except EntryNotFoundError as error:
            self._is_offline |= isinstance(error, LocalEntryNotFoundError)
            return None
        except Exception as error:
            reason = " ".join(str(error).split())
            raise FormatError(f"cannot download {filename} of {self.name!r}, which is no folder: {reason}") from error
        self.revision = self.revision or found.parents[len(path.parts) - 1].name
        return found

    def lacking(self, message: str) -> FormatError:
        note = ". It is no folder, and the hub is out of reach, so only the hub's cache was searched" * self._is_offline
        return FormatError(f"{self.name} {message}{note}")

    def hint(self) -> str:
        """The end of a message that the configuration or the weights are missing."""
        for pattern, advice in _INSTEAD.items() if self.is_local else ():
            if found := sorted(glob.glob(pattern, root_dir=self.name)):
                return f". It has {some_of(found, 3)}: {advice}"
        return "; for a model in GGUF, download it and give the path of its .gguf file"

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        if len(file := MappedFile.open(path)) > MOST_HEADER_BYTES:
            raise FormatError(f"{path} is past the limit of {MOST_HEADER_BYTES:,} bytes")
        try:
            return dict(json.loads(file[:]).items())
        except (ValueError, AttributeError, RecursionError) as error:
            raise FormatError(f"{path} is cut off or damaged ({error}); download or copy it again") from error

    def read_weights(self, config: Any) -> dict[str, np.ndarray]:
        """By their names in the checkpoint."""
        names = [named] if (named := getattr(config, "transformers_weights", None)) else _WEIGHTS
        name = next(filter(self.find, names), None)
        if name is None:
            raise self.lacking(f"has no weights: it needs one of {', '.join(names)}{self.hint()}")
        paths = self._shards(name) if name.endswith(".json") else [self.find(name)]
        paths += [self.find(extra) for extra in getattr(type(config), "extra_files", ())]
        arrays = {key: array for path in paths if path for key, array in read_tensors(path).items()}
        if not arrays:
            raise FormatError(f"{paths[0]} has no tensors by name; of a trainer's file, save the state dict alone")
        return arrays

    def _shards(self, index: str) -> list[Path | None]:
        places = (self.read_json(index) or {}).get("weight_map")
        if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
            raise FormatError(f"{self.name}: {index} is damaged: it needs a weight_map from tensors to files")
        paths = {name: self.find(name) for name in sorted(set(places.values()))}
        if missing := [name for name, path in paths.items() if path is None]:
            raise self.lacking(f"lacks {some_of(missing)}, which {index} names; download or copy it again")
        return list(paths.values())


def _if_present(path: Path) -> Path | None:
    """A snapshot of the hub's cache has only links, which lead nowhere once it is moved or copied alone."""
    try:
        if path.is_symlink() and not path.exists():
            raise FormatError(f"{path} is a link to {path.readlink()}, which is missing; download or copy it again")
        return path if path.is_file() else None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
