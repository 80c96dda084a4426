"""A thread's own memory, laid out by name."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from exjax_kernels.native.language.control import when
from exjax_kernels.native.language.kernel import LINE, Shape, dtype_of, round_up
from exjax_kernels.native.language.values import Bool, Index, Pointer

# Named parts, each a number of floats or a shape, which may be `typed`.
ScratchLayout = dict[str, int | Shape]


def scratch_floats(layout: ScratchLayout) -> int:
    """The size of all the parts, and of a first line for the number that the scratch holds."""
    floats = sum(map(_floats, layout.values()))
    return LINE + floats if floats else 0


def _floats(part: int | Shape) -> int:
    """In whole lines of the cache."""
    elements = part if isinstance(part, int) else math.prod(part)
    return round_up(elements * dtype_of(part).itemsize, 4 * LINE) // 4


class Scratch:
    """A pointer to each part of a layout, as an attribute of that name.

    A thread's items find what its earlier ones left, and its first item finds anything. So that items can share a
    block of work, such as rows that were copied, the scratch holds one number. At first it holds none, since
    the runtime writes -1 there.
    """

    def __init__(self, layout: ScratchLayout, start: Pointer) -> None:
        self._layout, self._start = layout, start
        self._offsets = dict(zip(layout, itertools.accumulate(map(_floats, layout.values()), initial=LINE)))

    def __getattr__(self, name: str) -> Pointer:
        if name not in self._layout:
            raise AttributeError(f"The scratch has no part {name!r}, only {list(self._layout)}")
        return (self._start + self._offsets[name]).view(dtype_of(self._layout[name]))

    def holds(self, number: Index) -> Bool:
        return self._start.view(np.int32).load_int().equals(number)

    def hold(self, number: Index) -> None:
        self._start.view(np.int32).store_int(0, number)

    @contextlib.contextmanager
    def unless_held(self, number: Index) -> Iterator[None]:
        """`with scratch.unless_held(block):` fills the scratch for a block, unless the thread's last item did."""
        with when(~self.holds(number)):
            self.hold(number)
            yield
