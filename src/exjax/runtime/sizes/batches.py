"""Serving a batch of a new size in parts, with the code for the sizes that have been compiled."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

Execute = Callable[[Sequence[Any]], list[Any]]

# A power of two is compiled once others have stood in for it this long, or would have to this often in one call.
_PATIENCE_SECONDS, _MOST_PARTS = 1.0, 128


class Batches:
    """For a program whose rows never mix. `axes` has the batch's axis, or `None`, in each input and in each output."""

    def __init__(self, name: str, axes: tuple[list[Any], list[Any]], fits: Callable[[Mapping[str, int]], bool]) -> None:
        self.name, (self._input_axes, self._output_axes), self._fits = name, axes, fits
        self.may_compile = True
        self._known: dict[Hashable, frozenset[int]] = defaultdict(frozenset)
        self._waited: Counter[Hashable] = Counter()

    def note(self, sizes: Mapping[str, int]) -> None:
        """There is code for these sizes."""
        self._known[self._others(sizes)] |= {sizes[self.name]} - {0}

    def knows(self, sizes: Mapping[str, int]) -> bool:
        return sizes[self.name] in self._known[self._others(sizes)]

    def __call__(self, execute: Execute, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        """Outputs that were joined are NumPy arrays."""
        others, count = self._others(sizes), sizes[self.name]
        if count in self._known[others] or not self._known[others] or not count:
            outputs = execute(inputs)
            self.note(sizes)
            return outputs
        inputs = [value if axis is None else np.asarray(value) for value, axis in zip(inputs, self._input_axes)]
        powers = [
            2**n for n in range(count.bit_length() + 1) if self.may_compile and self._fits({**sizes, self.name: 2**n})
        ]
        parts, start = [], 0
        while (left := count - start) > 0:
            known, began = self._known[others], time.perf_counter()
            size, best = (_choose(options, left, count) for options in (known, [*known, *powers]))
            if self._waited[others, best] > _PATIENCE_SECONDS or left > _MOST_PARTS * size:
                size = best
            # The last row fills up a part, since it is sure to be valid.
            rows = np.minimum(np.arange(start, start + size), count - 1)
            outputs = execute([x if axis is None else x.take(rows, axis) for x, axis in zip(inputs, self._input_axes)])
            parts.append([_first(x, axis, min(size, left), size) for x, axis in zip(outputs, self._output_axes)])
            if size != best:
                self._waited[others, best] += time.perf_counter() - began  # type: ignore[assignment]
            elif size not in known:
                self.note({**sizes, self.name: size})
            start += size
        return [xs[0] if axis is None else np.concatenate(xs, axis) for xs, axis in zip(zip(*parts), self._output_axes)]

    def _others(self, sizes: Mapping[str, int]) -> Hashable:
        return frozenset(item for item in sizes.items() if item[0] != self.name)


def _choose(options: Collection[int], left: int, count: int) -> int:
    """The size of the next part: one that takes all that is left, unless that wastes over a quarter of the batch."""
    above = min((size for size in options if size >= left), default=0)
    below = max((size for size in options if size < left), default=0)
    return above if above and (not below or 4 * (above - left) <= count) else below


def _first(output: Any, axis: int | None, rows: int, size: int) -> Any:
    if axis is None:
        return output
    return np.asarray(output)[(*[slice(None)] * axis, slice(output.shape[axis] // size * rows))]
