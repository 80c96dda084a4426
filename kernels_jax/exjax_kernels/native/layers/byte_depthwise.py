"""Depthwise convolution of bytes (batch, *space, channels).

A register holds one tap of four vectors of channels. Taps are interleaved until a channel's lie side by side, as a dot
product wants them. That is quick only within 16 bytes, so the sums come out in another order, which the store undoes.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exjax_kernels.native.gemm.microkernels.bytes import WORD
from exjax_kernels.native.gemm.store import Strip
from exjax_kernels.native.gemm.weights import Packed
from exjax_kernels.native.language.byte_moves import factor_dtype, interleave, load_bytes, moved
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.dots import (
    INT8,
    UINT8,
    dot_bytes,
    dot_pairs,
    nibbles,
    on_bytes,
    on_pairs,
    pair_products,
)
from exjax_kernels.native.language.functions import filled, first_lanes, smaller, where
from exjax_kernels.native.language.kernel import ceil_div, dtype_of, even_part, typed, unravel
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Ints, Pointer
from exjax_kernels.native.language.vector_loops import share
from exjax_kernels.native.layers.convolution_base import ConvolutionKernel
from exjax_kernels.native.layers.geometry import pixel

MOST_TAPS = 64  # each is written out
_PIXELS = 128  # of an item, which share the interleaving of the weights
_NIBBLE_TAPS = 16  # whose products of a uint8 and at most 8 fit in 16 bits


@dataclass(frozen=True)
class ByteDepthwise(ConvolutionKernel):
    """An item is some stretches of lines, and a cache line of channels. The weight is (1, 1, taps, channels)."""

    @property
    def taps(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(0, axis.span, axis.dilation) for axis in self.axes)))

    @property
    def chunk(self) -> int:
        """The channels in a register."""
        return min(self.channels, WORD * self.cpu.lanes)

    @property
    def part(self) -> int:
        """An item's channels. The last part takes what is left, so that chunks overlap only within an item."""
        return max(64, WORD * self.cpu.lanes)

    @property
    def stretch(self) -> int:
        return even_part(self.axes[-1].outputs, _PIXELS)

    @property
    def stretches(self) -> list[int]:
        return [*self.output.shape[:-2], ceil_div(self.axes[-1].outputs, self.stretch)]

    @property
    def step(self) -> int:
        return even_part(math.prod(self.stretches), ceil_div(_PIXELS, self.stretch))

    @property
    def item_counts(self) -> list[int]:
        return [ceil_div(math.prod(self.stretches), self.step), max(1, self.channels // self.part)]

    @property
    def weights(self) -> Packed:
        return Packed(self.channels, (typed((len(self.taps), self.channels), np.int8),))

    @property
    def items(self) -> int:
        return math.prod(self.item_counts)

    @property
    def cost(self) -> int:
        return math.prod(self.output.shape) // self.cpu.lanes * (2 * len(self.taps) + self.output.cost)

    def shifted(self, zero_point: int) -> int:
        return moved(zero_point, dtype_of(self.input), factor_dtype(self.cpu))

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        x, weight, writer = operands[0], operands[1], self.writer(operands, results[0])
        band, part = map(Int.of, unravel(item, self.item_counts))
        stop = where(part + 1 < self.item_counts[1], (part + 1) * self.part, self.channels)
        byte, outputs, lanes = factor_dtype(self.cpu), self.axes[-1].outputs, self.cpu.lanes
        for start in loop(part * self.part, stop, self.chunk):
            channel = smaller(start, self.channels - self.chunk)
            taps = [weight + (channel + tap * self.channels) for tap in range(len(self.taps))]
            weights = self._prepared([load_bytes(tap, self.chunk, weight.dtype) for tap in taps])
            masks = [first_lanes(self.chunk - at) for at in range(0, self.chunk, lanes)]
            strip = Strip(writer, channel, masks, is_interleaved=True)
            for number in share(band, self.step, math.prod(self.stretches)):
                image, *position, stretch = unravel(number, self.stretches)
                line, first = number // self.stretches[-1], stretch * self.stretch
                for column in loop(first, smaller(first + self.stretch, outputs)):
                    window = self._window(x + channel, image, [*position, column])
                    sums = self._sums([load_bytes(tap, self.chunk, byte) for tap in window], weights)
                    strip.write(line * outputs + column, sums)

    def _window(self, x: Pointer, image: Index, position: Sequence[Index]) -> list[Pointer]:
        space = [axis.size for axis in self.axes]
        corner = [at * axis.stride - axis.low for at, axis in zip(position, self.axes)]
        start = x + pixel(image, corner, space) * self.channels
        padding, pointers = filled(self.chunk, self.output.zero_point, dtype_of(self.input)), []
        for tap in self.taps:
            pointer = start + pixel(0, tap, space) * self.channels
            for at, shift, axis in zip(corner, tap, self.axes):
                if shift < axis.low or (axis.outputs - 1) * axis.stride + shift >= axis.low + axis.size:
                    pointer = where(Int.of(at + shift).within(axis.size), pointer, padding)
            pointers.append(pointer)
        return pointers

    @property
    def _by_nibbles(self) -> bool:
        """Without VNNI, sums of whole products would overflow 16 bits. Those with half a weight do not."""
        return self.cpu.is_x86 and not self.cpu.byte_dot

    def _prepared(self, taps: list[Ints]) -> list[list[list[Ints]]]:
        """The weights in words; or in pairs, their low nibbles and their high ones, each from -8 to 8."""
        if not self._by_nibbles:
            return [_words(taps, Ints.of(0))]
        low = [on_bytes("sub", nibbles(tap ^ 0x08080808)[0], Ints.of(0x08080808)) for tap in taps]
        rounded_down = [on_bytes("sub", nibbles(tap ^ 0x80808080)[1], Ints.of(0x08080808)) for tap in taps]
        high = [on_bytes("add", down, (tap >> 3) & 0x01010101) for down, tap in zip(rounded_down, taps)]
        return [_pairs(plane, Ints.of(0)) for plane in (low, high)]

    def _sums(self, taps: list[Ints], weights: list[list[list[Ints]]]) -> list[Ints]:
        if not self._by_nibbles:
            byte_range = UINT8 if factor_dtype(self.cpu) == np.uint8 else INT8
            return [dot_bytes(Ints.of(0), a, b, byte_range, INT8) for a, b in zip(_words(taps, taps[-1]), weights[0])]
        sums: list[Ints] = []
        for inputs, *planes in zip(_pairs(taps, taps[-1]), *weights):
            products = [list(map(pair_products, inputs, plane)) for plane in planes]
            parts = []
            for start in range(0, len(inputs), _NIBBLE_TAPS // 2):
                runs = (terms[start : start + _NIBBLE_TAPS // 2] for terms in products)
                low, high = (functools.reduce(functools.partial(on_pairs, "add"), run) for run in runs)
                parts.append([dot_pairs(pair, Ints.of(16 << 16 | 1)) for pair in interleave(low, high, 2)])
            sums += [functools.reduce(operator.add, terms) for terms in zip(*parts)]
        return sums


def _pairs(taps: list[Ints], spare: Ints, size: int = 1) -> list[list[Ints]]:
    """For each half of the channels, the taps two by two. `spare` makes up an odd number."""
    return [list(half) for half in zip(*(interleave(a, b, size) for a, b in zip(taps[::2], [*taps[1::2], spare])))]


def _words(taps: list[Ints], spare: Ints) -> list[list[Ints]]:
    """For each quarter of the channels, the taps four by four."""
    return [quarter for half in _pairs(taps, spare) for quarter in _pairs(half, spare, 2)]
