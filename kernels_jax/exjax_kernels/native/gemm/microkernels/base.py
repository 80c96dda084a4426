"""What a microkernel is. The plain one multiplies float32."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from exjax_ir.layout import Packing
from exjax_kernels.native.gemm import tiles
from exjax_kernels.native.gemm.item import Tile
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import InPlace, Rows
from exjax_kernels.native.gemm.tiles import Sums, add_sums, resume_sums
from exjax_kernels.native.gemm.weights import Packed, Unpacked, Weights
from exjax_kernels.native.language.control import branch, fold
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.kernel import LINE
from exjax_kernels.native.language.values import Index, Pointer
from exjax_kernels.native.language.vector_loops import LONG_SUM
from exjax_kernels.native.runtime.cpu import Cpu


@dataclass(frozen=True)
class Microkernel:
    """A weight format on one instruction set: how it is packed, which rows it takes, and how it multiplies a tile.

    A step is one instruction for each sum. It multiplies as many values of a row as fill a 32-bit lane.
    """

    sums: ClassVar[type] = np.float32
    adds_floats: ClassVar[bool] = True  # term by term, so that the order of a sum shows in its bits
    unpacks: ClassVar[bool] = False  # words of weights, before it can multiply them
    is_unrolled: ClassVar[bool] = True
    cost: ClassVar[float] = 1.0  # in instructions, for each value of the depth

    @property
    def grain(self) -> int:
        """Slices of a run start at multiples of this."""
        return LINE

    def packings(self, packing: Panels) -> list[Packing]:
        """For the weight, and then for any tables, in panels as wide as the float32 `packing`."""
        return [packing]

    def float_weights(self, width: int, depth: int, window: int) -> Packed | Unpacked:
        """The weights as float32, where the depth runs over the `window`'s taps and then the channels."""
        return Packed(width, ((depth, width),))

    def parts(self, cpu: Cpu, rows: InPlace, width: int) -> tuple[Rows, Weights, Microkernel]:
        """Those of a product with these rows."""
        return rows, self.float_weights(width, rows.depth, rows.window), FLOAT32

    def tile_height(self, cpu: Cpu, rows: int, vectors: int) -> int:
        return tiles.tile_height(cpu, rows, vectors)

    def add_product(self, inputs: Any, weights: Any, total: Any) -> Any:
        """A step, for one sum."""
        return fma(inputs, weights, total)

    def multiply(self, tile: Tile) -> Sums | None:
        """The tile's sums up to the end of its slice; or None, if it has left them in `tile.sums`."""
        rows, part, blocks = tile.rows, tile.slice, tile.blocks
        shape = blocks.height, blocks.width // module().cpu.lanes

        def add_tap(tap: Index, sums: Sums) -> Sums:
            def add() -> Sums:
                return self.add_run(tile, tile.read(tap), tap * rows.run + part.offset, sums)

            return branch(rows.uses(tap, tile.item.phase), add, lambda: sums)

        # In a long sum each slice starts from zero, so that its terms are not rounded to the size of the total.
        is_long = self.adds_floats and rows.depth > LONG_SUM
        sums = resume_sums(tile.sums, *shape, is_long or part.is_first)
        sums = add_tap(part.first_tap, sums) if blocks.taps == 1 else fold(part.first_tap, part.stop_tap, add_tap, sums)
        if is_long:
            return branch(part.is_first, lambda: sums, lambda: add_sums(sums, resume_sums(tile.sums, *shape, False)))
        return sums

    def add_run(self, tile: Tile, rows: list[Pointer], k: Index, sums: Sums) -> Sums:
        """Adds the slice's part of one tap, which starts at `rows`, and at depth `k` in the weights."""
        per_word = 32 // tile.weights.bits
        words = tile.slice.length // per_word
        divisor = math.gcd(tile.rows.run, tile.blocks.run) // per_word if self.is_unrolled else 1
        panels, ahead = tile.weights.read(tile, k), tile.ahead(k, per_word)
        return tiles.multiply(sums, rows, panels, words, divisor, tile.rows.spacing, ahead, self.add_product)


FLOAT32 = Microkernel()
