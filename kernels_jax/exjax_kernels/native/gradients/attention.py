"""Attention and its gradient. An item is one head, whose scores exist only in scratch, a block of queries at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.native.gemm.tiles import panel_width, tile_height
from exjax_kernels.native.gradients.attention_head import HeadWriter
from exjax_kernels.native.gradients.pages import ask_for_huge_pages_around
from exjax_kernels.native.gradients.primitive import Gradients, TrainingLayer, Wanted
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
from exjax_kernels.native.language.values import Int, Pointer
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
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
        extras = Extras(*others)._asdict()
        mask, seeds = extras.pop("mask"), extras.pop("seeds")
        if mask is not None and self.fills:
            mask = mask == 0
        if seeds is not None:
            extras |= {"seeds": lax.bitcast_convert_type(seeds, np.uint32), "dropout_p": self.dropout_p}
        options = {"fills": self.fills, "left": self.left, "right": self.right, **extras}
        return attend(query, key, value, mask, self.scale, self.safe, Context(), **options).swapaxes(1, 2)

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

    @property
    def band(self) -> tuple[int, int]:
        """The layer's bounds, as numbers that are no larger than they need be."""
        most = self.query[1] + self.keys
        left, right = (most if x is None else min(max(x, -most), most) for x in (self.layer.left, self.layer.right))
        return left, right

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
        head = HeadWriter(self, item, operands, results, scratch)
        head.backward() if self.is_backward else head.forward()
