"""A convolution's integer weights as floats, made at each call just before they are read, and so while in the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.language.control import loop
from exjax_kernels.native.language.kernel import Kernel, Shape, shape_of, typed
from exjax_kernels.native.language.sweeps import bundles
from exjax_kernels.native.language.values import Int, Pointer, Vector
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


@dataclass(frozen=True)
class Widen(Kernel):
    """From the panels of a matrix to those of a filter, whose depth runs over `taps` first. An item is a panel.

    The last operand is not read: it is the layer's input, without which XLA would widen all filters at the start.
    """

    packed: Shape
    taps: int
    format: Format
    after: Shape

    def __post_init__(self) -> None:
        if self.packed[2] % self.taps or self.packed[2] % (self.format.groups * 8 // self.format.bits):
            raise ValueError(f"{self.format} does not fit a filter of {self.packed} with {self.taps} taps")

    @property
    def operands(self) -> list[Shape]:
        (*panels, depth, width), format = self.packed, self.format
        parameters = [typed((*panels, format.groups, width), dtype) for dtype in format.parameters]
        return [typed((*panels, depth * format.bits // 8, width), format.dtype), *parameters, self.after]

    results = property(lambda self: [self.packed])
    items = property(lambda self: self.packed[0] * self.packed[1])
    cost = property(lambda self: 4 * math.prod(self.packed) // self.cpu.lanes)

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Pointer) -> None:
        (*_, depth, width), groups, per_byte = self.packed, self.format.groups, 8 // self.format.bits
        source, target = operands[0] + item * (depth // per_byte * width), results[0] + item * (depth * width)
        length = depth // per_byte // groups
        for columns, mask in bundles(width, 4):
            for group in loop(0, groups):
                tables = [table + (item * groups + group) * width for table in operands[1:-1]]
                scales, *given = ([table.load(column, mask) for column in columns] for table in tables)
                zeros = [
                    zero + 8.0 * (per_byte - 1) for zero in (given[0] if given else [Vector.of(0.0)] * len(scales))
                ]
                for byte in loop(group * length, (group + 1) * length):
                    loaded = [source.load_ints(byte * width + column, mask) for column in columns]
                    for part in range(per_byte):
                        k = byte * per_byte + part
                        row = target + (k % self.taps * (depth // self.taps) + k // self.taps) * width
                        for column, x, scale, zero in zip(columns, loaded, scales, zeros):
                            integers = x if per_byte == 1 else x & 15 if part else x >> 4
                            row.store(column, (Vector.of(integers) - zero) * scale, mask)


def matrix_packing(packing: Panels) -> Panels:
    """For the integers, the scales and the zero points of a filter that is wanted in `packing`."""
    return Panels(packing.width, packing.groups)


def widen(cpu: Cpu, arrays: Sequence[Any], format: Format, shape: Shape, packing: Panels, after: Any) -> jax.Array:
    taps = 1 if packing.channels_first else math.prod(shape[2:])
    kernel = Widen(packing.array_shape(shape), taps, format, shape_of(after), cpu=cpu)
    return launch(kernel, *(array for array in arrays if array is not None), after)[0]
