"""A recorded case on disk: a program, its inputs, and what eager PyTorch made of them. No torch, no pickle."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import ml_dtypes
import numpy as np

REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / ".cache"
DTYPES = ("float32", "int64", "bool", "float64", "float16", "bfloat16")


@dataclass(frozen=True)
class Case:
    """The samples of one operator (or one model) in one dtype, in one form: `exported` or `decomposed`."""

    root: Path
    form: str
    dtype: str
    name: str

    @property
    def operator(self):
        """An alias, such as `abs.as.absolute`, shares its operator's tolerances and known failures."""
        return self.name.partition(".as.")[0]

    @property
    def folder(self):
        return self.root / self.form / self.dtype / self.name

    @property
    def program(self):
        """A model's program."""
        return self.folder / "program.pt2"

    def bundle(self, indices, assertions=True):
        """The program that runs these samples of an operator side by side."""
        return self.folder / f"from_sample_{indices[0]}{'' if assertions else '_without_assertions'}.pt2"

    @property
    def is_recorded(self):
        return (self.folder / "case.json").exists()

    @cached_property
    def info(self):
        return json.loads((self.folder / "case.json").read_text())

    def save(self, info, arrays):
        """Write `case.json` last, so that an interrupted recording is simply done again."""
        for outdated in self.folder.glob("result.*.json"):
            outdated.unlink()
        # NumPy's format has no bfloat16: it comes back as two raw bytes, which `arrays` reinterprets.
        np.savez(self.folder / "arrays.npz", **arrays)
        write_json(self.folder / "case.json", info)
        vars(self).pop("info", None)

    def arrays(self):
        with np.load(self.folder / "arrays.npz") as file:
            return {key: a.view(ml_dtypes.bfloat16) if a.dtype.kind == "V" else a for key, a in file.items()}


def write_json(path, value):
    """Replace the file in one step, since other shards may be reading it."""
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(value))
    draft.replace(path)
