"""From a layer's integer sums to its stored result."""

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

    def storing(
        self, operands: Sequence[Pointer], result: Pointer, column: Index, mask: Mask | None, shift: int = 0
    ) -> Callable[[Index, Ints | Vector], None]:
        """A function of a row and its sums, for one vector of columns.

        Sums in floats are those of centred bytes. Sums in integers are those of the bytes plus `shift`.
        """
        scales, sums, bias = operands[0].load(column, mask), operands[1].load_ints(column, mask), operands[2]
        factors, offsets, biases = scales * self.scale, sums * (self.zero_point + shift), bias.load(column, mask)
        others = list(zip(operands[3:], (*self.grids, *self.extras)))

        def store(row: Index, totals: Ints | Vector) -> None:
            values = [read_extra(array, shape, self.result, row, column, mask) for array, shape in others]
            factor = scales * values[0] if self.grids else factors
            offset = sums * (values[1].rounded() + shift) if self.grids else offsets
            x = fma(Vector.of(totals - offset if isinstance(totals, Ints) else totals), factor, biases)
            value = self.epilogue(requantize(x, *self.output) if self.output else x, *values[len(self.grids) :])
            result.store(row * self.result[-1] + column, value, mask)

        return store
