"""From a layer's integer sums to its stored result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exjax_kernels.native.emitter import module
from exjax_kernels.native.epilogue import IDENTITY, Epilogue, read_extra
from exjax_kernels.native.functions import fma
from exjax_kernels.native.kernel import Shape, shape_of, typed
from exjax_kernels.native.language import Index, Ints, Mask, Pointer, Vector
from exjax_kernels.native.quantized.moves import store_bytes
from exjax_kernels.native.quantized.steps import BYTES, requantize, unsigned_steps

# The scale, the zero point, the bounds and the dtype of a result in bytes.
Grid = tuple[float, int, int, int, Any]
# Where each vector of columns starts, and its mask.
Columns = Sequence[tuple[Index, Mask | None]]


class Terms(NamedTuple):
    """The arguments of a quantized layer's op, and an epilogue of its result.

    The input's `scale` and `zero_point` are numbers; or float32 arrays, with one value or one for each row.
    """

    scales: Any
    sums: Any
    bias: Any
    scale: Any
    zero_point: Any
    output: Grid | None = None
    epilogue: Epilogue = IDENTITY
    extras: Sequence[Any] = ()

    @property
    def grid_arrays(self) -> list[Any]:
        return [] if isinstance(self.scale, int | float) else [self.scale, self.zero_point]

    @property
    def arrays(self) -> list[Any]:
        return [self.scales, self.sums, self.bias, *self.grid_arrays, *self.extras]

    def finish(self, shape: Shape) -> "Finish":
        grids, extras = (tuple(map(shape_of, arrays)) for arrays in (self.grid_arrays, self.extras))
        scale, zero_point = (1.0, 0) if grids else (float(self.scale), int(self.zero_point))
        dtype = self.output[-1] if self.output and not self.epilogue.steps else self.epilogue.dtype
        return Finish(typed(shape, dtype), scale, zero_point, grids, self.output, self.epilogue, extras)


@dataclass(frozen=True)
class Finish:
    """`Terms`, with shapes in place of arrays."""

    result: Shape
    scale: float
    zero_point: int
    grids: tuple[Shape, ...]
    output: Grid | None
    epilogue: Epilogue
    extras: tuple[Shape, ...]

    @property
    def operands(self) -> list[Shape]:
        channels = self.result[-1:]
        return [channels, typed(channels, np.int32), channels, *self.grids, *self.extras]

    @property
    def cost(self) -> int:
        """For each vector."""
        return 8 + 8 * len(self.epilogue.steps)

    def scale_of(self, operands: Sequence[Pointer], row: Index) -> Vector:
        return self._of_row(operands, 0, row)

    def zero_point_of(self, operands: Sequence[Pointer], row: Index) -> Ints | int:
        return self._of_row(operands, 1, row).rounded() if self.grids else self.zero_point

    def _of_row(self, operands: Sequence[Pointer], number: int, row: Index) -> Vector:
        return operands[3 + number].splat(row if math.prod(self.grids[number]) > 1 else 0)


class Finisher:
    """A `Finish` while its kernel is being written, for some vectors of columns that follow each other.

    `zero` gives what has become of the zero point in the values that were multiplied.
    """

    def __init__(
        self, finish: Finish, operands: Sequence[Pointer], result: Pointer, columns: Columns, zero: Callable[[Any], Any]
    ) -> None:
        self.finish, self.operands, self.result, self.columns, self.zero = finish, operands, result, columns, zero
        self.scales, self.biases = ([array.load(*column) for column in columns] for array in operands[0:3:2])
        self.sums = [operands[1].load_ints(*column) for column in columns]
        self.factors = [scales * finish.scale for scales in self.scales]
        self.offsets = [sums * zero(finish.zero_point) for sums in self.sums]
        # Whether all the vectors are whole, and bytes; and whether the layer's own rounding is the last step.
        self.packs = result.dtype in BYTES and all(mask is None for _, mask in columns)
        self.is_plain = self.packs and not finish.epilogue.steps

    def write(self, row: Index, totals: Sequence[Ints]) -> None:
        """A row's sums for each vector."""
        finish, values = self.finish, []
        for vector, total in enumerate(totals):
            if finish.grids:
                total -= self.sums[vector] * self.zero(finish.zero_point_of(self.operands, row))
            elif self.zero(finish.zero_point):
                total -= self.offsets[vector]
            values.append(self._value(row, vector, Vector.of(total)))
        self._store(row, values, module().cpu.lanes, self.columns)

    def write_rows(self, top: Index, totals: Sequence[Vector]) -> None:
        """Sums that began at minus the offset, for the first vector in each of some rows."""
        values = [self._value(top + row, 0, total) for row, total in enumerate(totals)]
        self._store(top, values, self.finish.result[-1], self.columns[:1] * len(values))

    def _value(self, row: Index, vector: int, total: Vector) -> Any:
        finish = self.finish
        factor = self.scales[vector] * finish.scale_of(self.operands, row) if finish.grids else self.factors[vector]
        x = fma(total, factor, self.biases[vector])
        if finish.output and self.is_plain:
            return unsigned_steps(x, *finish.output)
        extras = zip(self.operands[3 + len(finish.grids) :], finish.extras)
        others = [read_extra(array, shape, finish.result, row, *self.columns[vector]) for array, shape in extras]
        return finish.epilogue(requantize(x, *finish.output) if finish.output else x, *others)

    def _store(self, row: Index, values: list[Any], apart: int, columns: Columns) -> None:
        first = self.result + (row * self.finish.result[-1] + columns[0][0])
        if self.packs:
            store_bytes(values, np.dtype(np.uint8) if self.is_plain else self.result.dtype, first, apart)
            return
        for number, (value, (_, mask)) in enumerate(zip(values, columns)):
            first.store(number * apart, value, mask)
