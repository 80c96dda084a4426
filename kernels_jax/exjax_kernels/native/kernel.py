"""What a kernel is."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field

from exjax_kernels.native.cpu import Cpu, current
from exjax_kernels.native.language import Int, Pointer

Shape = tuple[int, ...]

LINE = 16  # floats in a line of the cache

# A thread is worth having for this many vector instructions: a few microseconds.
_COST_PER_THREAD = 16_000


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """A frozen dataclass of sizes and options, from which the code follows. Equal kernels share their code.

    Its arrays are dense and float32. Its work is split into items, which run in any order and on any thread, so each
    writes its own part of the results.
    """

    cpu: Cpu = field(default_factory=current, kw_only=True)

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
    def scratch(self) -> int:
        """How many floats each thread needs for itself. They hold anything when an item starts."""
        return 0

    @abc.abstractmethod
    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        """Writes the code for one item."""

    @property
    def threads(self) -> int:
        return max(1, min(self.cpu.threads, self.items, self.cost // _COST_PER_THREAD))


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
