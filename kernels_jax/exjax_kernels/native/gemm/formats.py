"""The formats of narrow weights: how each is packed, and how a kernel unpacks it.

A weight is a matrix with a row for each output channel. Integers have a scale, and perhaps a zero point and an offset,
for each group in a row. A lane holds the words of one row, which shifts take apart.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax_ir.layout import Packing
from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm.packing import BytePanels, Panels, WordPanels
from exjax_kernels.native.gemm.tiles import Columns
from exjax_kernels.native.gemm.weights import Packed
from exjax_kernels.native.language.functions import pinned
from exjax_kernels.native.language.kernel import Shape, round_up, typed
from exjax_kernels.native.language.values import Index, Ints, Mask, Pointer, Vector

BFLOAT16, FLOAT16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)


class Scale(NamedTuple):
    """Of a vector of weights. An integer, less `zero`, times `factor`, plus `offset`, is a weight."""

    factor: Any = None
    zero: Vector | None = None
    offset: Vector | None = None


def is_known(quantization: Quantization, depth: int) -> bool:
    """Whether there is a `Format` for rows of `depth` such weights."""
    if quantization.is_fixed:
        return quantization.dtype in (BFLOAT16, FLOAT16)
    if quantization.is_packed:
        return 8 % quantization.bits == 0 or depth % run_of(quantization) == 0
    return quantization.dtype == np.int8


def run_of(quantization: Quantization) -> int:
    """The fewest weights that fill whole words."""
    return 32 // math.gcd(quantization.bits, 32)


@dataclass(frozen=True)
class Format:
    """For rows of `depth` weights. With `table_quantization`, the scales and offsets are small integers themselves.

    A run of integers is four chunks of whole bytes: one byte each for 2, 4 or 8 bits, and three or five for the others.
    Each byte of a word is from another chunk. So the same shifts give an integer of each chunk, which make a quad.

    With a `stripe_width`, panels are cut into stripes of so many columns, which lie far apart. A core reads several
    streams from memory faster than it reads one.
    """

    quantization: Quantization
    depth: int
    table_quantization: Quantization | None = None
    stripe_width: int = 0

    def __post_init__(self) -> None:
        if not is_known(self.quantization, self.depth) or self.depth < 1 or self.depth % self.group_size:
            raise ValueError(f"No kernel reads rows of {self.depth} weights of {self.quantization}")
        if self.table_quantization and self.depth % self._super_size:
            raise ValueError(f"The scales of rows of {self.depth} weights cannot be {self.table_quantization}")

    @property
    def bits(self) -> int:
        return self.quantization.bits

    @property
    def run(self) -> int:
        return run_of(self.quantization)

    @property
    def group_size(self) -> int:
        return (self.quantization.block and self.quantization.block[-1]) or self.depth

    @property
    def _super_size(self) -> int:
        """The weights that share a scale of scales."""
        groups = self.table_quantization and self.table_quantization.block[-1]
        return groups * self.group_size if groups else self.depth

    @property
    def excess(self) -> int:
        """By how much an unpacked integer exceeds the weight's."""
        return -self.quantization.widest_limits[0] if self.quantization.is_packed else 0

    @property
    def _tables(self) -> dict[str, tuple[int, np.dtype]]:
        """Those that it has, in the order of the operands: the weights that share an entry, and its dtype."""
        outer, inner = self.quantization, self.table_quantization
        dtypes = {"scales": outer.scale_dtype, "zero_points": outer.zero_point_dtype, "offsets": outer.offset_dtype}
        tables = {name: (self.group_size, dtype) for name, dtype in dtypes.items() if dtype is not None}
        for name in ("scales", "offsets"):
            if inner and inner.scale_dtype is not None and name in tables:
                tables[name] = self.group_size, inner.stored_dtype
                tables[f"super_{name}"] = self._super_size, inner.scale_dtype
        return tables

    def packings(self, width: int, groups: int, grain: int) -> list[Packing]:
        """For each of a narrow layer's `ARRAYS`. Zeros fill a row up to a multiple of `grain` weights."""
        plain, inner = Panels(width, groups), self.table_quantization
        table = BytePanels(width, groups, inner) if inner and inner.is_packed else plain
        if self.quantization.dtype == FLOAT16:  # an instruction widens a vector of them, if they lie side by side
            return [Panels(width, groups, multiple=grain, stripes=self._stripes(width))]
        dtype, chunk = self.quantization.stored_dtype, self.words(self.run)
        words = WordPanels(width, groups, dtype, self.words(grain), chunk=chunk, stripes=self._stripes(width))
        return [words, table, plain, table, plain, plain]

    def packed(self, width: int, grain: int) -> Packed:
        stored, depth = self.quantization.stored_dtype, round_up(self.depth, grain)
        lanes = self.stripe_width or width
        shape: Shape = (depth, lanes) if stored == FLOAT16 else (self.words(depth), lanes, 4 // stored.itemsize)
        tables = [typed((self.depth // size, width), dtype) for size, dtype in self._tables.values()]
        return Packed(width, (typed(shape, stored), *tables), self.bits, self._stripes(width))

    def _stripes(self, width: int) -> int:
        return width // (self.stripe_width or width)

    def words(self, weights: Any) -> Any:
        return weights * self.bits // 32

    def scale(self, tables: Sequence[Pointer], width: int, k: Index, column: Index, mask: Mask | None = None) -> Scale:
        """For one vector of a panel, at depth `k`."""
        entries, inner = {}, self.table_quantization
        for (name, (size, _)), table in zip(self._tables.items(), tables):
            entry = table + (0 if size == self.depth else k // size * width)
            if inner and name in ("scales", "offsets"):
                entry = entry.view(inner.dtype)
            entries[name] = entry.load(column, mask)
        for name in ("scales", "offsets"):
            if f"super_{name}" in entries:
                entries[name] *= entries[f"super_{name}"]
        return Scale(entries.get("scales"), entries.get("zero_points"), entries.get("offsets"))

    def number(self, run: Columns, place: Index) -> Vector:
        """What is stored at a place in a run, with its `excess`. A run of several words needs a fixed place."""
        if self.quantization.dtype == FLOAT16:
            return run.words.view(FLOAT16).load(place * run.width + run.first, run.mask)
        if self.quantization.dtype == BFLOAT16:
            return pinned((run.word(0) << (16 - 16 * place)) & 0xFFFF0000).as_floats()
        if self.bits == 8:
            return Vector.of((run.word(0) << (24 - 8 * place)) >> 24)
        per_chunk = self.run // 4
        return Vector.of(self._integers(run, place % per_chunk, 8 * (place // per_chunk), 1))

    def quads(self, run: Columns, first: int, count: int) -> Iterator[Ints]:
        """`count` integers from a place in a run, four to a lane, in the `order`. That is all the run, or a half."""
        for place in range(count // 4):
            quad = run.word(0) if self.bits == 8 else self._integers(run, place, 0, 0x01010101)
            if count < self.run:  # two chunks of this quad, and the same two of another
                other = self._integers(run, place + 4, 0, 0x01010101)
                quad = (quad >> 16) & 0xFFFF | other & 0xFFFF0000 if first else quad & 0xFFFF | other << 16
            yield quad

    def order(self, count: int) -> list[int]:
        """Which of so many integers each byte of their `quads` is."""
        per_chunk = self.run // 4
        starts = range(0, self.run, per_chunk) if count == self.run else (0, per_chunk, 4, per_chunk + 4)
        return [start + place for place in range(count // 4) for start in starts]

    def _integers(self, run: Columns, place: Index, shift: Index, ones: int) -> Ints:
        """The integer at a place in each chunk, from the bytes that are `ones` after the `shift`."""
        bits = self.bits
        if 8 % bits == 0:
            start = 4 - 4 * place if bits == 4 else bits * place  # a byte has the first of two in its high half
            return (run.word(0) >> (start + shift)) & (2**bits - 1) * ones
        assert isinstance(place, int)
        word, start = divmod(place * bits, 8)
        low = min(bits, 8 - start)
        integers = (run.word(word) >> (start + shift)) & (2**low - 1) * ones
        if low < bits:  # the rest is in the chunk's next byte
            integers |= ((run.word(word + 1) >> shift) << low) & (2**bits - 2**low) * ones
        return integers
