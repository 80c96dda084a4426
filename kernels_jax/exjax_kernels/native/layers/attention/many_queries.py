"""Attention of many queries."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exjax_kernels.native.gemm.tiles import multiply, store_sums, tile_height, zero_sums
from exjax_kernels.native.language.control import fold, loop, when
from exjax_kernels.native.language.functions import any_lane, exp, first_lanes, fma, larger, smaller, transpose, where
from exjax_kernels.native.language.kernel import LINE, ceil_div, even_part, round_up
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Bool, Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import fold_vectors, pieces, vectors
from exjax_kernels.native.layers.attention.attention_kernel import HIDDEN, AttentionKernel, exponentiate
from exjax_kernels.native.layers.normalization import LOWEST_MAXIMUM, inverse_total


class _Panel(NamedTuple):
    """A panel's place in the scratch. Each row has a float for every query."""

    maxima: Pointer  # the running maximum of the scores
    totals: Pointer  # of the weights so far
    factors: Pointer  # by which the earlier blocks' weights shrink, since this block raised the maximum
    queries: Pointer
    sums: Pointer  # of the weighted values


@dataclass(frozen=True)
class PanelAttention(AttentionKernel):
    """Each lane has a query, so the softmax never crosses lanes, and keys and values need no transposing.

    An item is a few panels of queries of one head. They take the keys a block at a time, with a running softmax.
    """

    @functools.cached_property
    def columns(self) -> range:
        """Where each vector of a panel starts: as many as a tile can have, or fewer if that pads the queries less."""
        lanes, needed = self.cpu.lanes, ceil_div(self.query.length, self.cpu.lanes)
        widest = 4 if self.cpu.registers >= 32 else 3
        count = min(range(widest, 1, -1), key=lambda count: round_up(needed, count))
        return range(0, min(count, needed) * lanes, lanes)

    @property
    def panel(self) -> int:
        return self.columns.stop

    def height(self, rows: int) -> int:
        return tile_height(self.cpu, rows, len(self.columns))

    @property
    def block(self) -> int:
        """A panel's scores take up to a third of L1, in whole tiles and vectors."""
        unit = math.lcm(self.height(self.key.length), self.cpu.lanes)
        return min(max(1, self.cpu.l1 // 12 // self.panel // unit) * unit, round_up(self.key.length, unit))

    @property
    def chunk(self) -> int:
        """An item's queries: enough to outweigh copying the keys, unless that leaves a thread under four items."""
        panels = ceil_div(self.query.length, self.panel)
        limit = min(256 // self.panel, self.heads * panels // (4 * self.cpu.threads))
        return even_part(panels, max(1, limit)) * self.panel

    @property
    def items(self) -> int:
        return self.heads * ceil_div(self.query.length, self.chunk)

    @property
    def pitch(self) -> int:
        """Of a block's keys and values. An odd number of lines spreads a column over all the sets of the cache."""
        return (ceil_div(max(self.key.width, self.value.width), LINE) | 1) * LINE

    @property
    def scratch(self) -> ScratchLayout:
        """A block of the keys, its scores for one panel, and each panel's `_Panel`."""
        return ScratchLayout(
            keys=(self.block, self.pitch),
            values=(self.block, self.pitch),
            scores=(self.block, self.panel),
            maxima=self.chunk,
            totals=self.chunk,
            factors=self.chunk,
            queries=(self.chunk, self.query.width),
            sums=(self.chunk, self.value.width),
        )

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        chunks = self.items // self.heads
        result, query, key, value, *mask = self.locate(item // chunks, [*results, *operands])
        spans, first = self.spans(item // chunks, operands), item % chunks * self.chunk
        segments, stop = self.segments(item // chunks, operands), smaller(first + self.chunk, self.query.length)
        keys, values, scores = scratch.keys, scratch.values, scratch.scores

        def panel_at(position: Int) -> _Panel:
            at = position - first
            queries, sums = scratch.queries + at * self.query.width, scratch.sums + at * self.value.width
            return _Panel(scratch.maxima + at, scratch.totals + at, scratch.factors + at, queries, sums)

        for position in loop(first, stop, self.panel):
            self._begin(panel_at(position), query, position)
        earliest, latest = self.reach(spans, first, stop)
        for start in loop(earliest, latest, self.block):
            # In place, the rows of one head can be so far apart that they evict each other.
            copied = smaller(latest - start, self.block)
            for row in loop(0, copied):
                for source, copy, layout in [(key, keys, self.key), (value, values, self.value)]:
                    for at, lanes in vectors(layout.width):
                        copy[row * self.pitch + at] = source.load((start + row) * layout.stride + at, lanes)
            # A hidden NaN or infinity has a weight of zero, and that product makes the result NaN.
            may_skip = self.mask_is_bool and (
                self._is_finite(keys, copied, self.key.width) & self._is_finite(values, copied, self.value.width)
            )
            for position in loop(first, stop, self.panel):
                panel, end = panel_at(position), smaller(position + self.panel, stop)
                count = smaller(self.reach(spans, position, end)[1] - start, self.block)
                if self.mask and self.mask_is_bool:
                    corner = mask[0] + (position * self.mask.stride + start)
                    count = where(may_skip, self._visible(corner, self.mask.stride, end - position, count), count)
                with when(count > 0):
                    self._score(panel, keys, count, scores)
                    if self.is_causal:
                        self._hide_future(position - start, count, scores)
                    if self.mask:
                        self._apply(mask[0] + start, self.mask.stride, position, count, scores)
                    if spans:
                        self._hide_outside(spans, position, start, count, scores)
                    if segments:
                        self._hide_others(segments, position, start, count, scores)
                    self._weigh(panel, count, scores)
                    self._mix(panel, values, count, scores)
        for position in loop(first, stop, self.panel):
            self._finish(panel_at(position), result, position)

    def _is_finite(self, block: Pointer, count: Int, width: int) -> Bool:
        def add_row(row: Int, total: Vector) -> Vector:
            def add(at: Index, mask: Mask | None, zeros: Vector) -> Vector:
                return fma(block.load(row * self.pitch + at, mask), 0.0, zeros)

            return total + fold_vectors(width, add, Vector.of(0.0))

        return ~any_lane(fold(0, count, add_row, 0.0).is_nan())

    def _visible(self, mask: Pointer, stride: int, rows: Index, count: Int) -> Int:
        """`count`, less the keys at the end that a bool mask hides from all these rows, such as padding."""

        def step(at: Int, stop: Int) -> Int:
            lanes = self.inside(at, count)

            def highest(row: Int, so_far: Vector) -> Vector:
                return larger(mask.load(row * stride + at, lanes, HIDDEN), so_far)

            is_seen = any_lane(fold(0, rows if stride else 1, highest, HIDDEN).equals(0.0))
            return where(is_seen, at + self.cpu.lanes, stop)

        return smaller(fold(0, count, step, 0, self.cpu.lanes), count)

    def _rows(self, position: Int) -> list[Int]:
        """A vector's queries. Past the end, the last one repeats."""
        return [smaller(position + lane, self.query.length - 1) for lane in range(self.cpu.lanes)]

    def _begin(self, panel: _Panel, query: Pointer, position: Int) -> None:
        for column in loop(0, self.panel, self.cpu.lanes):
            rows = [query + row * self.query.stride for row in self._rows(position + column)]
            for at, lanes in vectors(self.query.width):
                for i, vector in enumerate(transpose([row.load(at, lanes) for row in rows])[: self.query.width]):
                    panel.queries[(at + i) * self.panel + column] = vector * self.scale
            for row in loop(0, self.value.width):
                panel.sums[row * self.panel + column] = 0.0
            panel.maxima[column], panel.totals[column] = LOWEST_MAXIMUM, 0.0

    def _score(self, panel: _Panel, keys: Pointer, count: Int, scores: Pointer) -> None:
        """The last tile may run past `count`, into rows of the block that nothing reads."""
        height, depth = self.height(self.key.length), self.query.width
        for top in loop(0, count, height):
            rows = [keys + top * self.pitch + i * self.pitch for i in range(height)]
            tile = multiply(zero_sums(height, len(self.columns)), rows, [panel.queries], depth, math.gcd(depth, 4))
            store_sums(scores + top * self.panel, [[*map(self.capped, row)] for row in tile])

    def _hide_future(self, diagonal: Int, count: Int, scores: Pointer) -> None:
        """`diagonal` is the block's key at the position of the panel's first query."""
        for row in loop(larger(diagonal + 1, 0), count):
            for column in self.columns:
                at, is_earlier = row * self.panel + column, Mask.of(first_lanes(row - diagonal - column))
                scores[at] = where(is_earlier, HIDDEN, scores[at])

    def _hide_outside(self, spans: Sequence[Pointer], position: Int, start: Int, count: Int, scores: Pointer) -> None:
        for left in loop(0, self.panel, self.cpu.lanes):
            lanes = first_lanes(self.query.length - position - left)
            first, stop = (bound.load_ints(position + left, lanes) for bound in spans)
            for row in loop(0, count):
                at, key = row * self.panel + left, Ints.of(start + row)
                scores[at] = where((first <= key) & (key < stop), scores[at], HIDDEN)

    def _hide_others(self, segments: Sequence[Pointer], position: Int, start: Int, count: Int, scores: Pointer) -> None:
        for left in loop(0, self.panel, self.cpu.lanes):
            own = segments[0].load_ints(position + left, first_lanes(self.query.length - position - left))
            for row in loop(0, count):
                at = row * self.panel + left
                scores[at] = where(own.equals(segments[1].splat_ints(start + row)), scores[at], HIDDEN)

    def _apply(self, mask: Pointer, stride: int, position: Int, count: Int, scores: Pointer) -> None:
        def update(at: Index, vector: Vector) -> None:
            scores[at] = self.masked(scores[at], vector)

        if not stride:
            for row in loop(0, count):
                for column in self.columns:
                    update(row * self.panel + column, mask.splat(row))
            return
        for left in loop(0, self.panel, self.cpu.lanes):
            rows = [mask + row * stride for row in self._rows(position + left)]
            for at in loop(0, count, self.cpu.lanes):
                lanes, corner = self.inside(at, count), at * self.panel + left
                for i, vector in enumerate(transpose([row.load(at, lanes) for row in rows])):
                    update(corner + i * self.panel, vector)

    def _weigh(self, panel: _Panel, count: Int, scores: Pointer) -> None:
        """Turns scores into weights."""

        def raise_maxima(row: Int, maxima: list[Vector]) -> list[Vector]:
            # This passes over a NaN, which reaches the result through its own weight.
            return [larger(scores[row * self.panel + column], maximum) for column, maximum in zip(self.columns, maxima)]

        earlier = [panel.maxima[column] for column in self.columns]
        for column, old, new in zip(self.columns, earlier, fold(0, count, raise_maxima, earlier)):
            panel.maxima[column], panel.factors[column] = new, old - new
        # One vector at a time leaves registers for the constants of `exp`.
        for left in loop(0, self.panel, self.cpu.lanes):
            panel.factors[left] = factor = exp(panel.factors[left])
            total = exponentiate(scores + left, count * self.panel, self.panel, panel.maxima[left], self.block)
            panel.totals[left] = fma(panel.totals[left], factor, total)

    def _mix(self, panel: _Panel, values: Pointer, count: Int, weights: Pointer) -> None:
        for top, height in pieces(self.value.width, self.height(self.value.width)):
            sums, factors = panel.sums + top * self.panel, {at: panel.factors[at] for at in self.columns}
            rows = [values + top + i for i in range(height)]
            if self.is_long:
                tile = multiply(zero_sums(height, len(factors)), rows, [weights], count, 1, spacing=self.pitch)
                for i, row in enumerate(tile):
                    for (at, factor), total in zip(factors.items(), row):
                        sums[i * self.panel + at] = fma(sums[i * self.panel + at], factor, total)
            else:
                tile = [[sums[i * self.panel + at] * factor for at, factor in factors.items()] for i in range(height)]
                store_sums(sums, multiply(tile, rows, [weights], count, 1, spacing=self.pitch))

    def _finish(self, panel: _Panel, result: Pointer, position: Int) -> None:
        width, lanes = self.value.width, self.cpu.lanes
        for column in loop(0, smaller(self.query.length - position, self.panel), lanes):
            factor = inverse_total(panel.totals[column], self.safe)
            rows = [result + row * self.result.stride for row in self._rows(position + column)]
            for at, mask in vectors(width):
                block = [panel.sums[(at + min(i, width - 1)) * self.panel + column] * factor for i in range(lanes)]
                # Backwards, so that the last query overwrites what the lanes past the end stored in its place.
                for row, vector in reversed(list(zip(rows, transpose(block)))):
                    row.store(at, vector, mask)
