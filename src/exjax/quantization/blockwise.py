"""Rounding a weight a block at a time, so that neither its floats nor its integers are ever all in memory."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from exjax._support.deferred import Deferred
from exjax._support.spill import Spill
from exjax.quantization.rounding import INT4, INT8, Rounded
from exjax_kernels.native.runtime.cpu import available_threads
from exjax_kernels.workers import Workers

# Rounds some rows of a matrix or of a filter.
Rounding = Callable[[np.ndarray], Rounded]
_BLOCK = 2**22  # values
_MOST_THREADS = 4  # more would only wait for Python's lock


class Parts(NamedTuple):
    """An array with its output channels first, in `size` equal ranges of them; or a stack of `size` matrices."""

    array: Any
    size: int
    is_stack: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a part."""
        first, *rest = self.array.shape
        return tuple(rest) if self.is_stack else (first // self.size, *rest)

    def part(self, index: int) -> Any:
        if self.is_stack:
            return self.array[index]
        height = self.shape[0]
        return self.array if self.size == 1 else self.array[index * height : (index + 1) * height]


def round_in_blocks(parts: Parts, bits: int, rounding_of: Callable[[int], Rounding], spill: Spill) -> Rounded:
    """One matrix, with the rows of all the parts. `rounding_of` a part's index says how to round them.

    A NaN or an infinity gives a scale that is not finite.
    """
    height, *rest = parts.shape
    depth, format = math.prod(rest), INT4 if bits == 4 else INT8
    item = functools.lru_cache(1)(lambda index: (parts.part(index), rounding_of(index)))
    tables: list[Any] = []

    def jobs(start: int, stop: int) -> Iterator[tuple[Rounding, np.ndarray]]:
        while start < stop:
            index, first = divmod(start, height)
            size = min(max(_BLOCK // depth, 1), height - first, stop - start)
            matrix, rounding = item(index)
            yield rounding, matrix[first : first + size]
            start += size

    def integers(start: int, stop: int) -> np.ndarray:
        done = list(_in_threads(jobs(start, stop)))
        tables.extend(block[1:] for block in done)
        return np.concatenate([block.integers for block in done])

    # The spill reads each row once, in order, and releases the pages of the weight's files as it goes.
    shape = format.stored_shape((parts.size * height, depth))
    kept = spill.keep(Deferred(shape, format.stored_dtype, integers, [parts.array]))
    (quantization, *_), *columns = zip(*tables)
    return Rounded(kept, quantization, *(spill.keep(np.concatenate(c)) for c in columns if c[0] is not None))


def _in_threads(jobs: Iterator[tuple[Rounding, np.ndarray]]) -> Iterator[Rounded]:
    """A job is taken only when a thread is about to be free, since it may hold a whole expert."""
    count = min(available_threads(), _MOST_THREADS)
    workers, running = Workers(count), deque[Future[Rounded]]()
    for job in jobs:
        running.append(workers.submit(_quietly, *job))
        if len(running) > count:
            yield running.popleft().result()
    yield from (future.result() for future in running)


def _quietly(rounding: Rounding, rows: np.ndarray) -> Rounded:
    with np.errstate(all="ignore"):
        return rounding(rows)
