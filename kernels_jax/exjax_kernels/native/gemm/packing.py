"""Weights in the order in which products read them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax_ir.quantization import Quantization
from exjax_kernels.native.language.kernel import Shape, ceil_div, round_up
from exjax_kernels.native.runtime.memory import aligned_zeros


@dataclass(frozen=True)
class Panels:
    """An array of (groups, panels, depth, width): each panel has all the weights of `width` output channels.

    Depth runs over the window and then the input channels, or with `channels_first` the other way round. The last
    panel of a group is filled with zeros, and so is the depth up to a `multiple`. A weight is
    (outputs, inputs / groups, *window), as PyTorch has it, or with `transposed` (inputs, outputs / groups, *window).

    Each panel may be cut lengthwise into `stripes`. The array then has the first stripes of all panels, then the second
    ones, and so on: (stripes * groups, panels, depth, width / stripes).
    """

    width: int
    groups: int = 1
    channels_first: bool = False
    transposed: bool = False
    multiple: int = 1
    stripes: int = 1

    def array_shape(self, shape: Shape) -> Shape:
        groups, columns, *depth = self._ordered_shape(shape)
        padded_depth = round_up(math.prod(depth), self.multiple)
        return self.stripes * groups, ceil_div(columns, self.width), padded_depth, self.width // self.stripes

    def pack(self, weight: Any) -> Any:
        _, panels, depth, lanes = shape = self.array_shape(weight.shape)
        if isinstance(weight, np.ndarray):
            packed = aligned_zeros(shape, weight.dtype)
            self.write(packed, range(self.groups), weight)
            return packed
        groups, columns, *rest = self._ordered_shape(weight.shape)
        used = math.prod(rest)
        rows = self._ordered(weight).reshape(groups, columns, used)
        padded = jnp.pad(rows, [(0, 0), (0, -columns % self.width), (0, depth - used)])
        return padded.reshape(groups, panels, self.stripes, lanes, depth).transpose(2, 0, 1, 4, 3).reshape(shape)

    def write(self, array: np.ndarray, groups: range, weight: np.ndarray) -> None:
        """Through views alone, so that it makes no array."""
        ordered = replace(self, groups=len(groups))._ordered(weight)
        (count, columns, *rest), (_, panels, _, lanes), width = ordered.shape, array.shape, self.width
        whole = columns // width
        of_whole_panels = ordered[:, : whole * width].reshape(count, whole, width, *rest)
        last = ordered[:, whole * width :]
        for first, stripe in zip(range(0, width, lanes), np.split(array, self.stripes)):
            own = stripe[groups.start : groups.stop, :, : math.prod(rest)]
            target = np.moveaxis(own.reshape(count, panels, *rest, lanes), -1, 2)
            target[:, :whole] = of_whole_panels[:, :, first : first + lanes]
            target[:, whole:, : max(0, last.shape[1] - first)] = last[:, None, first : first + lanes]

    def unpack(self, array: Any, shape: Shape) -> Any:
        _, panels, depth, lanes = self.array_shape(shape)
        groups, count, *rest = ordered = self._ordered_shape(shape)
        columns = array.reshape(self.stripes, groups, panels, depth, lanes).transpose(1, 2, 0, 4, 3)
        columns = columns.reshape(groups, panels * self.width, depth)[:, :count, : math.prod(rest)]
        return columns.reshape(ordered).transpose(np.argsort(self._order(shape)).tolist()).reshape(shape)

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        """Of a matrix."""
        return _rows(array, numbers, self.width)[..., : shape[1]]

    def _ordered(self, weight: Any) -> Any:
        return weight.reshape(self._grouped_shape(weight.shape)).transpose(self._order(weight.shape))

    def _grouped_shape(self, shape: Shape) -> Shape:
        return self.groups, shape[0] // self.groups, *shape[1:]

    def _order(self, shape: Shape) -> Shape:
        outputs, inputs = (2, 1) if self.transposed else (1, 2)
        window = range(3, len(shape) + 1)
        return (0, outputs, inputs, *window) if self.channels_first else (0, outputs, *window, inputs)

    def _ordered_shape(self, shape: Shape) -> Shape:
        grouped = self._grouped_shape(shape)
        return tuple(grouped[axis] for axis in self._order(shape))


@dataclass(frozen=True)
class WordPanels:
    """For a narrow `dtype`: an array of (groups, panels, words, width, elements), which is `Panels` of 32-bit words.

    So a lane holds neighbouring weights of one output channel. Zeros fill the depth up to a `multiple` of words. With
    `is_unsigned` each int8 has 128 added, and is to be read as a uint8. Bytes may come in chunks of several: four such
    are then interleaved, so that a word has a byte of each.
    """

    width: int
    groups: int
    dtype: np.dtype
    multiple: int = 1
    is_unsigned: bool = False
    chunk: int = 1
    stripes: int = 1

    @property
    def _panels(self) -> Panels:
        return Panels(self.width, self.groups, stripes=self.stripes)

    def array_shape(self, shape: Shape) -> Shape:
        elements = 4 // self.dtype.itemsize
        words = round_up(ceil_div(math.prod(shape[1:]), elements), self.multiple)
        return *self._panels.array_shape((shape[0], words)), elements

    def pack(self, weight: Any) -> Any:
        return self._panels.pack(self._words(weight)).view(weight.dtype).reshape(self.array_shape(weight.shape))

    def write(self, array: np.ndarray, groups: range, weight: np.ndarray) -> None:
        self._panels.write(array.view(np.int32)[..., 0], groups, self._words(weight))

    def _words(self, weight: Any) -> Any:
        library: Any = np if isinstance(weight, np.ndarray) else jnp
        _, _, words, _, elements = self.array_shape(weight.shape)
        depth = math.prod(weight.shape[1:])
        rows = library.moveaxis(weight, 1, -1).reshape(len(weight), depth)
        if depth < words * elements:
            rows = library.pad(rows, [(0, 0), (0, words * elements - depth)])
        rows = self._flipped(_interleaved(np.ascontiguousarray(rows) if library is np else rows, 4, self.chunk))
        return rows.view(np.int32)

    def unpack(self, array: Any, shape: Shape) -> Any:
        _, panels, words, lanes, elements = array.shape
        rows = array.reshape(self.stripes, self.groups, panels, words, lanes, elements).transpose(1, 2, 0, 4, 3, 5)
        rows = self._restored(rows.reshape(self.groups, panels * self.width, words * elements))
        ordered = rows[:, : shape[0] // self.groups, : math.prod(shape[1:])].reshape(shape[0], *shape[2:], shape[1])
        return ordered.transpose(0, len(shape) - 1, *range(1, len(shape) - 1))

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        """Of a matrix."""
        words = _rows(array, numbers, self.width)
        return self._restored(words.reshape(*numbers.shape, array.shape[2] * array.shape[4]))[..., : shape[1]]

    def _restored(self, rows: Any) -> Any:
        return _interleaved(self._flipped(rows), self.chunk, 4)

    def _flipped(self, array: Any) -> Any:
        return array ^ np.int8(-128) if self.is_unsigned else array


def _rows(array: Any, numbers: Any, width: int) -> Any:
    """Of a matrix in panels of this width, whether or not they are in stripes."""
    lanes = array.shape[3]
    return array[numbers % width // lanes, numbers // width, :, numbers % lanes]


def _interleaved(rows: Any, count: int, length: int) -> Any:
    """Along the last axis, each `count` pieces of this `length` take turns."""
    if 1 in (count, length):
        return rows
    pieces = rows.reshape(-1, count, length)
    # NumPy copies a few long columns several times as fast as it swaps two short axes.
    columns = [pieces[:, piece, place] for place in range(length) for piece in range(count)]
    return (np if isinstance(rows, np.ndarray) else jnp).stack(columns, axis=-1).reshape(rows.shape)


@dataclass(frozen=True)
class BytePanels:
    """`Panels` of a matrix of packed integers, with a byte for each. A table is small, and is read more quickly so."""

    width: int
    groups: int
    quantization: Quantization

    @property
    def _panels(self) -> Panels:
        return Panels(self.width, self.groups)

    def array_shape(self, shape: Shape) -> Shape:
        return self._panels.array_shape(self.quantization.unpacked_shape(shape))

    def pack(self, weight: Any) -> Any:
        return self._panels.pack(self.quantization.unpack(weight).view(weight.dtype))

    def write(self, array: np.ndarray, groups: range, weight: np.ndarray) -> None:
        self._panels.write(array, groups, self.quantization.unpack(weight).view(weight.dtype))

    def unpack(self, array: Any, shape: Shape) -> Any:
        return self._stored(self._panels.unpack(array, self.quantization.unpacked_shape(shape)))

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        return self._stored(self._panels.rows(array, numbers, self.quantization.unpacked_shape(shape)))

    def _stored(self, integers: Any) -> Any:
        return self.quantization.pack(integers.view(self.quantization.dtype))
