"""The inner loop of a product of bytes, and the forms in which it wants its operands.

With a dot product, a lane takes four bytes of the depth at a step. Without one it takes two, as int16: AVX2's
instruction for bytes saturates.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_kernels.native import tiles
from exjax_kernels.native.control import fold
from exjax_kernels.native.cpu import Cpu
from exjax_kernels.native.dots import INT8, UINT8, dot_bytes, dot_pairs, load_pairs
from exjax_kernels.native.emitter import module
from exjax_kernels.native.kernel import Shape, ceil_div
from exjax_kernels.native.language import Index, Ints, Pointer
from exjax_kernels.native.packing import Panels

Sums = list[list[Ints]]


def row_dtype(cpu: Cpu) -> np.dtype:
    """What the rows are held in."""
    return np.dtype(cpu.byte_dot or np.int16)


def depth_step(cpu: Cpu) -> int:
    return 4 // row_dtype(cpu).itemsize


def tile_height(cpu: Cpu, rows: int, vectors: int) -> int:
    """Without a dot product, a register holds each product before it is added."""
    return tiles.tile_height(cpu if cpu.byte_dot else replace(cpu, registers=cpu.registers - 1), rows, vectors)


@dataclass(frozen=True)
class BytePanels:
    """An array of (groups, panels, steps, width, step): `Panels` in which a column's `step` weights lie together."""

    width: int
    step: int
    groups: int = 1

    def array_shape(self, shape: Shape) -> Shape:
        groups, panels, depth, width = self._plain.array_shape(shape)
        return groups, panels, ceil_div(depth, self.step), width, self.step

    def pack(self, weight: Any) -> Any:
        groups, panels, steps, width, step = self.array_shape(weight.shape)
        plain = self._plain.pack(weight)
        padded = plain.__array_namespace__().pad(plain, [(0, 0), (0, 0), (0, -plain.shape[2] % step), (0, 0)])
        return padded.reshape(groups, panels, steps, step, width).swapaxes(3, 4).copy()

    def unpack(self, array: Any, shape: Shape) -> Any:
        groups, panels, depth, width = self._plain.array_shape(shape)
        return self._plain.unpack(array.swapaxes(3, 4).reshape(groups, panels, -1, width)[:, :, :depth], shape)

    def rows(self, array: Any, numbers: Any, shape: Shape) -> Any:
        """Of a matrix."""
        words = array[0, numbers // self.width, :, numbers % self.width]
        return words.reshape(*numbers.shape, array.shape[2] * self.step)[..., : shape[1]]

    @property
    def _plain(self) -> Panels:
        return Panels(self.width, self.groups)


def multiply(rows: list[Pointer], panel: Pointer, vectors: int, steps: int, ahead: tuple[Pointer, int] | None) -> Sums:
    """Rows of `row_dtype` times a panel. `ahead` is memory to prefetch, and its bytes for each step."""
    cpu = module().cpu
    size = cpu.lanes * depth_step(cpu)  # of a vector's weights
    byte_range = UINT8 if cpu.byte_dot == "uint8" else INT8

    def step(k: Index, sums: Sums) -> Sums:
        weights = panel + k * (vectors * size)
        if ahead:
            for line in range(0, ahead[1], 64):
                ahead[0].prefetch(k * ahead[1] + line)
        inputs = (row.view(np.int32).splat_ints(k) for row in rows)
        if not cpu.byte_dot:
            columns = [load_pairs(weights, v * size) for v in range(vectors)]
            return [[total + dot_pairs(x, w) for w, total in zip(columns, row)] for x, row in zip(inputs, sums)]
        columns = [weights.view(np.int32).load_ints(v * cpu.lanes) for v in range(vectors)]
        return [
            [dot_bytes(total, [x], [w], byte_range, INT8) for w, total in zip(columns, row)]
            for x, row in zip(inputs, sums)
        ]

    return fold(0, steps, step, [[Ints.of(0)] * vectors for _ in rows])
