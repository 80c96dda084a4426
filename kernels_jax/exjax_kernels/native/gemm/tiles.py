"""The inner loop of every product: a tile of sums that stays in registers. And the rules for its shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from exjax_kernels.native.language.control import branch, fold
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.kernel import LINE, check_sizes, round_up
from exjax_kernels.native.language.values import Bool, Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import LONG_SUM, cascade
from exjax_kernels.native.runtime.cpu import Cpu

# For each row of a tile, its vectors: of floats, or of integers.
Sums = list[list[Any]]

MOST_ROWS = 8  # each has a pointer, and x86-64 has few registers for those
_BUSY_SUMS = 8  # two multipliers, of four stages each


def panel_width(cpu: Cpu, columns: Sequence[int], products: int = 1) -> int:
    """In floats, for weights of these widths. A gated layer's two products each have half of a tile."""
    # How slow a tile of so many vectors is. A narrow one loads more inputs, and a wide one more weights.
    slowness = {4: 1.0, 3: 1.02, 2: 1.06, 1: 1.5} if cpu.registers >= 32 else {2: 1.0, 3: 1.04, 1: 1.5}
    widths = {vectors // products * cpu.lanes: time for vectors, time in slowness.items() if vectors % products == 0}
    return min(widths, key=lambda width: widths[width] * sum(round_up(count, width) for count in columns))


def check_width(cpu: Cpu, width: int) -> None:
    """A tile reads whole vectors, so panels that were packed for another processor may not do."""
    check_sizes("Panels' widths", width, least=cpu.lanes, most=4 * cpu.lanes)
    if width % cpu.lanes:
        raise ValueError(f"Panels of {width} floats are not whole vectors of {cpu.lanes}")


def tile_height(cpu: Cpu, rows: int, vectors: int, digits: int = 1, busy_sums: int = _BUSY_SUMS, spare: int = 0) -> int:
    """The last tile overlaps the one before, so a lower tile is better where it divides the rows more evenly.

    A row whose values have several `digits` takes the registers of so many rows. `spare` ones are kept free.
    """
    heights = range(min(rows, _most_rows(cpu, vectors * digits, vectors + spare)), 0, -1)
    return min(heights, key=lambda height: round_up(rows, height) * _time_per_sum(height * digits, vectors, busy_sums))


def _most_rows(cpu: Cpu, sums_per_row: int, taken: int) -> int:
    """The registers hold the sums, a row of the panel, and a value of the input. On NEON, one for each row."""
    room = cpu.registers - taken
    return max(1, min(MOST_ROWS, (room - 1) // sums_per_row if cpu.is_x86 else room // (sums_per_row + 1)))


def _time_per_sum(rows: int, vectors: int, busy_sums: int) -> float:
    """Multipliers stall with too few sums. Loads cost a little, and the weights' more, since they come from further."""
    sums = rows * vectors
    return (max(sums, busy_sums + 1) + 0.1 * rows + 0.25 * vectors) / sums


def zero_sums(rows: int, vectors: int, dtype: Any = np.float32) -> Sums:
    return [[Ints.of(0) if dtype == np.int32 else Vector.of(0.0)] * vectors for _ in range(rows)]


def resume_sums(at: Pointer, rows: int, vectors: int, is_first: Bool | bool) -> Sums:
    """Zeros for the first slice of the depth, and for the others what `store_sums` left."""
    lanes = module().cpu.lanes

    def load() -> Sums:
        return [[_load(at, (row * vectors + v) * lanes) for v in range(vectors)] for row in range(rows)]

    return branch(is_first, lambda: zero_sums(rows, vectors, at.dtype), load)


def add_sums(first: Sums, second: Sums) -> Sums:
    return [[a + b for a, b in zip(*rows)] for rows in zip(first, second)]


def store_sums(at: Pointer, sums: Sequence[Sequence[Vector | Ints]]) -> None:
    for number, value in enumerate(value for row in sums for value in row):
        at[number * module().cpu.lanes] = value


@dataclass(frozen=True)
class Ahead:
    """Memory to prefetch during a loop: `pace` elements more at each turn, in lines that adjoin or start `apart`."""

    start: Pointer
    pace: int
    apart: int | None = None
    level: int = 2  # of the cache

    def after(self, turns: Index) -> "Ahead":
        return replace(self, start=self.start + turns * self.pace)

    def prefetch(self, first: Index, turns: int) -> None:
        start = self.after(first).start
        for line in range(0, turns * self.pace, self.apart or 4 * LINE // start.dtype.itemsize):
            start.prefetch(line, self.level)


class Columns(NamedTuple):
    """A vector of a panel's columns, from `first`. The rows of the panel start at `words`, and each has `width`."""

    words: Pointer
    width: int
    first: Index
    mask: Mask | None = None

    def word(self, row: int) -> Any:
        return _load(self.words, row * self.width + self.first, self.mask)


def multiply(
    sums: Sums,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    length: Index,
    divisor: int,
    spacing: int = 1,
    ahead: Sequence[Ahead] = (),
    add_product: Callable[[Any, Any, Any], Any] = fma,
    unpack: Callable[[Columns, int], Iterable[Any]] = lambda columns, vector: [columns.word(0)],
    steps: int = 1,
    words: int = 1,
    is_short: bool = False,
) -> Sums:
    """sums[r] += rows[r][k * spacing] * panels[k], for k up to `length`, which is a multiple of `divisor`.

    Both sides are 32-bit words: floats, or int32 that hold narrower values for `add_product(inputs, weights, sum)`.
    Each k may stand for several `words` of the weights, which `unpack` to `steps` that each take a word of the rows.
    A loop that `is_short` starts so often that it pays to write out more of it.
    """
    lanes = module().cpu.lanes
    width = len(sums[0]) // len(panels) * lanes
    unroll = _unrolling(divisor, steps, len(sums) * len(sums[0]), is_short)

    def add_words(k: Index, sums: Sums) -> Sums:
        values, weights = (
            [row + k * (steps * spacing) for row in rows],
            [panel + k * (words * width) for panel in panels],
        )
        for stream in ahead:
            stream.prefetch(k, unroll)
        for turn in range(unroll):
            starts = [panel + turn * words * width for panel in weights]
            vectors = [Columns(start, width, first) for start in starts for first in range(0, width, lanes)]
            by_vector = [unpack(each, vector) for vector, each in enumerate(vectors)]
            for step, columns in enumerate(zip(*by_vector), turn * steps):
                inputs = (_splat(row, step * spacing) for row in values)
                sums = [[add_product(x, w, total) for w, total in zip(columns, row)] for x, row in zip(inputs, sums)]
        return sums

    if not isinstance(length, Int) and length == unroll:
        return add_words(0, sums)
    if isinstance(length, int) and length > LONG_SUM and isinstance(sums[0][0], Vector):
        added = cascade(0, length, add_words, zero_sums(len(sums), len(sums[0])), unroll, length // unroll)
        return add_sums(sums, added)
    return fold(0, length, add_words, sums, step=unroll)


def _unrolling(words: int, steps: int, sums: int, is_short: bool) -> int:
    """Words to write out: all of a short run, or else as many as hide the loop's own instructions."""
    turns, products = (16, 192) if is_short else (4, 48)
    most = 7 if words * steps <= 7 else min(turns, max(1, products // (steps * sums)))
    return max(count for count in range(1, most + 1) if words % count == 0)


def _load(array: Pointer, offset: Index, mask: Mask | None = None) -> Vector | Ints:
    return array.load_ints(offset, mask) if array.dtype == np.int32 else array.load(offset, mask)


def _splat(array: Pointer, offset: Index) -> Vector | Ints:
    return array.splat_ints(offset) if array.dtype == np.int32 else array.splat(offset)
