"""Scaled dot-product attention in one kernel, so that the scores never leave the cache."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.native.control import fold, loop, when
from exjax_kernels.native.functions import (
    across_lanes,
    any_lane,
    exp,
    first_lanes,
    fma,
    lane_sum,
    larger,
    shuffle,
    smaller,
    transpose,
    where,
)
from exjax_kernels.native.kernel import LINE, Kernel, Shape, ceil_div, round_up
from exjax_kernels.native.language import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.launch import launch
from exjax_kernels.native.sweeps import even_step, fold_vectors, pieces, vectors
from exjax_kernels.native.tiles import multiply, store_sums, tile_height, zero_sums

_HIDDEN = -np.inf
_LOWEST_PEAK = float(np.finfo(np.float32).min)  # finite, so that a row that is wholly hidden has weights of zero


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    safe: bool = True,
    by_position: tuple[bool, bool, bool, bool] = (False, False, False, False),
) -> Array:
    """softmax(scale · query · keyᵀ + mask) · value, as in PyTorch.

    Arrays are [B, H, S, D], or [B, S, H, D] where `by_position` says so, for the query, key, value and result in turn.
    The key and the value may have a divisor of the query's heads, and a batch of one. The mask broadcasts to
    [B, H, queries, keys]. Values that `is_causal` or a bool mask hides may be skipped, even if they are NaN.
    """
    q, k, v = (_Layout.of(x.shape, flag) for x, flag in zip((query, key, value), by_position))
    result = _Layout(q.batch, q.heads, q.length, v.width, by_position[3])
    if (k.width, k.length) != (q.width, v.length) or not (k.serves(q) and v.serves(q)):
        raise ValueError(f"A query {query.shape}, a key {key.shape} and a value {value.shape} do not fit together")
    if 0 in (*result.shape, k.length):
        return jnp.zeros(result.shape, np.float32)
    masks, is_bool = [], mask is not None and mask.dtype == bool
    if mask is not None:
        scores = (q.batch, q.heads, q.length, k.length)
        if np.broadcast_shapes(mask.shape, scores) != scores:
            raise ValueError(f"A mask {mask.shape} does not broadcast to the scores {scores}")
        mask = jnp.where(mask, np.float32(0), np.float32(_HIDDEN)) if is_bool else mask
        masks = [jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, 1, k.length)))]
    scale = max(q.width, 1) ** -0.5 if scale is None else float(scale)
    options = (
        q,
        k,
        v,
        result,
        _Layout.of(masks[0].shape) if masks else None,
        is_bool,
        bool(is_causal),
        scale,
        bool(safe),
    )
    kernel: Kernel = PanelAttention(*options)
    if 2 * q.length <= kernel.cpu.lanes:  # most of a panel's lanes would idle
        kernel = RowAttention(*options)
    return launch(kernel, query, key, value, *masks)[0]


@dataclass(frozen=True)
class _Layout:
    batch: int
    heads: int
    length: int
    width: int
    by_position: bool

    @classmethod
    def of(cls, shape: Shape, by_position: bool = False) -> "_Layout":
        batch, second, third, width = shape
        return cls(batch, third, second, width, True) if by_position else cls(batch, second, third, width, False)

    @property
    def shape(self) -> Shape:
        middle = (self.length, self.heads) if self.by_position else (self.heads, self.length)
        return self.batch, *middle, self.width

    @property
    def stride(self) -> int:
        """From one position to the next. A single position stands for all."""
        return 0 if self.length == 1 else self.width * (self.heads if self.by_position else 1)

    def serves(self, query: "_Layout") -> bool:
        return self.batch in (1, query.batch) and (query.heads % self.heads if self.heads else query.heads) == 0

    def head(self, query: "_Layout", number: Int) -> Int:
        """Where the head starts that serves one of the query's, which are numbered through the batch."""
        sample, head = number // query.heads % self.batch, number % query.heads // (query.heads // self.heads)
        per_head = self.width * (1 if self.by_position else self.length)
        return sample * (self.heads * self.length * self.width) + head * per_head


@dataclass(frozen=True)
class _Attention(Kernel):
    """A bool mask has become 0 and -inf."""

    query: _Layout
    key: _Layout
    value: _Layout
    result: _Layout
    mask: _Layout | None
    mask_is_bool: bool
    is_causal: bool
    scale: float
    safe: bool

    @property
    def layouts(self) -> list[_Layout]:
        return [self.result, self.query, self.key, self.value, *([self.mask] if self.mask else [])]

    @property
    def operands(self) -> Sequence[Shape]:
        return [layout.shape for layout in self.layouts[1:]]

    @property
    def results(self) -> Sequence[Shape]:
        return [self.result.shape]

    @property
    def heads(self) -> int:
        return self.query.batch * self.query.heads

    @property
    def cost(self) -> int:
        pairs = self.heads * self.query.length * self.key.length
        return pairs * (self.key.width + self.value.width + 20) // self.cpu.lanes

    def locate(self, head: Int, buffers: Sequence[Pointer]) -> list[Pointer]:
        """One head of the result, the query, the key, the value and the mask."""
        return [buffer + layout.head(self.query, head) for buffer, layout in zip(buffers, self.layouts)]

    def keys_before(self, position: Int) -> Index:
        """How many keys the queries before this position can see."""
        return smaller(position, self.key.length) if self.is_causal else self.key.length

    def visible(self, mask: Pointer, rows: Index, count: Int) -> Int:
        """`count`, less the keys at the end that a bool mask hides from all these rows, such as an unfilled cache's."""
        layout = self.mask
        if not (layout and self.mask_is_bool):
            return count

        def step(at: Int, stop: Int) -> Int:
            lanes = self.inside(at, count)

            def highest(row: Int, so_far: Vector) -> Vector:
                return larger(mask.load(row * layout.stride + at, lanes, _HIDDEN), so_far)

            is_seen = any_lane(fold(0, rows if layout.stride else 1, highest, _HIDDEN).equals(0.0))
            return where(is_seen, at + self.cpu.lanes, stop)

        return smaller(fold(0, count, step, 0, self.cpu.lanes), count)

    def inside(self, at: Int, count: Int) -> Mask | None:
        """Keeps a load from running past the end of a row of the mask."""
        return first_lanes(count - at) if self.key.length % self.cpu.lanes else None

    def masked(self, score: Vector, mask: Vector) -> Vector:
        return where(mask.equals(0.0), score, mask) if self.mask_is_bool else score + mask


class _Panel(NamedTuple):
    """A panel's place in the scratch. Each row has a float for every query."""

    peaks: Pointer  # the highest score so far
    totals: Pointer  # of the weights so far
    factors: Pointer  # by which the earlier blocks' weights shrink, since this block raised the peak
    queries: Pointer
    sums: Pointer  # of the weighted values


@dataclass(frozen=True)
class PanelAttention(_Attention):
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
        return even_step(panels, max(1, limit)) * self.panel

    @property
    def items(self) -> int:
        return self.heads * ceil_div(self.query.length, self.chunk)

    @property
    def pitch(self) -> int:
        """Of a block's keys and values. An odd number of lines spreads a column over all the sets of the cache."""
        return (ceil_div(max(self.key.width, self.value.width), LINE) | 1) * LINE

    @property
    def state(self) -> int:
        """The rows of a `_Panel`."""
        return 3 + self.query.width + self.value.width

    @property
    def scratch(self) -> int:
        return self.block * (2 * self.pitch + self.panel) + self.chunk * self.state

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        chunks = self.items // self.heads
        result, query, key, value, *mask = self.locate(item // chunks, [*results, *operands])
        first = item % chunks * self.chunk
        stop = smaller(first + self.chunk, self.query.length)
        keys, values = scratch, scratch + self.block * self.pitch
        scores = values + self.block * self.pitch

        def panel_at(position: Int) -> _Panel:
            start = scores + (self.block * self.panel + (position - first) * self.state)
            return _Panel(*(start + row * self.panel for row in (0, 1, 2, 3, 3 + self.query.width)))

        for position in loop(first, stop, self.panel):
            self._begin(panel_at(position), query, position)
        for start in loop(0, self.keys_before(stop), self.block):
            # In place, the rows of one head can be so far apart that they evict each other.
            for row in loop(0, smaller(self.keys_before(stop) - start, self.block)):
                for source, copy, layout in [(key, keys, self.key), (value, values, self.value)]:
                    for at, lanes in vectors(layout.width):
                        copy[row * self.pitch + at] = source.load((start + row) * layout.stride + at, lanes)
            for position in loop(first, stop, self.panel):
                panel, end = panel_at(position), smaller(position + self.panel, stop)
                count = smaller(self.keys_before(end) - start, self.block)
                if self.mask:
                    count = self.visible(mask[0] + (position * self.mask.stride + start), end - position, count)
                with when(count > 0):
                    self._score(panel, keys, count, scores)
                    if self.is_causal:
                        self._hide_future(position - start, count, scores)
                    if self.mask:
                        self._apply(mask[0] + start, self.mask.stride, position, count, scores)
                    self._weigh(panel, count, scores)
                    self._mix(panel, values, count, scores)
        for position in loop(first, stop, self.panel):
            self._finish(panel_at(position), result, position)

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
            panel.peaks[column], panel.totals[column] = _LOWEST_PEAK, 0.0

    def _score(self, panel: _Panel, keys: Pointer, count: Int, scores: Pointer) -> None:
        """The last tile may run past `count`, into rows of the block that nothing reads."""
        height, depth = self.height(self.key.length), self.query.width
        for top in loop(0, count, height):
            rows = [keys + top * self.pitch + i * self.pitch for i in range(height)]
            tile = multiply(zero_sums(height, len(self.columns)), rows, [panel.queries], depth, math.gcd(depth, 4))
            store_sums(scores + top * self.panel, tile)

    def _hide_future(self, diagonal: Int, count: Int, scores: Pointer) -> None:
        """`diagonal` is the block's key at the position of the panel's first query."""
        for row in loop(larger(diagonal + 1, 0), count):
            for column in self.columns:
                at, is_earlier = row * self.panel + column, Mask.of(first_lanes(row - diagonal - column))
                scores[at] = where(is_earlier, _HIDDEN, scores[at])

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

        def raise_peaks(row: Int, peaks: list[Vector]) -> list[Vector]:
            # This passes over a NaN, which reaches the result through its own weight.
            return [larger(scores[row * self.panel + column], peak) for column, peak in zip(self.columns, peaks)]

        earlier = [panel.peaks[column] for column in self.columns]
        for column, old, new in zip(self.columns, earlier, fold(0, count, raise_peaks, earlier)):
            panel.peaks[column], panel.factors[column] = new, old - new
        # One vector at a time leaves registers for the constants of `exp`.
        for left in loop(0, self.panel, self.cpu.lanes):
            panel.factors[left] = factor = exp(panel.factors[left])
            total = _exponentiate(scores + left, count * self.panel, self.panel, panel.peaks[left])
            panel.totals[left] = fma(panel.totals[left], factor, total)

    def _mix(self, panel: _Panel, values: Pointer, count: Int, weights: Pointer) -> None:
        for top, height in pieces(self.value.width, self.height(self.value.width)):
            sums, factors = panel.sums + top * self.panel, {at: panel.factors[at] for at in self.columns}
            tile = [[sums[i * self.panel + at] * factor for at, factor in factors.items()] for i in range(height)]
            rows = [values + top + i for i in range(height)]
            store_sums(sums, multiply(tile, rows, [weights], count, 1, spacing=self.pitch))

    def _finish(self, panel: _Panel, result: Pointer, position: Int) -> None:
        width, lanes = self.value.width, self.cpu.lanes
        for column in loop(0, smaller(self.query.length - position, self.panel), lanes):
            factor = _reciprocal(panel.totals[column], self.safe)
            rows = [result + row * self.result.stride for row in self._rows(position + column)]
            for at, mask in vectors(width):
                block = [panel.sums[(at + min(i, width - 1)) * self.panel + column] * factor for i in range(lanes)]
                # Backwards, so that the last query overwrites what the lanes past the end stored in its place.
                for row, vector in reversed(list(zip(rows, transpose(block)))):
                    row.store(at, vector, mask)


@dataclass(frozen=True)
class RowAttention(_Attention):
    """For few queries, as in decoding. An item is one query, and reads each key and value once, where it lies."""

    @property
    def items(self) -> int:
        return self.heads * self.query.length

    @property
    def scratch(self) -> int:
        return round_up(self.key.length, self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        result, query, key, value, *mask = self.locate(item // self.query.length, [*results, *operands])
        position, lanes, scores = item % self.query.length, self.cpu.lanes, scratch
        count = Int.of(self.keys_before(position + 1))
        if self.mask:
            mask[0] += position * self.mask.stride
            count = self.visible(mask[0], 1, count)

        def score(at: Int, peak: Vector) -> Vector:
            keys = [key + smaller(at + lane, count - 1) * self.key.stride for lane in range(lanes)]
            vector = self._dots(query + position * self.query.stride, keys)
            vector = self.masked(vector, mask[0].load(at, self.inside(at, count))) if mask else vector
            scores[at] = vector = where(Mask.of(first_lanes(count - at)), vector, _HIDDEN)
            return larger(vector, peak)

        peak = across_lanes(larger, fold(0, count, score, _LOWEST_PEAK, lanes))
        factor = _reciprocal(lane_sum(_exponentiate(scores, count, lanes, peak)), self.safe)
        for start, width in pieces(self.value.width, self.cpu.registers // 2 * lanes):
            self._mix(scores, value + start, count, width, factor, result + position * self.result.stride + start)

    def _dots(self, query: Pointer, keys: list[Pointer]) -> Vector:
        """A key's score in each lane."""

        def step(at: Index, mask: Mask | None, sums: list[Vector]) -> list[Vector]:
            scaled = query.load(at, mask) * self.scale
            return [fma(scaled, key.load(at, mask), total) for key, total in zip(keys, sums)]

        sums = fold_vectors(self.query.width, step, [Vector.of(0.0)] * len(keys))
        even, odd = (range(first, 2 * len(keys), 2) for first in (0, 1))
        while len(sums) > 1:  # each round adds neighbouring lanes, and packs two vectors into one
            sums = [shuffle(a, b, even) + shuffle(a, b, odd) for a, b in zip(sums[::2], sums[1::2])]
        return sums[0]

    def _mix(self, weights: Pointer, value: Pointer, count: Int, width: int, factor: Vector, result: Pointer) -> None:
        masks = {at: first_lanes(width - at) for at in range(0, width, self.cpu.lanes)}

        def step(row: Int, sums: list[Vector]) -> list[Vector]:
            weight, values = weights.splat(row), value + row * self.value.stride
            return [fma(weight, values.load(at, mask), total) for (at, mask), total in zip(masks.items(), sums)]

        for (at, mask), total in zip(masks.items(), fold(0, count, step, [0.0] * len(masks))):
            result.store(at, total * factor, mask)


def _exponentiate(scores: Pointer, stop: Int, step: int, peak: Vector) -> Vector:
    """Turns scores into weights in place, and gives their total."""

    def weigh(at: Int, total: Vector) -> Vector:
        scores[at] = weights = exp(scores[at] - peak)
        return total + weights

    return fold(0, stop, weigh, 0.0, step)


def _reciprocal(total: Vector, safe: bool) -> Vector:
    """A row that is wholly hidden gives zeros if `safe`, and otherwise NaN."""
    return 1.0 / (where(total.equals(0.0), 1.0, total) if safe else total)
