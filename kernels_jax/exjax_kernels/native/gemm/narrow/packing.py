"""How narrow weights are held."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.language.kernel import Shape, ceil_div, round_up

_BITS = {"bfloat16": 16, "int8": 8, "uint8": 4}


@dataclass(frozen=True)
class Format:
    """A weight of bfloat16, of int8, or of uint8 that holds two int4 as `exjax.unpack_int4` reads them.

    Integers have `groups` scales in each row, and perhaps as many zero points. Those are their dtypes.
    """

    dtype: np.dtype
    scales: np.dtype | None = None
    zero_points: np.dtype | None = None
    groups: int = 1

    @staticmethod
    def of(weight: Any, scales: Any, zero_points: Any) -> "Format":
        """From arrays or types, before they are packed."""
        scale, zero_point = (None if array is None else np.dtype(array.dtype) for array in (scales, zero_points))
        return Format(np.dtype(weight.dtype), scale, zero_point, 1 if scales is None else scales.shape[1])

    @property
    def bits(self) -> int:
        return _BITS[self.dtype.name]

    @property
    def parameters(self) -> list[np.dtype]:
        return [dtype for dtype in (self.scales, self.zero_points) if dtype is not None]

    @property
    def per_word(self) -> int:
        return 32 // self.bits


@dataclass(frozen=True)
class WordPanels:
    """A matrix as (panels, words, width, elements): `Panels` of the 32-bit words of its rows.

    So a lane holds neighbours in one row. Rows are filled with zeros to a multiple of `multiple` elements.
    """

    width: int
    multiple: int
    elements: int

    def array_shape(self, shape: Shape) -> Shape:
        words = round_up(shape[1], self.multiple) // self.elements
        return ceil_div(shape[0], self.width), words, self.width, self.elements

    def pack(self, weight: Any) -> Any:
        library: Any = np if isinstance(weight, np.ndarray) else jnp
        padding = -weight.shape[1] % self.multiple
        rows = library.pad(weight, [(0, 0), (0, padding)]) if padding else weight
        words = (np.ascontiguousarray(rows) if library is np else rows).view(np.int32)
        return Panels(self.width).pack(words).view(weight.dtype).reshape(self.array_shape(weight.shape))

    def unpack(self, array: Any, shape: Shape) -> Any:
        panels, words, width, elements = array.shape
        return array.swapaxes(1, 2).reshape(panels * width, words * elements)[: shape[0], : shape[1]]

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        words = array[numbers // self.width, :, numbers % self.width]
        return words.reshape(*numbers.shape, array.shape[1] * self.elements)[..., : shape[1]]
