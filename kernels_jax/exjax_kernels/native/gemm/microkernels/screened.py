"""An exact product of bytes for x86-64 without VNNI.

Its instruction multiplies unsigned bytes by signed ones and adds neighbours in 16 bits, where they can overflow. But
most activations are near their zero point. A run of them whose distances from it add up to little cannot overflow with
any weights, so its products can stay in 16 bits. Each run is screened for that. One that fails is split into its low
and its high nibbles, which both pass: the low ones take its place, and the high ones are multiplied afterwards.

The values decide only the time. If every run fails, that is a little over twice as long.
"""

from __future__ import annotations

import functools
import operator
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.blocks import Blocks
from exjax_kernels.native.gemm.item import Item, Tile
from exjax_kernels.native.gemm.microkernels.bytes import WORD, Bytes, Gathered
from exjax_kernels.native.gemm.rows import InPlace, Rows
from exjax_kernels.native.gemm.tiles import Ahead, Sums
from exjax_kernels.native.language.control import branch, fold, loop
from exjax_kernels.native.language.dots import dot_pairs, nibbles, on_bytes, on_pairs, pair_products
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import any_lane, clamp, lane_sum, shuffle, smaller, where, zeros
from exjax_kernels.native.language.kernel import LINE, typed
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer
from exjax_kernels.native.language.vector_loops import fold_vectors
from exjax_kernels.native.runtime.cpu import Cpu

_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
# Times: a step of one row and vector, widening its run's sums, more for a run on its own, and splitting one.
_STEP, _WIDENING, _ALONE, _SPLITTING = 16, 14, 80, 600
_SAMPLED = 8  # one row in so many chooses the length of a block's runs
# A zero point so low, as after a SiLU, costs the screen less than it would to keep room for negative values.
_NEAR_ZERO = 20


def byte_microkernel(cpu: Cpu, dtype: np.dtype, zero_point: Any) -> Bytes:
    """The quickest for an input of this dtype and zero point, which is an array if it is chosen at run time."""
    if cpu.byte_dot or not cpu.is_x86:
        return Bytes()
    has_signs = not isinstance(zero_point, int) or zero_point > np.iinfo(dtype).min + _NEAR_ZERO
    return Screened(has_unsigned_weights=has_signs)


class Screened(Bytes):
    """Where the centred rows may be negative, the weights are the unsigned side, with 128 added."""

    cost = 0.5
    grain = sys.maxsize  # the runs that fail are listed for all the depth

    def rows(self, cpu: Cpu, source: InPlace) -> Rows:
        return _ScreenedRows(source, np.dtype(np.uint8), self.has_unsigned_weights)

    def tile_height(self, cpu: Cpu, rows: int, vectors: int) -> int:
        """A register holds each product before it is added."""
        return tiles.tile_height(replace(cpu, registers=cpu.registers - 1), rows, vectors)

    def multiply(self, tile: Tile) -> None:
        rows, scratch, width = tile.rows, tile.item.scratch, tile.blocks.width
        assert isinstance(rows, _ScreenedRows)
        size, length = tile.blocks.height * width, scratch.run_length.load_int()
        initial = scratch.initial_sums + tile.number * size if rows.is_signed else zeros(size).view(np.int32)
        starts, ahead = tile.read(0), tile.ahead(0, WORD)
        for k in loop(0, rows.words, length):
            _widen(self._run(tile, starts, k, length, ahead), 1, where(k.equals(0), initial, tile.sums), tile.sums)
        failed = scratch.failed_before + tile.number
        for number in loop(failed.load_int(), failed.load_int(1)):
            at = scratch.failed.load_int(number)
            place, k = at // rows.pitch, at % rows.pitch
            slot = tile.sums + (place - tile.number * tile.blocks.height) * width
            _widen(self._run(tile, [scratch.high_nibbles + place * rows.pitch], k, length, []), 16, slot, slot)

    def _run(self, tile: Tile, rows: list[Pointer], start: Int, length: Int, ahead: list[Ahead]) -> Sums:
        """Its sums, in the halves of each lane."""
        panels, width = tile.weights.read(tile, 0), tile.weights.width

        def products(k: Int, sums: Sums | None = None) -> Sums:
            for stream in ahead:
                stream.prefetch(k, 1)
            columns = range(0, width, module().cpu.lanes)
            weights, results = [(panel + k * width).load_ints(at) for panel in panels for at in columns], []
            for number, x in enumerate(row.splat_ints(k) for row in rows):
                terms = (pair_products(w, x) if self.has_unsigned_weights else pair_products(x, w) for w in weights)
                results.append([on_pairs("add", sums[number][v], t) if sums else t for v, t in enumerate(terms)])
            return results

        return fold(start + 1, smaller(start + length, tile.rows.run // WORD), products, products(start))


@dataclass(frozen=True)
class _ScreenedRows(Gathered):
    is_signed: bool

    time = 0.5

    @property
    def lengths(self) -> list[int]:
        """The steps that a run may have. Half a lane gets two values at each step, and a nibble is at most 15."""
        return [length for length in (2, 4, 8) if 2 * length * 15 <= self.room and length <= module().cpu.lanes]

    @property
    def room(self) -> int:
        """For the values of one sign: 127 × 255 and 256 × -128 fit in 16 bits."""
        return 127 if self.is_signed else 256

    def scratch(self, blocks: Blocks) -> dict[str, Any]:
        """`failed` lists where the runs that failed start, and `failed_before` counts them up to each tile."""
        rows = blocks.tiles * blocks.height
        words = {
            "high_nibbles": rows * self.pitch,
            "initial_sums": rows * blocks.width * self.is_signed,
            "run_length": 1,
            "failed": rows * self.pitch // 2 + LINE,
            "failed_before": blocks.tiles + 1,
        }
        return super().scratch(blocks) | {name: typed((count,), np.int32) for name, count in words.items()}

    def zero_point(self, of_input: Any) -> Any:
        return super().zero_point(of_input) - self._centre(of_input)

    def _centre(self, zero_point: Any) -> Any:
        """What is taken from the unsigned bytes."""
        return clamp(super().zero_point(zero_point), 0, 255) if self.is_signed else 0

    def _centres(self, item: Item, place: Index) -> Ints:
        """A row's, in every byte."""
        return Ints.of(self._centre(item.writers[0].zero_point(item.row(place))) * _EACH_BYTE)

    def copy_block(self, item: Item) -> None:
        super().copy_block(item)
        length, height = self._choose_length(item), item.blocks.height
        joins = self._joins(length)

        def screen_tile(tile: Int, failed: Int) -> Int:
            item.scratch.failed_before.store_int(tile, failed)
            return fold(
                tile * height, (tile + 1) * height, functools.partial(self._screen, item, length, joins), failed
            )

        item.scratch.failed_before.store_int(item.tiles, fold(0, item.tiles, screen_tile, 0))
        item.scratch.run_length.store_int(0, length)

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
            others = [shuffle(x, x, [lane ^ half for lane in range(module().cpu.lanes)]) for x in distances]
            distances = [x + (y & join) for x, y in zip(distances, others)]
        over = [x + (0x7FFF - self.room) * _EACH_HALF for x in distances]
        return ~(functools.reduce(operator.or_, over) & 0x8000 * _EACH_HALF).equals(0)

    def _choose_length(self, item: Item) -> Int:
        """The one that costs least. A longer run is widened less often, and fails more often."""
        vectors = sum(item.kernel.panels) * item.blocks.width // module().cpu.lanes
        failure = 2 * _WIDENING + _ALONE + _SPLITTING // vectors
        prices = [(_WIDENING // length, _STEP + failure // length) for length in self.lengths]

        def add_row(place: Int, costs: list[Ints]) -> list[Ints]:
            row, centre = item.scratch.rows + place * self.pitch, self._centres(item, place)

            def add(at: Index, mask: Mask | None, costs: list[Ints]) -> list[Ints]:
                distances = self._distances(_read(row, at, mask, centre), centre)
                fails = [self._fails(distances, self._joins(length)) for length in self.lengths]
                return [cost + where(f, Ints.of(high), low) for cost, f, (low, high) in zip(costs, fails, prices)]

            return fold_vectors(self.words, add, costs)

        costs = fold(0, item.tiles * item.blocks.height, add_row, [Ints.of(0)] * len(self.lengths), _SAMPLED)
        (best, lowest), *others = zip(map(Int.of, self.lengths), map(lane_sum, costs))
        for length, cost in others:
            best, lowest = where(any_lane(cost <= lowest), length, best), smaller(cost, lowest)
        return best

    def _screen(self, item: Item, length: Int, joins: list[Ints], place: Int, failed: Int) -> Int:
        """Centres a row, and splits and lists the runs that fail."""
        scratch, centre, lanes = item.scratch, self._centres(item, place), module().cpu.lanes

        def split(at: Index, bytes: Ints, fails: Mask, failed: Index) -> tuple[Ints, Index]:
            low, scratch.high_nibbles[at] = (on_bytes("sub", a, b) for a, b in zip(nibbles(bytes), nibbles(centre)))
            for lane in range(0, lanes, self.lengths[0]):
                scratch.failed.store_int(failed, at + lane)
                failed += where(fails.lane(lane) & (Int.of(lane) & (length - 1)).equals(0), 1, 0)
            return where(fails, low, on_bytes("sub", bytes, centre)), failed

        def screen(column: Index, mask: Mask | None, carried: tuple[Ints, Int]) -> tuple[Ints, Int]:
            (total, failed), at = carried, place * self.pitch + column
            bytes = _read(scratch.rows, at, mask, centre)
            distances = self._distances(bytes, centre)
            fails = self._fails(distances, joins)
            centred, failed = branch(
                any_lane(fails),
                lambda: split(at, bytes, fails, failed),
                lambda: (on_bytes("sub", bytes, centre), failed),
            )
            scratch.rows[at] = centred
            return total + dot_pairs(on_pairs("sub", distances[0], distances[-1]), Ints.of(_EACH_HALF)), failed

        total, failed = fold_vectors(self.words, screen, (Ints.of(0), failed))
        for at in range(0, item.blocks.width * self.is_signed, lanes):
            scratch.initial_sums[place * item.blocks.width + at] = lane_sum(total) * -128  # the weights' 128 adds this
        return failed


def _read(rows: Pointer, at: Index, mask: Mask | None, centre: Ints) -> Ints:
    return rows.load_ints(at) if mask is None else where(mask, rows.load_ints(at), centre)


def _widen(halves: Sums, factor: int, source: Pointer, target: Pointer) -> None:
    for number, pair in enumerate(pair for row in halves for pair in row):
        at = number * module().cpu.lanes
        target[at] = source.load_ints(at) + dot_pairs(pair, Ints.of(factor * _EACH_HALF))
