"""Attention and its gradient. An item is one head, whose scores exist only in scratch, a block of queries at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.native.gemm.operands import MatrixView
from exjax_kernels.native.gemm.tiles import panel_width, tile_height
from exjax_kernels.native.gradients.matrices import multiply_into
from exjax_kernels.native.gradients.pages import ask_for_huge_pages_around
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.functions import exp, fma, lane_numbers, lane_sum, larger, where
from exjax_kernels.native.language.kernel import (
    LINE,
    Kernel,
    Shape,
    ceil_div,
    check_sizes,
    even_part,
    round_up,
    shape_of,
    typed,
)
from exjax_kernels.native.language.scratch import Scratch, ScratchLayout
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import fold_vectors, pieces, reduce_row, sum_vectors, vectors
from exjax_kernels.native.layers.normalization import LOWEST_MAXIMUM, inverse_total
from exjax_kernels.native.runtime.launch import launch
from exjax_kernels.xla.nn.attention import attend

_QUERIES = 72  # in a block: enough to outweigh adding its part to the gradients of all keys


class Extras(NamedTuple):
    """What follows the query, the key and the value: arrays, or their shapes, or their addresses. Any may be None."""

    mask: Any = None  # is added to the scores
    query_segments: Any = None
    key_segments: Any = None
    seeds: Any = None  # of each query's dropout


@dataclass(frozen=True)
class Attention(TrainingLayer):
    """`exjax.attention`, of (batch, positions, heads, width). With `fills`, the mask's -inf replaces even a NaN."""

    scale: float
    safe: bool = True
    fills: bool = False
    left: int | None = None
    right: int | None = None
    dropout_p: float = 0.0

    def plain(self, query: Array, key: Array, value: Array, *others: Array | None) -> Array:
        by_head, extras = (x.swapaxes(1, 2) for x in (query, key, value)), Extras(*others)._asdict()
        mask, seeds = extras.pop("mask"), extras.pop("seeds")
        if mask is not None and self.fills:
            mask = mask == 0
        if seeds is not None:
            extras |= {"seeds": lax.bitcast_convert_type(seeds, np.uint32), "dropout_p": self.dropout_p}
        options = {"fills": self.fills, "left": self.left, "right": self.right, **extras}
        return attend(*by_head, mask, self.scale, self.safe, Context(), **options).swapaxes(1, 2)

    def forward(self, *inputs: Array | None) -> Array:
        return self._launch(None, *inputs)[0]

    def backward(self, wanted: Wanted, gradient: Array, *inputs: Array | None) -> Gradients:
        return [*self._launch(gradient, *inputs), *[None] * (len(inputs) - 3)]

    def _launch(self, gradient: Array | None, *inputs: Array | None) -> list[Array]:
        query, key, value, *extras = (None if array is None else shape_of(array) for array in inputs)
        assert query and key and value
        kernel = TrainingAttention(
            self, query, key[1], value[3], Extras(*extras), is_backward=gradient is not None, cpu=self.cpu
        )
        return launch(kernel, *(array for array in (*inputs, gradient) if array is not None))


@dataclass(frozen=True)
class TrainingAttention(Kernel):
    """The mask is (batch, heads, queries, keys), where any size but the last may be one."""

    layer: Attention
    query: Shape
    keys: int
    value_width: int
    extras: Extras
    is_backward: bool

    def __post_init__(self) -> None:
        check_sizes("Attention's sizes", *self.query, self.keys, self.value_width, least=1)
        batch, queries, heads, _ = self.query
        scores = batch, heads, queries, self.keys
        mask = self.extras.mask or scores
        broadcasts = all(size in (1, whole) for size, whole in zip(mask, scores, strict=True))
        integers = (batch, queries), (batch, self.keys), (batch, heads, queries, 1)
        fit = all(given in (None, typed(shape, np.int32)) for given, shape in zip(self.extras[1:], integers))
        is_paired = (self.extras.query_segments is None) == (self.extras.key_segments is None)
        if not broadcasts or mask[3] != self.keys or not fit or not is_paired:
            raise ValueError(f"{self.extras} do not fit the scores {scores}")

    @property
    def operands(self) -> list[Shape]:
        batch, queries, heads, width = self.query
        inputs = [self.query, (batch, self.keys, heads, width), (batch, self.keys, heads, self.value_width)]
        gradient = (batch, queries, heads, self.value_width) if self.is_backward else None
        return [*inputs, *filter(None, [*self.extras, gradient])]

    @property
    def results(self) -> list[Shape]:
        return self.operands[:3] if self.is_backward else [(*self.query[:3], self.value_width)]

    @property
    def items(self) -> int:
        return self.query[0] * self.query[2]

    @property
    def cost(self) -> int:
        return math.prod(self.query[:3]) * self.keys * (self.query[3] + self.value_width + 16) // self.cpu.lanes

    @cached_property
    def width(self) -> int:
        return panel_width(self.cpu, [self.query[3], self.value_width, self.keys])

    @property
    def stride(self) -> int:
        """Of the scores' rows: an odd number of lines, so that a column spreads over the cache's sets."""
        return (ceil_div(self.keys, LINE) | 1) * LINE

    @cached_property
    def block(self) -> int:
        height = tile_height(self.cpu, _QUERIES, self.width // self.cpu.lanes)
        most = max(height, min(_QUERIES, self.cpu.l2 // 16 // self.stride))
        return min(round_up(even_part(self.query[1], most), height), self.query[1])

    @property
    def scratch(self) -> ScratchLayout:
        """A head's keys and values and a block of its queries, packed; and that block's scores and their gradient."""
        widest = round_up(max(self.query[3], self.value_width), self.width)
        packed, scores = (round_up(self.keys, self.width), widest), (self.block, self.stride)
        return ScratchLayout(
            transposed_keys=packed,
            keys=packed,
            values=packed,
            queries=(self.block, widest),
            scores=scores,
            gradients=scores,
        )

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        for result, shape in zip(results, self.results):
            ask_for_huge_pages_around(result, shape, item)
        head = _HeadWriter(self, item, operands, results, scratch)
        head.backward() if self.is_backward else head.forward()


class _HeadWriter:
    def __init__(
        self,
        kernel: TrainingAttention,
        item: Int,
        operands: Sequence[Pointer],
        results: Sequence[Pointer],
        scratch: Scratch,
    ) -> None:
        self.kernel, self.item, heads = kernel, item, kernel.query[2]
        self.batch, self.head = item // heads, item % heads

        def matrix(array: Pointer, shape: Shape) -> MatrixView:
            _, rows, _, width = shape
            return MatrixView(array + (self.batch * (rows * heads) + self.head) * width, rows, width, heads * width)

        self.query, self.key, self.value = map(matrix, operands[:3], kernel.operands)
        others = iter(operands[3:])
        self.extras = Extras(*(shape and next(others) for shape in kernel.extras))
        self.gradient = matrix(operands[-1], (*kernel.query[:3], kernel.value_width))
        self.results = list(map(matrix, results, kernel.results))
        self.scratch = scratch

    def forward(self) -> None:
        keys = self.pack(self.scratch.transposed_keys, self.key.transposed)
        values = self.pack(self.scratch.values, self.value)
        for top, rows in pieces(self.query.rows, self.kernel.block):
            weights = self.block_in(self.scratch.scores, rows)
            self.multiply(self.query.part(top, rows), keys, weights)
            for row in loop(0, rows):
                self.weigh(top + row, weights.row(row))
            self.multiply(weights, values, self.results[0].part(top, rows))

    def backward(self) -> None:
        scratch, (for_query, for_key, for_value) = self.scratch, self.results
        transposed_keys = self.pack(scratch.transposed_keys, self.key.transposed)
        transposed_values = self.pack(scratch.values, self.value.transposed)
        keys = self.pack(scratch.keys, self.key)
        for result in (for_key, for_value):
            for row in loop(0, result.rows):
                for at, mask in vectors(result.columns):
                    result.row(row).store(at, 0.0, mask)
        for top, rows in pieces(self.query.rows, self.kernel.block):
            query, gradient = self.query.part(top, rows), self.gradient.part(top, rows)
            weights, for_scores = self.block_in(scratch.scores, rows), self.block_in(scratch.gradients, rows)
            self.multiply(query, transposed_keys, weights)
            self.multiply(gradient, transposed_values, for_scores)
            for row in loop(0, rows):
                self.weigh(top + row, weights.row(row), for_scores.row(row))
            self.multiply(for_scores, keys, for_query.part(top, rows))
            self.multiply(for_scores.transposed, self.pack(scratch.queries, query), for_key, adds=True)
            self.multiply(weights.transposed, self.pack(scratch.queries, gradient), for_value, adds=True)

    def block_in(self, part: Pointer, rows: int) -> MatrixView:
        return MatrixView(part, rows, self.key.rows, self.kernel.stride)

    def weigh(self, query: Index, scores: Pointer, gradients: Pointer | None = None) -> None:
        """Turns a row of scores into weights; and the gradient of the weights into that of the scores."""
        layer, keys, added, kept = self.kernel.layer, self.key.rows, self.mask_row(query), self.dropout(query)

        def score(at: Index, mask: Mask | None, maximum: Vector) -> Vector:
            bias = added(at, mask)
            x = fma(scores.load(at, mask), layer.scale, bias)
            x = where(bias.equals(-math.inf), bias, x) if layer.fills else x
            for is_seen in self.conditions(query, at, mask):
                x = where(is_seen, x, -math.inf)
            scores.store(at, x, mask)
            return larger(maximum, x if mask is None else where(mask, x, maximum))

        def exponentiate(at: Index, mask: Mask | None, sums: list[Vector]) -> list[Vector]:
            weight = exp(scores.load(at, mask, -math.inf) - maximum)
            scores.store(at, weight, mask)
            total, weighted = sums
            if gradients is not None:
                weighted = fma(weight, kept(gradients.load(at, mask), at, mask), weighted)
            return [total + weight, weighted]

        def finish(at: Index, mask: Mask | None, _: None) -> None:
            weight = scores.load(at, mask) * inverse
            scores.store(at, kept(weight, at, mask), mask)
            if gradients is not None:
                centred = kept(gradients.load(at, mask), at, mask) - mean
                gradients.store(at, centred * (weight * layer.scale), mask)

        maximum = reduce_row(keys, score, larger, LOWEST_MAXIMUM)
        total, mean = map(lane_sum, sum_vectors(keys, exponentiate, [Vector.of(0.0)] * 2))
        inverse = inverse_total(total, layer.safe)
        mean = mean * inverse
        fold_vectors(keys, finish, None)

    def conditions(self, query: Index, at: Index, mask: Mask | None) -> Iterator[Mask]:
        """Those that the keys from `at` must meet for the query to see them."""
        layer, queries, keys = self.kernel.layer, self.query.rows, self.key.rows
        if layer.left is not None:
            yield lane_numbers() >= Ints.of(query - at - min(max(layer.left, -keys), queries))
        if layer.right is not None:
            yield lane_numbers() <= Ints.of(query - at + min(max(layer.right, -queries), keys))
        if self.extras.query_segments is not None:
            own = self.extras.query_segments.splat_ints(self.batch * queries + query)
            yield own.equals(self.extras.key_segments.load_ints(self.batch * keys + at, mask))

    def mask_row(self, query: Index) -> Callable[[Index, Mask | None], Vector]:
        if not (shape := self.kernel.extras.mask):
            return lambda at, mask: Vector.of(0.0)
        places = enumerate([self.batch, self.head, query])
        row = self.extras.mask + sum(at * math.prod(shape[axis + 1 :]) for axis, at in places if shape[axis] > 1)
        return row.load

    def dropout(self, query: Index) -> Callable[[Vector, Index, Mask | None], Vector]:
        """The draws are those of `kept_in_rows`."""
        if self.extras.seeds is None:
            return lambda x, at, mask: x
        p, seed = self.kernel.layer.dropout_p, self.extras.seeds.splat_ints(self.item * self.query.rows + query)

        def kept(x: Vector, at: Index, mask: Mask | None) -> Vector:
            bits = seed + (lane_numbers() + Ints.of(at + 1)) * 0x9E3779B9
            bits = (bits ^ _shifted(bits, 16)) * 0x85EBCA6B
            bits = (bits ^ _shifted(bits, 13)) * 0xC2B2AE35
            return where(_shifted(bits, 8) >= round(p * 2**24), x * (1 / (1 - p)), 0.0)

        return kept

    def pack(self, packed: Pointer, right: MatrixView) -> Pointer:
        width = self.kernel.width
        right.pack(packed, right.rows * width, width, 0, ceil_div(right.columns, width))
        return packed

    def multiply(self, left: MatrixView, packed: Pointer, result: MatrixView, adds: bool = False) -> None:
        multiply_into(result, left, packed, self.kernel.width, adds)


def _shifted(bits: Ints, count: int) -> Ints:
    """To the right, with zeros coming in."""
    return (bits >> count) & (2 ** (32 - count) - 1)
