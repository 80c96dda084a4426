"""Rows of int8 or uint8 times int8 weights, four at a step. The sums are exact, and the store scales them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from exjax_ir.layout import Packing
from exjax_kernels.native.gemm.item import Item
from exjax_kernels.native.gemm.microkernels.base import Microkernel
from exjax_kernels.native.gemm.packing import Panels, WordPanels
from exjax_kernels.native.gemm.rows import Copied, InPlace, Reader, Rows
from exjax_kernels.native.gemm.weights import Packed, Weights
from exjax_kernels.native.language.byte_moves import copy_bytes, factor_dtype, moved
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.dots import INT8, UINT8, dot_bytes
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.kernel import ceil_div, dtype_of, round_up, typed
from exjax_kernels.native.language.values import Index, Ints, Pointer
from exjax_kernels.native.runtime.cpu import Cpu

WORD = 4  # bytes of the depth that a lane takes at a step
_FEW_TAPS = 7  # that are written out


@dataclass(frozen=True)
class Bytes(Microkernel):
    """With the processor's dot product of bytes, or failing that with pairs of int16."""

    has_unsigned_weights: bool = False

    sums, adds_floats, cost = np.int32, False, 0.25
    is_unrolled = False  # that would gain nothing, and take longer to compile

    def packings(self, packing: Panels) -> list[Packing]:
        if packing != Panels(packing.width, packing.groups):
            raise ValueError(f"Products of bytes cannot read weights in the order of {packing}")
        return [WordPanels(packing.width, packing.groups, np.dtype(np.int8), is_unsigned=self.has_unsigned_weights)]

    def parts(self, cpu: Cpu, rows: InPlace, width: int) -> tuple[Rows, Weights, Microkernel]:
        words = typed((ceil_div(rows.depth, WORD), width, WORD), np.int8)
        return self.rows(cpu, rows), Packed(width, (words,), 8), self

    def rows(self, cpu: Cpu, source: InPlace) -> Rows:
        return Gathered(source, factor_dtype(cpu))

    def add_product(self, inputs: Ints, weights: Ints, total: Ints) -> Ints:
        return dot_bytes(total, [inputs], [weights], UINT8 if factor_dtype(module().cpu) == np.uint8 else INT8, INT8)


@dataclass(frozen=True)
class Gathered(Copied):
    """A row's runs side by side, in the kind of byte that the dot product takes. Any padding meets zero weights."""

    time = 0.2

    @property
    def run(self) -> int:
        return round_up(self.source.depth, WORD)

    def copy_row(self, item: Item, row: Index, read: Reader, target: Pointer) -> None:
        taps, run = self.source.taps, self.source.run
        for tap in range(taps) if taps <= _FEW_TAPS else loop(0, taps):
            copy_bytes(read(tap)[0], target.view(self.dtype) + tap * run, run)

    def zero_point(self, of_input: Any) -> Any:
        return moved(of_input, dtype_of(self.source.input), self.dtype)
