"""The right side of a product, in panels of columns: packed ahead of time, or prepared in scratch as it is used."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from exjax_kernels.native.gemm.item import Item, Slice, Tile
from exjax_kernels.native.gemm.tiles import Ahead
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.functions import where
from exjax_kernels.native.language.kernel import Shape, ceil_div, dtype_of, typed
from exjax_kernels.native.language.values import Bool, Index, Pointer

_AHEAD = 2048  # bytes by which a lone tile prefetches; half of that in each of several streams


@dataclass(frozen=True)
class Weights(abc.ABC):
    """A microkernel reads a panel as rows of `width` 32-bit words. A word has neighbouring weights of one column."""

    width: int

    # What the choice of blocks goes by. The time is that of fetching or preparing a panel, in products with a tile.
    time: ClassVar[float] = 1.0
    share: ClassVar[float] = 1 / 8  # of L2, for a slice of an item's panels
    is_prepared: ClassVar[bool] = False

    @property
    def bits(self) -> int:
        """Of a weight, as the microkernel reads it."""
        return 32

    @property
    def word(self) -> type:
        return np.float32 if self.bits == 32 else np.int32

    @abc.abstractmethod
    def operands(self, groups: int, panels: int) -> list[Shape]:
        """The arrays of one weight."""

    def scratch(self, panels: int, depth: int | None = None) -> Shape:
        """For so many panels, over a slice or over all the depth."""
        return (0,)

    def prepare(self, item: Item, part: Slice) -> None:  # noqa: B027
        """Comes first in each slice."""

    @abc.abstractmethod
    def read(self, tile: Tile, k: Index) -> list[Pointer]:
        """The words at depth `k`, in each of the tile's panels."""

    def tables(self, tile: Tile) -> list[list[Pointer]]:
        """The scales and the zero points of each of the tile's panels."""
        return []

    def ahead(self, tile: Tile) -> list[Ahead]:
        """What to prefetch while the tile is multiplied, at a pace for each value of the depth."""
        return []


@dataclass(frozen=True)
class Packed(Weights):
    """Packed ahead of time, and read in place. `shapes` are one panel's: of its words, and then of its tables.

    The words may be in `stripes`, as `Panels` lays them out. The first shape is then that of one stripe.
    """

    shapes: tuple[Shape, ...]
    weight_bits: int = 32
    stripes: int = 1

    @property
    def bits(self) -> int:
        return self.weight_bits

    def operands(self, groups: int, panels: int) -> list[Shape]:
        counts = [groups * self.stripes, *[groups] * len(self.shapes[1:])]
        return [typed((count, panels, *shape), dtype_of(shape)) for count, shape in zip(counts, self.shapes)]

    def panel(self, arrays: Sequence[Pointer], number: Index, total: Index = 0) -> list[Pointer]:
        """Where each of its stripes starts, and then each table. `number` counts through all groups, up to `total`."""
        words, *tables = (array + number * math.prod(shape) for array, shape in zip(arrays, self.shapes))
        stripes = (words + stripe * math.prod(self.shapes[0]) * total for stripe in range(self.stripes))
        return [*(stripe.view(self.word) for stripe in stripes), *tables]

    def of_item(self, item: Item, arrays: Sequence[Pointer], panel: Index) -> list[Pointer]:
        """One of the item's panels."""
        panels = sum(where(is_output, count, 0) for is_output, count in zip(item.is_output, item.kernel.panels))
        return self.panel(arrays, item.first_of_all_groups + panel, item.kernel.weight_groups * panels)

    def _panels(self, tile: Tile) -> list[list[Pointer]]:
        return [self.of_item(tile.item, arrays, tile.panel) for arrays in tile.item.weights]

    def _stripes(self, tile: Tile) -> list[Pointer]:
        return [stripe for panel in self._panels(tile) for stripe in panel[: self.stripes]]

    def read(self, tile: Tile, k: Index) -> list[Pointer]:
        return [(words + k * self.bits // 32 * (self.width // self.stripes)).opaque() for words in self._stripes(tile)]

    def tables(self, tile: Tile) -> list[list[Pointer]]:
        return [panel[self.stripes :] for panel in self._panels(tile)]

    def ahead(self, tile: Tile) -> list[Ahead]:
        """The tiles share the fetching of the next slice, so that memory is read at an even pace."""
        blocks, part, bits = tile.blocks, tile.slice, self.width // self.stripes * self.bits  # for a value of the depth
        starts, step = [words.view(np.uint8) for words in self._stripes(tile)], ceil_div(bits, 8)
        if tile.rows.count == blocks.height:  # a lone tile
            # A loop with little to do for each word runs so far ahead by itself that prefetching only slows it.
            is_busy = blocks.height > 2 or tile.item.kernel.microkernel.unpacks
            first = part.start * bits // 8 + _AHEAD // min(2, len(starts))
            return [Ahead(start + first, step, level=1) for start in starts if is_busy]
        if blocks.keeps_weights:
            return []
        # After its last slice, a panel's place is taken by one of the next item.
        stripe_bytes = math.prod(self.shapes[0]) * dtype_of(self.shapes[0]).itemsize
        following = where(part.is_last, blocks.panels * stripe_bytes, part.stop * bits // 8)
        pace = ceil_div(step, min(blocks.tiles, ceil_div(tile.rows.count, blocks.height)))  # experts have room for more
        first = following + tile.number * (part.stop - part.start) * pace
        return [Ahead(start + first, pace) for start in starts]

    def whole_panels(
        self, arrays: Sequence[Pointer], first: Index, count: int, scratch: Pointer, is_there: Bool | bool = False
    ) -> Pointer:
        """Some panels over all the depth, for a kernel with loops of its own, such as Winograd's."""
        return self.panel(arrays, first)[0]


@dataclass(frozen=True)
class Prepared(Weights):
    """A slice of an item's panels is written to scratch, and then serves all its tiles."""

    depth: int

    is_prepared = True

    @abc.abstractmethod
    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        """Writes the slice of one weight. Its panels start `apart`."""

    def scratch(self, panels: int, depth: int | None = None) -> Shape:
        return typed((panels, (depth or self.depth) * self.bits // 32, self.width), self.word)

    def prepare(self, item: Item, part: Slice) -> None:
        is_held = item.blocks.keeps_weights and not item.kernel.rows.is_copied
        with item.scratch.unless_held(item.group) if is_held else contextlib.nullcontext():
            for number, arrays in enumerate(item.weights):
                self.fill(item, arrays, part, self._place(item, number, 0), self._panel_words(item))

    def read(self, tile: Tile, k: Index) -> list[Pointer]:
        offset = (k - tile.slice.start) // (32 // self.bits) * self.width
        starts = (self._place(tile.item, number, tile.panel) for number in range(len(tile.item.weights)))
        return [(start + offset).opaque() for start in starts]

    def _panel_words(self, item: Item) -> int:
        return math.prod(self.scratch(1, item.blocks.depth))

    def _place(self, item: Item, weight: int, panel: Index) -> Pointer:
        return item.scratch.weights + (weight * item.blocks.panels + panel) * self._panel_words(item)


@dataclass(frozen=True)
class Unpacked(Prepared):
    """Weights that were packed ahead of time in a narrower form than the microkernel's."""

    source: Packed

    @abc.abstractmethod
    def unpack(self, panel: Sequence[Pointer], start: Index, stop: Index, target: Pointer) -> None:
        """A part of the depth of one of the source's panels."""

    def operands(self, groups: int, panels: int) -> list[Shape]:
        return self.source.operands(groups, panels)

    def fill(self, item: Item, arrays: Sequence[Pointer], part: Slice, target: Pointer, apart: int) -> None:
        for panel in loop(0, item.panels):
            self.unpack(self.source.of_item(item, arrays, panel), part.start, part.stop, target + panel * apart)

    def tables(self, tile: Tile) -> list[list[Pointer]]:
        return self.source.tables(tile)

    def ahead(self, tile: Tile) -> list[Ahead]:
        return self.source.ahead(tile)

    def whole_panels(
        self, arrays: Sequence[Pointer], first: Index, count: int, scratch: Pointer, is_there: Bool | bool = False
    ) -> Pointer:
        """They are unpacked to `scratch`, unless an earlier item has left them there."""
        size = math.prod(self.scratch(1))
        for panel in loop(0, where(is_there, 0, count)):
            self.unpack(self.source.panel(arrays, first + panel), 0, self.depth, scratch + panel * size)
        return scratch
