"""A thread's own memory, laid out by name."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from exjax_kernels.native.language.control import when
from exjax_kernels.native.language.kernel import LINE, Shape, dtype_of, round_up
from exjax_kernels.native.language.values import Bool, Index, Pointer


class ScratchLayout(int):
    """Named parts, each a number of floats or a shape, which may be `typed`. Each starts on a line of the cache."""

    parts: dict[str, tuple[int, Any]]

    def __new__(cls, **parts: int | Shape) -> Self:
        starts, floats = {}, LINE  # the first line tells what the others hold
        for name, part in parts.items():
            elements = part if isinstance(part, int) else math.prod(part)
            starts[name] = floats, dtype_of(part)
            floats += round_up(elements * dtype_of(part).itemsize, 4 * LINE) // 4
        self = super().__new__(cls, floats if floats > LINE else 0)
        self.parts = starts
        return self


class Scratch:
    """A pointer to each part of a layout, as an attribute of that name.

    A thread's items find what its earlier ones left, and its first item finds anything. So that items can share a
    block of work, such as rows that were copied, the scratch remembers one number. At first it holds none.
    """

    def __init__(self, layout: ScratchLayout, start: Pointer) -> None:
        self._layout, self._start = layout, start

    def __getattr__(self, name: str) -> Pointer:
        if name not in self._layout.parts:
            raise AttributeError(f"The scratch has no part {name!r}, only {list(self._layout.parts)}")
        offset, dtype = self._layout.parts[name]
        return (self._start + offset).view(dtype)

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
