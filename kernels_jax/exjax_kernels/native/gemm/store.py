"""A result of a product: its bias, its epilogue and its store."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from exjax_kernels.native.gemm.epilogue import Epilogue, read_extra
from exjax_kernels.native.language.control import branch
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import first_lanes
from exjax_kernels.native.language.kernel import LINE, Shape
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector

# Each vector of a panel: where it starts in the panel, and its mask.
Columns = list[tuple[int, Mask | None]]


@dataclass(frozen=True)
class Output:
    """`biased` has an entry for each weight that meets in the epilogue. `extras` are its other operands' shapes."""

    shape: Shape
    biased: tuple[bool, ...]
    epilogue: Epilogue
    extras: tuple[Shape, ...]

    @staticmethod
    def of(shape: Shape, biases: Sequence[Any], epilogue: Epilogue, extras: Sequence[Any]) -> "Output":
        biased = tuple(bias is not None for bias in biases)
        return Output(tuple(shape), biased, epilogue, tuple(tuple(extra.shape) for extra in extras))

    def operands(self, packed: Shape) -> list[Shape]:
        """In the order of `arrays`."""
        return [*[packed] * len(self.biased), *[self.shape[-1:]] * sum(self.biased), *self.extras]


def arrays(weights: Sequence[Any], biases: Sequence[Any], extras: Sequence[Any]) -> list[Any]:
    return [*weights, *(bias for bias in biases if bias is not None), *extras]


class Writer:
    """An `Output` while its kernel is being written. It takes its own pointers from `operands`."""

    def __init__(self, output: Output, operands: Iterator[Pointer], result: Pointer) -> None:
        self.output, self.result = output, result
        self.weights = [next(operands) for _ in output.biased]
        self.biases = [next(operands) if biased else None for biased in output.biased]
        self.extras = [(next(operands), shape) for shape in output.extras]

    def write(self, row: Index, column: Index, mask: Mask | None, sums: Sequence[Vector]) -> None:
        """One vector of the result, from each weight's sums. `row` counts along all the axes but the last."""
        value = self._value(row, column, mask, sums, self._biases(column, mask))
        self.result.store(row * self.output.shape[-1] + column, value, mask)

    def write_tile(self, top: Index, panel: Index, sums: Sequence[Sequence[Vector]]) -> None:
        """A panel of some rows, straight from the registers. For one weight in one group."""
        width = len(sums[0]) * module().cpu.lanes
        columns = self.output.shape[-1]
        corner = self.result + (top * columns + panel * width)

        def write(vectors: Columns) -> None:
            for number, (start, mask) in enumerate(vectors):
                column = panel * width + start
                biases = self._biases(column, mask)
                for row, totals in enumerate(sums):
                    value = self._value(top + row, column, mask, [totals[number]], biases)
                    corner.store(row * columns + start, value, mask)

        for_panel(Int.of(panel), width, columns, write)

    def _biases(self, column: Index, mask: Mask | None) -> list[Vector | None]:
        return [None if bias is None else bias.load(column, mask) for bias in self.biases]

    def _value(
        self, row: Index, column: Index, mask: Mask | None, sums: Sequence[Vector], biases: Sequence[Vector | None]
    ) -> Vector:
        sums = [total if bias is None else total + bias for total, bias in zip(sums, biases)]
        extras = [read_extra(array, extra, self.output.shape, row, column, mask) for array, extra in self.extras]
        return self.output.epilogue(*sums, *extras)

    def prefetch(self, row: Index, height: int, column: Index, width: int) -> None:
        """A tile of the result, and of each extra operand that is as large."""
        shape = self.output.shape
        for array in [self.result, *(array for array, extra in self.extras if math.prod(extra) == math.prod(shape))]:
            corner = array + (row * shape[-1] + column)
            for down, across in itertools.product(range(height), range(0, width, LINE)):
                corner.prefetch(down * shape[-1] + across)


def for_panel(panel: Int, width: int, columns: int, body: Callable[[Columns], None]) -> None:
    """Writes the body for whole panels, and again for a partial one, since masks are slow before AVX-512."""
    whole, left = divmod(columns, width)

    def write(count: int) -> None:
        body([(start, first_lanes(count - start)) for start in range(0, count, module().cpu.lanes)])

    branch(panel < whole if whole and left else bool(whole), lambda: write(width), lambda: write(left))
