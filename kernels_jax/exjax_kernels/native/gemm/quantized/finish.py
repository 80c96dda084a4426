"""From a layer's integer sums to its stored result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exjax_kernels.native.gemm.epilogue import IDENTITY, Epilogue, read_extra
from exjax_kernels.native.gemm.quantized.moves import as_interleaved, in_order, store_bytes
from exjax_kernels.native.gemm.quantized.steps import BYTES, requantize, unsigned_steps
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.kernel import Shape, shape_of, typed
from exjax_kernels.native.language.values import Index, Ints, Mask, Pointer, Vector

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
    """A `Finish` while its kernel is being written, for up to four vectors of columns that follow each other.

    `zero` gives what has become of the zero point in the values that were multiplied. The sums may come interleaved.
    """

    def __init__(
        self,
        finish: Finish,
        operands: Sequence[Pointer],
        result: Pointer,
        columns: Columns,
        zero: Callable[[Any], Any],
        is_interleaved: bool = False,
    ) -> None:
        self.finish, self.operands, self.result, self.columns, self.zero = finish, operands, result, columns, zero
        self.is_interleaved, arranged = is_interleaved, as_interleaved if is_interleaved else list
        self.scales, self.biases = (arranged([array.load(*column) for column in columns]) for array in operands[0:3:2])
        self.sums = arranged([operands[1].load_ints(*column) for column in columns])
        self.factors = [scales * finish.scale for scales in self.scales]
        self.offsets = [sums * zero(finish.zero_point) for sums in self.sums]
        self.packs = result.dtype in BYTES and all(mask is None for _, mask in columns)

    def write(self, row: Index, totals: Sequence[Ints]) -> None:
        """A row's sums, for each vector."""
        finish, first = self.finish, self.result + (row * self.finish.result[-1] + self.columns[0][0])
        values = [self._scaled(row, vector, total) for vector, total in enumerate(totals)]
        if self.packs and finish.output and not finish.epilogue.steps and len(values) == len(self.columns):
            steps = [unsigned_steps(x, *finish.output) for x in values]
            store_bytes(steps, np.dtype(np.uint8), first, self.is_interleaved)
            return
        values = in_order(values) if self.is_interleaved else values
        values = [self._finished(row, x, *column) for x, column in zip(values, self.columns)]
        if self.packs:
            store_bytes(values, self.result.dtype, first)
            return
        for vector, (value, (_, mask)) in enumerate(zip(values, self.columns)):
            first.store(vector * module().cpu.lanes, value, mask)

    def _scaled(self, row: Index, vector: int, total: Ints) -> Any:
        finish, factor = self.finish, self.factors[vector]
        if finish.grids:
            total -= self.sums[vector] * self.zero(finish.zero_point_of(self.operands, row))
            factor = self.scales[vector] * finish.scale_of(self.operands, row)
        elif self.zero(finish.zero_point):
            total -= self.offsets[vector]
        return fma(Vector.of(total), factor, self.biases[vector])

    def _finished(self, row: Index, x: Vector, column: Index, mask: Mask | None) -> Any:
        finish = self.finish
        extras = zip(self.operands[3 + len(finish.grids) :], finish.extras)
        others = [read_extra(array, shape, finish.result, row, column, mask) for array, shape in extras]
        return finish.epilogue(requantize(x, *finish.output) if finish.output else x, *others)
