"""From a kernel's sums to its stored result: scaling, the bias, the epilogue and the store.

A caller gives the arrays in a `Finish`. A kernel holds their shapes in an `Output`, and stores through a `Writer`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from exjax_kernels.native.gemm.byte_steps import BYTES, REQUANTIZE, requantize_unsigned
from exjax_kernels.native.gemm.epilogue import IDENTITY, Epilogue, read_extra
from exjax_kernels.native.language.byte_moves import as_interleaved, in_order, store_bytes
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.kernel import LINE, Shape, shape_of, typed
from exjax_kernels.native.language.values import Index, Ints, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import panel_vectors


class Scaling(NamedTuple):
    """Integer sums become floats as `(sum - zero_point * weight_sums) * scale * weight_scales`.

    The first two have a value for each column. `scale` and `zero_point` are the input's: numbers, or if it was
    quantized dynamically, float32 arrays with one value or one for each row.
    """

    weight_scales: Any
    weight_sums: Any
    scale: Any
    zero_point: Any

    @property
    def is_dynamic(self) -> bool:
        return not isinstance(self.scale, int | float)

    def map(self, function: Callable[[Any], Any]) -> Scaling:
        of_weights = function(self.weight_scales), function(self.weight_sums)
        if self.is_dynamic:
            return Scaling(*of_weights, function(self.scale), function(self.zero_point))
        return Scaling(*of_weights, float(self.scale), int(self.zero_point))


@dataclass(frozen=True)
class Finish:
    """What is done to sums before they are stored. Integer sums have a `scaling`.

    There is a bias, or None, for each product: a gated layer has two. The epilogue takes those, and then the `extras`.
    """

    biases: Sequence[Any] = (None,)
    epilogue: Epilogue = IDENTITY
    extras: Sequence[Any] = ()
    scaling: Scaling | None = None

    def map(self, function: Callable[[Any], Any]) -> Finish:
        """With something else in each array's place, such as its shape or its pointer."""
        scaling = self.scaling.map(function) if self.scaling else None
        biases = tuple(None if bias is None else function(bias) for bias in self.biases)
        return Finish(biases, self.epilogue, tuple(map(function, self.extras)), scaling)

    @property
    def arrays(self) -> list[Any]:
        """In the order of a kernel's operands."""
        arrays: list[Any] = []
        self.map(arrays.append)
        return arrays

    def output(self, shape: Sequence[int]) -> Output:
        return Output(typed(shape, self.epilogue.dtype), self.map(shape_of))


@dataclass(frozen=True)
class Output:
    """A result's shape, and a `Finish` with shapes in place of arrays. Its rows count along all axes but the last."""

    shape: Shape
    finish: Finish = Finish()

    def __post_init__(self) -> None:
        by_column = [*self.finish.biases, *(self.finish.scaling or ())[:2]]
        for shape in by_column:
            if shape is not None and tuple(shape) != self.shape[-1:]:
                raise ValueError(f"A result {self.shape} needs a bias or a scale for each column, not {shape}")

    @property
    def operands(self) -> list[Shape]:
        return self.finish.arrays

    @property
    def products(self) -> int:
        return len(self.finish.biases)

    @property
    def epilogue(self) -> Epilogue:
        return self.finish.epilogue

    @property
    def zero_point(self) -> int:
        """The input's, with which it is padded."""
        return self.finish.scaling.zero_point if self.finish.scaling else 0

    @property
    def cost(self) -> int:
        """Roughly the instructions for each vector."""
        return 8 + 8 * len(self.epilogue.steps)


class Writer:
    """An `Output` while its kernel is being written. It takes its own pointers from the front of `operands`.

    A kernel may shift its input before it multiplies, as from int8 to uint8. `zero` does the same to the zero point.
    """

    def __init__(
        self, output: Output, operands: Iterable[Pointer], result: Pointer, zero: Callable[[Any], Any] = lambda z: z
    ) -> None:
        pointers = iter(operands)
        self.output, self.result, self.zero = output, result, zero
        self.pointers = output.finish.map(lambda _: next(pointers))

    def panel(self, panel: Index, width: int, group: Index = 0, groups: int = 1) -> Iterator[Strip]:
        """`for strip in writer.panel(...)` writes its body for whole panels, and again for a group's last."""
        columns = self.output.shape[-1] // groups
        left = group * columns + panel * width
        for vectors in panel_vectors(panel, width, columns):
            yield Strip(self, left, [mask for _, mask in vectors], width=width)

    def write_tile(self, top: Index, panel: Index, sums: Sequence[Sequence[Any]]) -> None:
        """A panel of some rows, straight from the registers. For one product in one group."""
        width = len(sums[0]) * module().cpu.lanes
        for strip in self.panel(panel, width):
            strip.write_rows(top, sums)

    def write(self, row: Index, column: Index, mask: Mask | None, value: Vector | Ints) -> None:
        """One vector."""
        Strip(self, column, [mask]).write(row, [value])

    def prefetch(self, row: Index, height: int, column: Index, width: int) -> None:
        """A tile of the result, and of each extra operand that is as large."""
        shape = self.output.shape
        large = [array for array, extra in self.extras if math.prod(extra) == math.prod(shape)]
        for array in [self.result, *large]:
            corner = array + (row * shape[-1] + column)
            for down, across in itertools.product(range(height), range(0, width, 4 * LINE // array.dtype.itemsize)):
                corner.prefetch(down * shape[-1] + across)

    @property
    def extras(self) -> list[tuple[Pointer, Shape]]:
        return list(zip(self.pointers.extras, self.output.finish.extras))

    def scale(self, row: Index) -> Any:
        """The input's."""
        return self._of_input("scale", row)

    def zero_point(self, row: Index) -> Any:
        """The input's."""
        zero_point = self._of_input("zero_point", row)
        return zero_point.rounded() if isinstance(zero_point, Vector) else zero_point

    def _of_input(self, name: str, row: Index) -> Any:
        given, shape = getattr(self.pointers.scaling, name), getattr(self.output.finish.scaling, name)
        return read_extra(given, shape, self.output.shape, row, 0, None) if isinstance(given, Pointer) else given


class Strip:
    """Up to four vectors of columns from `left`, one for each mask. Their biases and scales are loaded only once.

    With `is_interleaved` the sums come as `as_interleaved` would arrange them. Without `adds_bias` they already hold
    the `biases`.
    """

    def __init__(
        self,
        writer: Writer,
        left: Index,
        masks: Sequence[Mask | None],
        *,
        width: int = 0,
        is_interleaved: bool = False,
        adds_bias: bool = True,
    ) -> None:
        self.writer, self.left, self.masks, self.width = writer, left, masks, width
        self.is_interleaved, self.adds_bias = is_interleaved, adds_bias
        self.starts = range(0, len(masks) * module().cpu.lanes, module().cpu.lanes)
        self.biases = [None if bias is None else self._by_column(bias) for bias in writer.pointers.biases]
        self.scaling = scaling = writer.pointers.scaling
        if scaling:
            self.weight_scales = self._by_column(scaling.weight_scales)
            self.weight_sums = self._by_column(scaling.weight_sums)
            self.fixed_terms = None if scaling.is_dynamic else self._scaling_terms(0)

    def write(self, row: Index, sums: Sequence[Any]) -> None:
        """A row's sums, one for each vector."""
        self.write_rows(row, [sums])

    def write_rows(self, top: Index, rows: Sequence[Sequence[Any]]) -> None:
        corner = self._address(top)
        for down, sums in enumerate(rows):
            self._write(top + down, corner + down * self.writer.output.shape[-1], [sums])

    def write_from(self, row: Index, sums: Pointer) -> None:
        """A row's sums that lie in memory. Those of a gated layer's second product are a panel's width further."""
        load = sums.load_ints if self.scaling else sums.load
        products = [[load(part * self.width + at) for at in self.starts] for part in range(len(self.biases))]
        self._write(row, self._address(row), products)

    def _address(self, row: Index) -> Pointer:
        return self.writer.result + (row * self.writer.output.shape[-1] + self.left)

    def _by_column(self, array: Pointer) -> list[Any]:
        load = (array + self.left).load_ints if array.dtype == np.int32 else (array + self.left).load
        vectors: list[Any] = [load(at, mask) for at, mask in zip(self.starts, self.masks)]
        return as_interleaved(vectors) if self.is_interleaved else vectors

    def _scaling_terms(self, row: Index) -> list[tuple[Ints | None, Vector]]:
        """For each vector: what the zero point has added to the sums, if anything, and their scale."""
        zero, scale = self.writer.zero(self.writer.zero_point(row)), self.writer.scale(row)
        has_offset = isinstance(zero, Ints) or zero != 0
        offsets = [sums * zero if has_offset else None for sums in self.weight_sums]
        return list(zip(offsets, [scales * scale for scales in self.weight_scales]))

    def _with_bias(self, row: Index, sums: Sequence[Any], biases: list[Vector] | None) -> list[Any]:
        """Floats, from one product's sums."""
        if not self.scaling:
            return [total + bias for total, bias in zip(sums, biases)] if biases and self.adds_bias else list(sums)
        values = []
        for vector, (offset, scale) in enumerate(self.fixed_terms or self._scaling_terms(row)):
            total = sums[vector] if offset is None else sums[vector] - offset
            values.append(fma(Vector.of(total), scale, biases[vector] if biases else 0.0))
        return values

    def _write(self, row: Index, target: Pointer, products: Sequence[Sequence[Any]]) -> None:
        output, epilogue = self.writer.output, self.writer.output.epilogue
        inputs = [self._with_bias(row, sums, biases) for sums, biases in zip(products, self.biases)]
        # Several whole vectors of bytes are narrowed together. For four, that also undoes the interleaving.
        packs = target.dtype in BYTES and len(self.masks) > 1 and all(mask is None for mask in self.masks)
        stays_interleaved = self.is_interleaved and packs and len(self.masks) == 4 and not self.writer.extras
        if self.is_interleaved and not stays_interleaved:
            inputs = [in_order(values) for values in inputs]

        def results(epilogue: Epilogue) -> Iterator[Any]:
            for at, mask, *values in zip(self.starts, self.masks, *inputs):
                extras = [read_extra(*extra, output.shape, row, self.left + at, mask) for extra in self.writer.extras]
                yield epilogue(*values, *extras)

        if not packs:
            for at, mask, value in zip(self.starts, self.masks, results(epilogue)):
                target.store(at, value, mask)
        elif (last := epilogue.last_step) and last.op == REQUANTIZE:
            floats = results(replace(epilogue, steps=epilogue.steps[:-1], output=dict(last.values)["input"]))
            unsigned = [requantize_unsigned(x, **dict(last.constants)) for x in floats]
            store_bytes(unsigned, np.dtype(np.uint8), target, stays_interleaved)
        else:
            store_bytes(list(results(epilogue)), target.dtype, target, stays_interleaved)
