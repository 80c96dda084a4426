"""A program's weights, each rounded once for all its methods."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax._support.deferred import blocks
from exjax._support.progress import progress
from exjax._support.spill import Spill
from exjax._support.weights import owned
from exjax.lowering.target import Target
from exjax.passes.rewrite import constant_weights
from exjax.quantization.blockwise import Parts, Rounding, round_in_blocks
from exjax.quantization.derived import array_of, permuted
from exjax.quantization.errors import RUINED, histogram_of, relative_error
from exjax.quantization.rounding import GROUP_SIZE, Rounded, to_int4, to_int8
from exjax.quantization.sites import Rows
from exjax_ir.errors import InputError
from exjax_ir.graph import Value, map_args
from exjax_ir.program import SHARED_KINDS, Program
from exjax_ir.quantization import by_channel

# Trained weights are smaller, as a rule, and so are spared the time of a check.
_HUGE = 32


class Store:
    """The arrays of a quantized program. Its methods share a weight by holding one array, under one name."""

    def __init__(self) -> None:
        self.spill = Spill()
        self.rounded: dict[Hashable, Rounded] = {}
        # An array keeps its id only while it lives, so these two hold the old ones.
        self._shared: dict[str, Any] = {}
        self._copies: dict[int, tuple[Any, np.ndarray]] = {}
        self._named: dict[str, np.ndarray] = {}
        self._numbers: dict[Hashable, int] = {}

    def constants(self, method: Program) -> dict[Value, Any]:
        """The weights that it never writes, with one array for a name that the methods share."""
        arrays = constant_weights(method)
        shared = {value: name for name, value in method.inputs(*SHARED_KINDS).items()}
        return {v: self._shared.setdefault(shared[v], a) if v in shared else a for v, a in arrays.items()}

    def number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def name(self, array: np.ndarray, wanted: str) -> str:
        names = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
        return next(name for name in names if self._named.setdefault(name, array) is array)

    def with_copies(self, method: Program) -> Program:
        """With copies of the weights that it still has from the float program, whose files may change or go."""
        weights, new = dict(method.weights), {*map(id, self._named.values())}
        for name in progress([name for name in weights if id(weights[name]) not in new], "Copying weights"):
            weight = weights[name]
            if id(weight) not in self._copies:
                self._copies[id(weight)] = weight, self.spill.keep(weight)
            weights[name] = self._copies[id(weight)][1]
        return replace(method, weights=weights)


class Weights:
    """The values of a method's weights, and of what it computes from them.

    `numbers` has one for each, which is the same in every method that computes it alike from the same arrays.
    """

    def __init__(self, method: Program, target: Target, origins: Mapping[Value, Value], store: Store) -> None:
        self.origins, self.store = origins, store
        self._graph, self._target, self._arrays = method.graph, target, store.constants(method)
        self.numbers = {value: store.number((id(array), value.type)) for value, array in self._arrays.items()}
        for value in origins:
            if node := value.node:
                args = repr(map_args(lambda operand: [self.numbers[operand]], node.args))
                self.numbers[value] = store.number((node.op, args, node.outputs.index(value)))

    def floats(self, value: Value) -> np.ndarray:
        return owned(array_of(value, self._graph, self._arrays, self._target), value.tensor.dtype)

    def would_be_lost(self, rows: Rows, bits: int) -> bool:
        """Whether huge weights, as in a table of masks, leave no steps for the others in their channels."""
        _, quantization, scales, _ = self.rounded(rows, bits)
        if _largest(scales) * 2**quantization.bits <= 2 * _HUGE:
            return False
        histogram: Any = 0.0
        for _, block in blocks(self._parts(rows).array):
            floats = np.asarray(block, np.float32).reshape(-1, rows.depth)
            integers, _, scales, _ = to_int8(floats)
            histogram += histogram_of(integers * scales[:, None], floats)
        return relative_error(histogram) > RUINED

    def is_rounded(self, rows: Rows, bits: int) -> bool:
        return self._key(rows, bits) in self.store.rounded

    def rounded(self, rows: Rows, bits: int, rounding_of: Callable[[int], Rounding] | None = None) -> Rounded:
        """A matrix, and anything in 4 bits, has its channels first. Rows that are not whole groups get 8 bits.

        The first call decides. It may say how to round each of the weight's `rows.parts` to 4 bits.
        """
        if (key := self._key(rows, bits)) not in self.store.rounded:
            bits = key[-1]
            nearest = to_int4 if bits == 4 else to_int8
            matrix = round_in_blocks(self._parts(rows), bits, rounding_of or (lambda _: nearest), self.store.spill)
            if not math.isfinite(_largest(matrix.scales)):
                name = self.origins[rows.weight].name
                raise InputError(f"the weight {name!r} holds NaN or infinity; leave it in float with skip=[{name!r}]")
            self.store.rounded[key] = self._shaped(matrix, rows)
        return self.store.rounded[key]

    def _key(self, rows: Rows, bits: int) -> tuple[int, int, bool, int]:
        return self.numbers[rows.weight], rows.axis, rows.is_stack, 8 if rows.depth % GROUP_SIZE else bits

    def _parts(self, rows: Rows) -> Parts:
        array = array_of(rows.weight, self._graph, self._arrays, self._target)
        return Parts(permuted(array, _swapped(range(array.ndim), rows.axis)), rows.parts, rows.is_stack)

    def _shaped(self, matrix: Rounded, rows: Rows) -> Rounded:
        integers, quantization, scales, _ = matrix
        shape: Any = rows.weight.tensor.shape
        if rows.is_stack:
            integers, scales = (array.reshape(shape[0], -1, *array.shape[1:]) for array in (integers, scales))
            return Rounded(integers, replace(quantization, block=(1, *quantization.block)), scales)
        if quantization.is_packed or len(shape) == 2:
            return matrix
        integers = integers.reshape(_swapped(shape, rows.axis))
        integers = self.store.spill.keep(integers.swapaxes(0, rows.axis)) if rows.axis else integers
        return Rounded(integers, replace(quantization, block=by_channel(rows.axis, len(shape))), scales)


def _swapped(items: Sequence[int], index: int) -> tuple[int, ...]:
    """With the first and that one in each other's places."""
    swapped = list(items)
    swapped[0], swapped[index] = items[index], items[0]
    return tuple(swapped)


def _largest(scales: np.ndarray) -> float:
    return float(np.max([np.abs(block.astype(np.float32)).max() for _, block in blocks(scales)]))
