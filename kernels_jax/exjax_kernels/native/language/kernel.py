"""What a kernel is."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from exjax_kernels.native.language.values import Index, Int, Pointer
from exjax_kernels.native.runtime.cpu import Cpu

if TYPE_CHECKING:
    from exjax_kernels.native.language.scratch import Scratch, ScratchLayout

Shape = tuple[int, ...]

LINE = 16  # floats in a line of the cache
_LARGEST_SIZE = 2**31 - 1  # a kernel multiplies two sizes, such as a window and its dilation, in 64 bits

# A thread is worth having for this many vector instructions: a few microseconds.
_COST_PER_THREAD = 16_000


class _Typed(tuple[int, ...]):
    dtype: np.dtype

    def __new__(cls, shape: Sequence[int], dtype: DTypeLike | None = None) -> Self:
        self = super().__new__(cls, shape)
        self.dtype = np.dtype(dtype)
        return self

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.dtype == dtype_of(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self)}"


def typed(shape: Sequence[int], dtype: DTypeLike) -> Shape:
    """A shape that also tells its array's dtype. A plain tuple, such as a slice of this one, tells float32."""
    return tuple(shape) if np.dtype(dtype) == np.float32 else _Typed(shape, dtype)


def shape_of(array: Any) -> Shape:
    return typed(array.shape, array.dtype)


def dtype_of(shape: object) -> np.dtype:
    return shape.dtype if isinstance(shape, _Typed) else np.dtype(np.float32)


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """A frozen dataclass of sizes and options, from which the code follows. Equal kernels share their code.

    Its arrays are dense, and float32 unless their shapes are `typed`. Its work is split into items, which run in any
    order and on any thread, so each writes its own part of the results.
    """

    cpu: Cpu = field(kw_only=True)

    is_in_place: ClassVar[bool] = False  # the first result starts as the first operand, whose memory XLA may give it

    @property
    @abc.abstractmethod
    def operands(self) -> Sequence[Shape]: ...

    @property
    @abc.abstractmethod
    def results(self) -> Sequence[Shape]: ...

    @property
    @abc.abstractmethod
    def items(self) -> int: ...

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """Roughly how many vector instructions all the items take."""

    @property
    def scratch(self) -> ScratchLayout:
        """The memory that each thread needs for itself."""
        return {}

    @abc.abstractmethod
    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        """Writes the code for one item."""

    @property
    def threads(self) -> int:
        return max(1, min(self.cpu.threads, self.items, self.cost // _COST_PER_THREAD))


def check_sizes(what: str, *sizes: Any, least: int = 0, most: int = _LARGEST_SIZE) -> None:
    """For numbers from a model, before any arithmetic on them. Only Python's integers will do: NumPy's wrap."""
    for size in sizes:
        if type(size) is not int or not least <= size <= most:
            raise ValueError(f"{what} must be integers from {least} to {most}, not {size!r}")


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_part(size: int, most: int) -> int:
    """The size of the fewest equal parts that have at most `most` each."""
    return ceil_div(size, ceil_div(size, most)) if size else 1


def unravel(index: Index, sizes: Sequence[int]) -> list[Any]:
    """Coordinates in row-major order. Along an axis of size one, that is a plain zero."""
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    quotients = [0 if size == 1 else index if stride == 1 else index // stride for size, stride in zip(sizes, strides)]
    return [q if math.prod(sizes[:axis]) == 1 else q % sizes[axis] for axis, q in enumerate(quotients)]
