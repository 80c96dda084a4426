"""The left side of a product: where each row's values lie."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass

from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.values import Bool, Index, Pointer

Reader = Callable[[Index], list[Pointer]]


class Rows(abc.ABC):
    """A row is `taps` runs of `run` floats, which lie `spacing` apart.

    There is one product of `count` rows for each group and phase. A group has its own weights and its own columns of
    the result. A phase has its own rows of the result, and may use only some of the taps.
    """

    input: Shape
    groups: int = 1

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    @abc.abstractmethod
    def run(self) -> int: ...

    @property
    def taps(self) -> int:
        return 1

    @property
    def spacing(self) -> int:
        return 1

    @property
    def phases(self) -> int:
        return 1

    @abc.abstractmethod
    def reader(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        """A function from a tap to where its run starts, for each of `height` rows from `top`."""

    def uses(self, tap: Index, phase: Index) -> Bool | bool:
        return True

    def destination(self, row: Index, phase: Index) -> tuple[Index, Bool | bool]:
        """The row of the result, and whether there is one."""
        return row, True


@dataclass(frozen=True)
class Matrix(Rows):
    input: Shape

    @property
    def count(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def run(self) -> int:
        return self.input[-1]

    def reader(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        first = x + top * self.run
        return lambda tap: [first + row * self.run for row in range(height)]
