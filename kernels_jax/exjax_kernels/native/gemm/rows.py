"""The left side of a product: where each row's values lie, and how a block of them is prepared in scratch."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from exjax_kernels.native.gemm.blocks import Blocks
from exjax_kernels.native.gemm.item import Item, Slice, Tile
from exjax_kernels.native.gemm.tiles import MOST_ROWS, Ahead
from exjax_kernels.native.language.control import either, loop, when
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import first_lanes, smaller
from exjax_kernels.native.language.kernel import LINE, Shape, ceil_div, round_up, typed
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer

# From a tap, to where its run starts for each row of a tile.
Reader = Callable[[Index], list[Pointer]]

_STRIP = 8  # tiles of a transposed matrix that are copied together, so that whole lines of it are read


class Rows(abc.ABC):
    """A row is `taps` runs of `run` values, which lie `spacing` apart.

    There is one product of `count` rows for each group and phase. A group has its own weights and its own columns of
    the result. A phase has its own rows of the result, and may use only some of the taps.
    """

    # What the choice of blocks goes by. The time is that of fetching or preparing a tile, in products with a panel.
    time: ClassVar[float] = 0.05
    is_copied: ClassVar[bool] = False
    can_stay: ClassVar[bool] = True  # in the cache, from one item to the next

    @property
    @abc.abstractmethod
    def operands(self) -> list[Shape]: ...

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    @abc.abstractmethod
    def run(self) -> int: ...

    @property
    def taps(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return self.taps * self.run

    @property
    def spacing(self) -> int:
        return 1

    @property
    def groups(self) -> int:
        return 1

    @property
    def phases(self) -> int:
        return 1

    @property
    def value_bytes(self) -> int:
        """What each value takes of the cache."""
        return 4

    def scratch(self, blocks: Blocks) -> dict[str, Any]:
        return {}

    def prepare(self, item: Item) -> None:  # noqa: B027
        """Comes first in each item."""

    @abc.abstractmethod
    def read(self, item: Item, tile: Index, part: Slice) -> Reader:
        """For one of the item's tiles. The pointers are at the slice's offset in each run."""

    def ahead(self, tile: Tile) -> list[Ahead]:
        """What to prefetch while the tile is multiplied, at a pace for each value of the depth."""
        return []

    def uses(self, tap: Index, phase: Index) -> Bool | bool:
        return True

    def destination(self, row: Index, phase: Index) -> tuple[Index, Bool | bool]:
        """The row of the result, and whether there is one."""
        return row, True

    def zero_point(self, of_input: Any) -> Any:
        """What has become of the input's zero point in the values that are multiplied."""
        return of_input


@dataclass(frozen=True)
class InPlace(Rows):
    """Rows that are read from the input as it lies."""

    input: Shape

    @property
    def operands(self) -> list[Shape]:
        return [self.input]

    @property
    def window(self) -> int:
        """If the depth runs over a window and then the channels, which is not PyTorch's order: that window's size."""
        return 1

    @abc.abstractmethod
    def locate(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        """For `height` rows from `top`."""

    def read(self, item: Item, tile: Index, part: Slice) -> Reader:
        runs = self.locate(item.inputs[0], item.top(tile), item.blocks.height, item.group, item.phase)
        return lambda tap: [start + part.offset * self.spacing for start in runs(tap)]


@dataclass(frozen=True)
class Matrix(InPlace):
    """An input (..., depth)."""

    @property
    def count(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def run(self) -> int:
        return self.input[-1]

    def locate(self, x: Pointer, top: Index, height: int, group: Index, phase: Index) -> Reader:
        first = x + top * self.run
        return lambda tap: [first + row * self.run for row in range(height)]

    def ahead(self, tile: Tile) -> list[Ahead]:
        """Where all the weights stay in the cache, the panels share the fetching of the tile after the next."""
        x, blocks = tile.item.inputs[0], tile.blocks
        if not blocks.keeps_weights:
            return []
        pace = ceil_div(blocks.height, blocks.panels)
        return [Ahead(x + (tile.top + 2 * blocks.height + tile.panel * pace) * self.run, pace)]


@dataclass(frozen=True)
class TransposedMatrix(Rows):
    """An input (depth, rows). A slice of a strip of tiles is copied to scratch, each tile in one piece."""

    input: Shape

    time, can_stay = 0.5, False
    operands = property(lambda self: [self.input])
    count = property(lambda self: self.input[1])
    run = property(lambda self: self.input[0])
    spacing = property(lambda self: MOST_ROWS)
    value_bytes = property(lambda self: 8)  # it is in the cache twice

    def scratch(self, blocks: Blocks) -> dict[str, Any]:
        return {"strip": (_STRIP, self._pitch(blocks))}

    def _pitch(self, blocks: Blocks) -> int:
        return round_up(blocks.run * self.spacing + LINE, LINE)

    def read(self, item: Item, tile: Index, part: Slice) -> Reader:
        place = Int.of(tile) % _STRIP
        with when(place.equals(0)):
            self._copy_strip(item, Int.of(tile), part)
        start = item.scratch.strip + place * self._pitch(item.blocks)
        return lambda tap: [start + row for row in range(item.blocks.height)]

    def _copy_strip(self, item: Item, first: Int, part: Slice) -> None:
        """Each step stores whole vectors, and the next overwrites what lies past the tile's rows."""
        height, lanes, pitch = item.blocks.height, module().cpu.lanes, self._pitch(item.blocks)
        top = item.top(first)
        for is_inside in either(top + (_STRIP * height + lanes) <= self.count):
            for k in loop(0, part.length):
                line, target = item.inputs[0] + (part.start + k) * self.count, item.scratch.strip + k * self.spacing
                corner = line + top
                for tile in range(_STRIP) if is_inside else loop(0, smaller(item.tiles - first, _STRIP)):
                    source = corner + tile * height if is_inside else line + item.top(first + tile)
                    for at in range(0, height, lanes):
                        target[tile * pitch + at] = source.load(at, None if is_inside else first_lanes(height - at))

    def ahead(self, tile: Tile) -> list[Ahead]:
        """Each product in a strip fetches one line of the next strip, at every fourth value of the depth."""
        height, place = tile.blocks.height, tile.number % _STRIP
        lines = ceil_div(_STRIP * height, LINE) + 1
        share = tile.panel * _STRIP + place
        k, line = tile.slice.start + share // lines % 4, share % lines
        next_top = tile.top + (_STRIP - place) * height
        return [Ahead(tile.item.inputs[0] + (k * self.count + next_top + line * LINE), self.count, 4 * self.count)]


@dataclass(frozen=True)
class Copied(Rows):
    """Rows that are first copied to scratch a block at a time, each in one run of the `dtype` that a microkernel takes.

    A thread mostly takes items in order, and then finds their block there.
    """

    source: InPlace
    dtype: np.dtype

    time, is_copied = 0.5, True
    operands = property(lambda self: self.source.operands)
    count = property(lambda self: self.source.count)
    groups = property(lambda self: self.source.groups)
    value_bytes = property(lambda self: self.dtype.itemsize)

    @property
    def words(self) -> int:
        """The 32-bit words that a row needs."""
        return self.run * self.dtype.itemsize // 4

    @property
    def pitch(self) -> int:
        """In words. It is an odd number of lines, so that the rows of a tile fall in different sets of the cache."""
        return round_up(self.words + LINE, 2 * LINE) - LINE

    def scratch(self, blocks: Blocks) -> dict[str, Any]:
        word = np.float32 if self.dtype == np.float32 else np.int32
        return {"rows": typed((blocks.tiles * blocks.height, self.pitch), word)}

    def prepare(self, item: Item) -> None:
        with item.scratch.unless_held(item.row_block):
            self.copy_block(item)

    def copy_block(self, item: Item) -> None:
        height = item.blocks.height
        for tile in loop(0, item.tiles):
            top, first = item.top(tile), item.scratch.rows + tile * (height * self.pitch)
            for row in loop(0, height):
                read = self.source.locate(item.inputs[0], top + row, 1, item.group, 0)
                self.copy_row(item, top + row, read, first + row * self.pitch)

    @abc.abstractmethod
    def copy_row(self, item: Item, row: Index, read: Reader, target: Pointer) -> None: ...

    def read(self, item: Item, tile: Index, part: Slice) -> Reader:
        height = item.blocks.height
        first = item.scratch.rows + (tile * (height * self.pitch) + part.offset // (4 // self.dtype.itemsize))
        first = first.opaque()
        return lambda tap: [first + row * self.pitch for row in range(height)]
