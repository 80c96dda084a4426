"""Weights that share memory, where one of them is written. One holds that memory, and the others are its views."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from exjax.frontends.common.storage import AS_STRIDED, as_memory
from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable, Variables
from exjax_ir.errors import UnsupportedError

_MAX_WORK = 10_000


class Window(NamedTuple):
    """Where a weight lies in the memory of `owner`, in elements."""

    owner: str
    strides: tuple[int, ...]
    offset: int

    def take(
        self, tensors: Variables, owner: Variable, array: np.ndarray, type: Any, strides: Strides | None
    ) -> Variable:
        """The weight, of this type, as a view of its owner, whose `array` has the strides."""
        memory = as_memory(tensors, owner, _memory_order(array))
        window = {"size": type.shape, "stride": self.strides, "storage_offset": self.offset}
        return tensors.view(memory, AS_STRIDED, type, strides, **window)


def find_windows(
    written: Collection[str], weights: Mapping[str, np.ndarray]
) -> tuple[dict[str, Window], dict[str, np.ndarray]]:
    """The weights that become views; and new ones, for memory that no weight holds all of."""
    windows, spans = {}, {}
    for group in _groups(written, weights):
        arrays = [weights[name] for name in group]
        starts, ends = zip(*map(byte_bounds, arrays))
        start, end, size = min(starts), max(ends), arrays[0].itemsize
        if any(array.dtype != arrays[0].dtype for array in arrays):
            raise UnsupportedError(f"{' and '.join(map(repr, group))} share written memory, but not a dtype; clone one")
        owner = next((name for name in group if _fills(weights[name], start, end)), "")
        if not owner:
            first = min(arrays, key=byte_bounds)
            owner = "+".join(group)
            spans[owner] = np.lib.stride_tricks.as_strided(first, [(end - start) // size], [size]).copy()
        for name, array in zip(group, arrays):
            if name != owner:
                strides = tuple(stride // size for stride in array.strides)
                windows[name] = Window(owner, strides, (byte_bounds(array)[0] - start) // size)
    return windows, spans


def _groups(written: Collection[str], weights: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Weights whose ranges of addresses overlap, where a written one has an element in common with another."""
    runs: list[list[str]] = []
    reach = 0
    for (start, end), name in sorted((byte_bounds(array), name) for name, array in weights.items() if array.size):
        if start >= reach:
            runs.append([])
        runs[-1].append(name)
        reach = max(reach, end)
    places = {name: place for place, name in enumerate(weights)}
    return [
        sorted(run, key=places.__getitem__)
        for run in runs
        if any(
            _overlap(weights[name], weights[other]) for name in run if name in written for other in run if other != name
        )
    ]


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _fills(array: np.ndarray, start: int, end: int) -> bool:
    return byte_bounds(array) == (start, end) and array.transpose(_memory_order(array)).flags.c_contiguous


def _memory_order(array: np.ndarray) -> tuple[int, ...]:
    return tuple(sorted(range(array.ndim), key=lambda dim: -array.strides[dim]))
