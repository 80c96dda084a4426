"""An exact product of bytes for x86-64 without VNNI.

Its instruction multiplies unsigned bytes by signed ones and adds neighbours in 16 bits, where they can overflow. But
most activations are near their zero point. A run of them whose distances from it add up to little cannot overflow with
any weights, so its products can stay in 16 bits. Each run is screened for that. One that fails is split into its low
and its high nibbles, which both pass: the low ones take its place, and the high ones are multiplied afterwards.

The values decide only the time. If every run fails, that is a little over twice as long.
"""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_kernels.native.gemm.quantized.product import ByteProduct, Sums
from exjax_kernels.native.gemm.store import Writer
from exjax_kernels.native.gemm.tiles import tile_height
from exjax_kernels.native.language.control import branch, fold, loop
from exjax_kernels.native.language.dots import dot_pairs, nibbles, on_bytes, on_pairs, pair_products
from exjax_kernels.native.language.functions import any_lane, clamp, lane_sum, shuffle, smaller, where, zeros
from exjax_kernels.native.language.kernel import LINE
from exjax_kernels.native.language.sweeps import fold_vectors
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer

_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
# Times: a step of one row and vector, widening its run's sums, more for a run on its own, and splitting one.
_STEP, _WIDENING, _ALONE, _SPLITTING = 16, 14, 80, 600
_SAMPLED = 8  # one row in so many chooses the length of a block's runs
# The words before the list of failed runs.
_LENGTH, _FAILED = 0, 1


@dataclass(frozen=True)
class ScreenedProduct(ByteProduct):
    """With `is_signed` the centred rows may be negative, so the weights are the unsigned side, with 128 added."""

    is_signed: bool

    @property
    def lengths(self) -> list[int]:
        """The steps that a run may have. Half a lane gets two values at each step, and a nibble is at most 15."""
        return [length for length in (2, 4, 8) if 2 * length * 15 <= self.room and length <= self.cpu.lanes]

    @functools.cached_property
    def height(self) -> int:
        """A register holds each product before it is added."""
        return tile_height(replace(self.cpu, registers=self.cpu.registers - 1), self.rows.count, self.vectors)

    @property
    def room(self) -> int:
        """For the values of one sign: 127 × 255 and 256 × -128 fit in 16 bits."""
        return 127 if self.is_signed else 256

    @property
    def scratch(self) -> int:
        """After the block: its high nibbles, what each row's sums start from, and the list."""
        return super().scratch + self.block * (self.pitch + self.width + self.pitch // 2) + 2 * LINE

    def _parts(self, rows: Pointer) -> tuple[Pointer, Pointer, Pointer]:
        high = rows + self.block * self.pitch
        starts = high + self.block * self.pitch
        return high, starts, starts + self.block * self.width

    def gathered(self, zero_point: Any) -> Any:
        return super().gathered(zero_point) - self._centre(zero_point)

    def _centre(self, zero_point: Any) -> Any:
        """What is taken from the unsigned bytes."""
        return clamp(super().gathered(zero_point), 0, 255) if self.is_signed else 0

    def gather(self, x: Pointer, writer: Writer, top: Index, count: Index, group: Index, rows: Pointer) -> None:
        super().gather(x, writer, top, count, group, rows)

        def centre(row: Index) -> Ints:
            zero_point = writer.zero_point(top + row)
            return Ints.of(self._centre(zero_point) * _EACH_BYTE)

        length, notes = self._choose_length(rows, count, centre), self._parts(rows)[2]
        joins = self._joins(length)
        failed = fold(0, count, lambda row, failed: self._screen(rows, row, centre(row), length, joins, failed), 0)
        notes.store_int(_LENGTH, length)
        notes.store_int(_FAILED, failed)

    def _distances(self, bytes: Ints, centre: Ints) -> list[Ints]:
        """For each half of a lane, how far its bytes are above the centre, and how far below."""
        sides = [(bytes, centre), (centre, bytes)][: 1 + self.is_signed]
        return [pair_products(on_bytes("usub.sat", a, b), Ints.of(_EACH_BYTE)) for a, b in sides]

    def _joins(self, length: Index) -> list[Ints]:
        """For each of `lengths`, all ones if runs are at least so long."""
        return [Ints.of(-1 if each == self.lengths[0] else where(length >= each, -1, 0)) for each in self.lengths]

    def _fails(self, distances: list[Ints], joins: list[Ints]) -> Mask:
        """The lanes of the runs that could overflow."""
        for half, join in zip((each // 2 for each in self.lengths), joins):
            others = [shuffle(x, x, [lane ^ half for lane in range(self.cpu.lanes)]) for x in distances]
            distances = [x + (y & join) for x, y in zip(distances, others)]
        over = [x + (0x7FFF - self.room) * _EACH_HALF for x in distances]
        return ~(functools.reduce(operator.or_, over) & 0x8000 * _EACH_HALF).equals(0)

    def _choose_length(self, rows: Pointer, count: Index, centre: Any) -> Int:
        """The one that costs least. A longer run is widened less often, and fails more often."""

        failure = 2 * _WIDENING + _ALONE + _SPLITTING // (self.panels * self.vectors)
        prices = [(_WIDENING // length, _STEP + failure // length) for length in self.lengths]

        def add_row(row: Int, costs: list[Ints]) -> list[Ints]:
            def add(at: Index, mask: Mask | None, costs: list[Ints]) -> list[Ints]:
                distances = self._distances(_read(rows + row * self.pitch, at, mask, zero), zero)
                fails = [self._fails(distances, self._joins(length)) for length in self.lengths]
                return [cost + where(f, Ints.of(high), low) for cost, f, (low, high) in zip(costs, fails, prices)]

            zero = centre(row)
            return fold_vectors(self.steps, add, costs)

        costs = fold(0, count, add_row, [Ints.of(0)] * len(self.lengths), _SAMPLED)
        (best, lowest), *others = zip(map(Int.of, self.lengths), map(lane_sum, costs))
        for length, cost in others:
            best, lowest = where(any_lane(cost <= lowest), length, best), smaller(cost, lowest)
        return best

    def _screen(self, rows: Pointer, row: Int, centre: Ints, length: Int, joins: list[Ints], failed: Int) -> Int:
        """Centres a row, and splits and lists the runs that fail."""
        high, starts, notes = self._parts(rows)

        def split(at: Index, bytes: Ints, fails: Mask, failed: Index) -> tuple[Ints, Index]:
            low, high[at] = (on_bytes("sub", a, b) for a, b in zip(nibbles(bytes), nibbles(centre)))
            for lane in range(0, self.cpu.lanes, self.lengths[0]):
                notes.store_int(failed + LINE, at + lane)
                failed += where(fails.lane(lane) & (Int.of(lane) & (length - 1)).equals(0), 1, 0)
            return where(fails, low, on_bytes("sub", bytes, centre)), failed

        def screen(column: Index, mask: Mask | None, carried: tuple[Ints, Int]) -> tuple[Ints, Int]:
            (total, failed), at = carried, row * self.pitch + column
            bytes = _read(rows, at, mask, centre)
            distances = self._distances(bytes, centre)
            fails = self._fails(distances, joins)
            rows[at], failed = branch(
                any_lane(fails),
                lambda: split(at, bytes, fails, failed),
                lambda: (on_bytes("sub", bytes, centre), failed),
            )
            return total + dot_pairs(on_pairs("sub", distances[0], distances[-1]), Ints.of(_EACH_HALF)), failed

        total, failed = fold_vectors(self.steps, screen, (Ints.of(0), failed))
        for at in range(0, self.width * self.is_signed, self.cpu.lanes):
            starts[row * self.width + at] = lane_sum(total) * -128  # what the weights' 128 will add
        return failed

    def multiply(self, rows: Pointer, count: Index, panel: Pointer, sums: Pointer) -> None:
        high, starts, notes = self._parts(rows)
        length, size = notes.load_int(_LENGTH), self.height * self.width
        for tile, inputs in self.tiles(rows, count):
            slot, first = sums + tile * size, starts + tile * size if self.is_signed else zeros(size).view(np.int32)
            for k in loop(0, self.steps, length):
                products = self._run(inputs, panel, k, length, tile)
                _widen(products, 1, where(k.equals(0), first, slot), slot, self.cpu.lanes)
        for number in loop(0, notes.load_int(_FAILED)):
            row, k = (at := notes.load_int(number + LINE)) // self.pitch, at % self.pitch
            slot = sums + row * self.width
            _widen(self._run([high + row * self.pitch], panel, k, length), 16, slot, slot, self.cpu.lanes)

    def _run(self, rows: list[Pointer], panel: Pointer, start: Int, length: Int, tile: Int | None = None) -> Sums:
        """Its sums, in the halves of each lane."""

        def products(k: Int, sums: Sums | None = None) -> Sums:
            if tile is not None:
                self.prefetch(panel, tile, k)
            weights, results = self.weights(panel, k), []
            for number, x in enumerate(row.splat_ints(k) for row in rows):
                terms = (pair_products(w, x) if self.is_signed else pair_products(x, w) for w in weights)
                results.append([on_pairs("add", sums[number][v], t) if sums else t for v, t in enumerate(terms)])
            return results

        return fold(start + 1, smaller(start + length, self.steps), products, products(start))


def _read(rows: Pointer, at: Index, mask: Mask | None, centre: Ints) -> Ints:
    return rows.load_ints(at) if mask is None else where(mask, rows.load_ints(at), centre)


def _widen(halves: Sums, factor: int, source: Pointer, target: Pointer, lanes: int) -> None:
    for number, pair in enumerate(pair for row in halves for pair in row):
        target[number * lanes] = source.load_ints(number * lanes) + dot_pairs(pair, Ints.of(factor * _EACH_HALF))
