"""From a layer's integer sums to its stored result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exjax_kernels.native.epilogue import IDENTITY, Epilogue, read_extra
from exjax_kernels.native.functions import fma
from exjax_kernels.native.kernel import Shape, shape_of, typed
from exjax_kernels.native.language import Index, Ints, Mask, Pointer, Vector
from exjax_kernels.native.quantized.steps import requantize

# The scale, the zero point, the bounds and the dtype of a result in bytes.
Grid = tuple[float, int, int, int, Any]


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

    def zero_point_of(self, operands: Sequence[Pointer], row: Index) -> Ints | int:
        return self._of_row(operands, 1, row).rounded() if self.grids else self.zero_point

    def _of_row(self, operands: Sequence[Pointer], number: int, row: Index) -> Vector:
        return operands[3 + number].splat(row if math.prod(self.grids[number]) > 1 else 0)

    def storing(
        self, operands: Sequence[Pointer], result: Pointer, column: Index, mask: Mask | None, zero: Callable[[Any], Any]
    ) -> Callable[[Index, Ints | Vector], None]:
        """A function of a row and its sums, for one vector of columns.

        `zero` gives what has become of the zero point in the values that were multiplied. In floats it must be gone.
        """
        scales, sums, bias = operands[0].load(column, mask), operands[1].load_ints(column, mask), operands[2]
        factors, offsets, biases = scales * self.scale, sums * zero(self.zero_point), bias.load(column, mask)
        extras = list(zip(operands[3 + len(self.grids) :], self.extras))

        def store(row: Index, totals: Ints | Vector) -> None:
            if isinstance(totals, Ints):
                is_fixed = not self.grids and zero(self.zero_point)
                totals -= sums * zero(self.zero_point_of(operands, row)) if self.grids else offsets if is_fixed else 0
            x = fma(Vector.of(totals), scales * self._of_row(operands, 0, row) if self.grids else factors, biases)
            others = [read_extra(array, shape, self.result, row, column, mask) for array, shape in extras]
            value = self.epilogue(requantize(x, *self.output) if self.output else x, *others)
            result.store(row * self.result[-1] + column, value, mask)

        return store
