"""Writing a mutated input back into the caller's NumPy array or torch tensor."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from exjax._support.overlap import has_overlap
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.errors import InputError


def check_writable(names: Sequence[str], leaves: Sequence[Any], written: Collection[int]) -> None:
    arrays = {i: to_numpy(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) or is_torch(leaf)}
    for index in arrays.keys() & written:
        if not arrays[index].flags.writeable:
            raise InputError(f"the program writes to `{names[index]}`, which is read-only; pass a copy")
        if has_overlap(arrays[index].shape, arrays[index].strides):
            raise InputError(f"the program writes to `{names[index]}`, whose elements overlap in memory; pass a copy")
        for other, array in arrays.items():
            if other != index and np.shares_memory(array, arrays[index]):
                raise InputError(f"the program writes to `{names[index]}`, which shares memory with `{names[other]}`")


def write_back(leaf: Any, new: jax.Array) -> None:
    if isinstance(leaf, np.ndarray):
        leaf[...] = new
    elif is_torch(leaf):
        leaf.detach().copy_(sys.modules["torch"].from_dlpack(new))
