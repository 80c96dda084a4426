"""Weights that take no memory until they are read, such as a stack of experts that lie apart in a checkpoint."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exjax._support.mapped import files_of
from exjax_ir.arrays import to_numpy

BLOCK_BYTES = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class Deferred(np.lib.mixins.NDArrayOperatorsMixin):
    """An array whose `rows(start, stop)`, a range of its first axis, are computed from `sources` at each reading.

    A range of rows costs only those rows. For anything else that an array can do, all of it is computed.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int, int], np.ndarray]
    sources: Sequence[Any] = ()

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice) and (span := range(len(self))[first]) and span.step == 1:
            return self.rows(span.start, span.stop)[(slice(None), *rest)]
        if type(first) is int:
            row = range(len(self))[first]
            return self.rows(row, row + 1)[(0, *rest)]
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for start, block in blocks(self):
            whole[start : start + len(block)] = block
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if any(isinstance(target, Deferred) for target in options.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Deferred) else x for x in operands), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<deferred {self.dtype.name}{list(self.shape)}>"


class Stacked(Deferred):
    """Its rows are its `sources`, so a part of each row costs only that part."""

    def __init__(self, weights: Sequence[Any], dtype: Any) -> None:
        rows = [as_type(weight, dtype) for weight in weights]
        super().__init__((len(rows), *rows[0].shape), dtype, lambda start, stop: np.stack(rows[start:stop]), rows)


class Joined(Deferred):
    """Its `sources` follow each other along `axis`, so a part of it costs only the parts of them that it covers."""

    def __init__(self, weights: Sequence[Any], axis: int, dtype: Any) -> None:
        parts = [as_type(weight, dtype) for weight in weights]
        shape = [*parts[0].shape]
        shape[axis] = sum(part.shape[axis] for part in parts)
        starts = [0, *itertools.accumulate(len(part) for part in parts)]

        def rows(start: int, stop: int) -> np.ndarray:
            if axis:
                return np.concatenate([part[start:stop] for part in parts], axis)
            reached = [(part, at) for part, at in zip(parts, starts) if at < stop and start < at + len(part)]
            pieces = [part[max(start - at, 0) : stop - at] for part, at in reached]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        super().__init__(tuple(shape), dtype, rows, parts)
        self.axis = axis


def as_type(weight: Any, dtype: Any) -> Any:
    """The weight in another dtype, to which it is cast only as it is read."""
    if weight.dtype == dtype:
        return weight
    if not weight.ndim:
        return np.asarray(weight, dtype)
    if isinstance(weight, Stacked):
        return Stacked(weight.sources, dtype)
    if isinstance(weight, Joined):
        return Joined(weight.sources, weight.axis, dtype)
    return Deferred(weight.shape, dtype, lambda start, stop: np.asarray(weight[start:stop], dtype), [weight])


def blocks(weight: Any, size: int = BLOCK_BYTES) -> Iterator[tuple[int, np.ndarray]]:
    """Rows of about `size` bytes at a time, after the index of the first. A scalar is one row.

    The weight's files are checked, and their pages are released after each block, so that they do not add up.
    """
    if not isinstance(weight, Deferred):
        weight = np.atleast_1d(to_numpy(weight))
    files, count = files_of(weight), max(len(weight) * size // max(weight.nbytes, 1), 1)
    for file in files:
        file.check()
    for start in range(0, len(weight), count):
        yield start, weight[start : start + count]
        for file in files:
            file.release()
    for file in files:
        file.check_unchanged()
