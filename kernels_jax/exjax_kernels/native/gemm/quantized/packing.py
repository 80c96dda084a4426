"""int8 weights in the order in which products of bytes read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.language.kernel import Shape, ceil_div

WORD = 4  # bytes of the depth that a lane takes at a step


@dataclass(frozen=True)
class BytePanels:
    """An array of (groups, panels, steps, width, 4): `Panels` in which a lane has four of a column's weights.

    With `is_unsigned` each has 128 added, and is to be read as a uint8.
    """

    width: int
    groups: int = 1
    is_unsigned: bool = False

    def array_shape(self, shape: Shape) -> Shape:
        groups, panels, depth, width = self._plain.array_shape(shape)
        return groups, panels, ceil_div(depth, WORD), width, WORD

    def pack(self, weight: Any) -> Any:
        groups, panels, steps, width, _ = self.array_shape(weight.shape)
        plain = self._plain.pack(weight)
        padded = plain.__array_namespace__().pad(plain, [(0, 0), (0, 0), (0, -plain.shape[2] % WORD), (0, 0)])
        return self._flipped(padded.reshape(groups, panels, steps, WORD, width).swapaxes(3, 4).copy())

    def unpack(self, array: Any, shape: Shape) -> Any:
        groups, panels, depth, width = self._plain.array_shape(shape)
        plain = self._flipped(array).swapaxes(3, 4).reshape(groups, panels, -1, width)
        return self._plain.unpack(plain[:, :, :depth], shape)

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        """Of a matrix."""
        words = self._flipped(array[0, numbers // self.width, :, numbers % self.width])
        return words.reshape(*numbers.shape, array.shape[2] * WORD)[..., : shape[1]]

    @property
    def _plain(self) -> Panels:
        return Panels(self.width, self.groups)

    def _flipped(self, array: Any) -> Any:
        return array ^ np.int8(-128) if self.is_unsigned else array
