"""The code for one head of attention in training, forward and backward."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from exjax_kernels.native.gemm.operands import MatrixView
from exjax_kernels.native.gemm.tiles import tile_height
from exjax_kernels.native.gradients.matrices import Span, multiply_into
from exjax_kernels.native.language.control import branch, loop
from exjax_kernels.native.language.functions import (
    across_lanes,
    clamp,
    exp,
    first_lanes,
    fma,
    lane_numbers,
    lane_sum,
    larger,
    smaller,
    where,
)
from exjax_kernels.native.language.kernel import (
    Shape,
    ceil_div,
)
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Index, Int, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import LONG_SUM, cascade, pieces, reduce_row, vectors
from exjax_kernels.native.layers.normalization import LOWEST_MAXIMUM, inverse_total

if TYPE_CHECKING:
    from exjax_kernels.native.gradients.attention import TrainingAttention


class HeadWriter:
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
        self.extras = type(kernel.extras)(*(shape and next(others) for shape in kernel.extras))
        self.gradient = matrix(operands[-1], (*kernel.query[:3], kernel.value_width))
        self.results = list(map(matrix, results, kernel.results))
        self.scratch = scratch

    def forward(self) -> None:
        keys = self.pack(self.scratch.transposed_keys, self.key.transposed)
        values = self.pack(self.scratch.values, self.value)
        for top, rows in pieces(self.query.rows, self.kernel.block):
            weights, seen = self.block_in(self.scratch.scores, rows), self.reach(top, rows)
            self.multiply(self.query.part(top, rows), keys, weights, columns=seen)
            for row in loop(0, rows):
                self.weigh(top + row, seen, weights.row(row))
            self.multiply(weights, values, self.results[0].part(top, rows), terms=seen)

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
            seen = self.reach(top, rows)
            self.multiply(query, transposed_keys, weights, columns=seen)
            self.multiply(gradient, transposed_values, for_scores, columns=seen)
            for row in loop(0, rows):
                self.weigh(top + row, seen, weights.row(row), for_scores.row(row))
            self.multiply(for_scores, keys, for_query.part(top, rows), terms=seen)
            self.multiply(for_scores.transposed, self.pack(scratch.queries, query), for_key, adds=True, rows=seen)
            self.multiply(weights.transposed, self.pack(scratch.queries, gradient), for_value, adds=True, rows=seen)

    def block_in(self, part: Pointer, rows: int) -> MatrixView:
        return MatrixView(part, rows, self.key.rows, self.kernel.stride)

    def reach(self, top: Index, rows: int) -> Span | None:
        """The keys that a block of queries may see, or at least one. A sum of many terms needs its length known."""
        kernel, keys = self.kernel, self.key.rows
        if (kernel.layer.left is None and kernel.layer.right is None) or keys > LONG_SUM:
            return None
        unit = math.lcm(kernel.width, tile_height(kernel.cpu, keys, kernel.width // kernel.cpu.lanes))
        left, right = kernel.band
        start = clamp(Int.of(top) - left, 0, keys - 1) // unit * unit
        stop = (larger(Int.of(top) + (rows + right), start + 1) + (unit - 1)) // unit * unit
        return Span(start, smaller(stop, keys), unit)

    def weigh(self, query: Index, seen: Span | None, scores: Pointer, gradients: Pointer | None = None) -> None:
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

        def over_keys(body: Callable[..., Any], initial: Any, combine: Any = operator.add) -> Any:
            lanes = self.kernel.cpu.lanes
            whole, (start, stop, _) = keys - keys % lanes, seen or Span(0, keys, keys)
            found = cascade(
                start, smaller(stop, whole), lambda at, x: body(at, None, x), initial, lanes, keys // lanes, combine
            )
            if keys == whole:
                return found
            return branch(stop > whole, lambda: body(whole, first_lanes(keys - whole), found), lambda: found)

        if seen:
            maximum = across_lanes(larger, over_keys(score, Vector.of(LOWEST_MAXIMUM), larger))
        else:
            maximum = reduce_row(keys, score, larger, LOWEST_MAXIMUM)
        total, mean = map(lane_sum, over_keys(exponentiate, [Vector.of(0.0)] * 2))
        inverse = inverse_total(total, layer.safe)
        mean = mean * inverse
        over_keys(finish, None)

    def conditions(self, query: Index, at: Index, mask: Mask | None) -> Iterator[Mask]:
        """Those that the keys from `at` must meet for the query to see them."""
        layer, queries, keys = self.kernel.layer, self.query.rows, self.key.rows
        if layer.left is not None:
            yield lane_numbers() >= Ints.of(query - at - self.kernel.band[0])
        if layer.right is not None:
            yield lane_numbers() <= Ints.of(query - at + self.kernel.band[1])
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

    def multiply(self, left: MatrixView, packed: Pointer, result: MatrixView, **options: Any) -> None:
        multiply_into(result, left, packed, self.kernel.width, **options)


def _shifted(bits: Ints, count: int) -> Ints:
    """To the right, with zeros coming in."""
    return (bits >> count) & (2 ** (32 - count) - 1)
