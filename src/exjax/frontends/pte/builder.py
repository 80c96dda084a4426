"""Building a method's program: weights and sizes that have lost their names, and the nodes of nested graphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from exjax.frontends.common.builder import ImportBuilder
from exjax_ir.errors import FormatError
from exjax_ir.graph import Node, Value
from exjax_ir.limits import INFLATION_BYTES, INFLATION_RATIO
from exjax_ir.program import InputKind, InputSpec
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Size
from exjax_ir.types import TensorType, Type

MAX_NODES = 200_000

_STEMS = {InputKind.PARAMETER: "param", InputKind.BUFFER: "buffer", InputKind.CONSTANT_TENSOR: "constant"}


class MethodBuilder(ImportBuilder):
    def __init__(self, file_size: int) -> None:
        super().__init__()
        self._budget = INFLATION_BYTES + INFLATION_RATIO * file_size
        self._counters = {stem: itertools.count() for stem in (*_STEMS.values(), "node")}
        self._matrices: dict[Any, Value] = {}
        self.sizes = SymbolicDimManager()

    def append(self, node: Node) -> Node:
        if next(self._counters["node"]) > MAX_NODES:
            raise FormatError(f"it has more than the limit of {MAX_NODES:,} ops")
        return super().append(node)

    def spend(self, size: int) -> None:
        """Count bytes of the file that are used, perhaps not for the first time."""
        self._budget -= size
        if self._budget < 0:
            raise FormatError(f"its weights repeat to more than {INFLATION_RATIO} times the size of the file")

    def unknown(self) -> Size:
        """A size that only running will tell."""
        return self.sizes.new_dim().size

    def weight(self, array: np.ndarray, kind: InputKind | None = None, name: str = "") -> Value:
        """Without a `kind`, floats are parameters, except for lone numbers."""
        type = TensorType(array.dtype, array.shape)
        kind = kind or (InputKind.PARAMETER if type.is_floating and type.rank else InputKind.CONSTANT_TENSOR)
        # The file stores equal bytes once. Equal matrices were tied; equal vectors, such as zero biases, were not.
        identity = array.ctypes.data, array.strides, type, kind, name
        if identity in self._matrices:
            return self._matrices[identity]
        if any(array.strides):  # not so for the zeros that state starts from
            self.spend(array.nbytes)
        while not name or name in self._names:
            name = f"{_STEMS[kind]}_{next(self._counters[_STEMS[kind]])}"
        value = self.declare(InputSpec(kind, name), type, array)
        if kind is not InputKind.BUFFER and sum(size > 1 for size in array.shape) > 1:
            self._matrices[identity] = value
        return value

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        if list(dims) == list(range(value.tensor.rank)):
            return value
        type = value.tensor.with_shape([value.tensor.shape[dim] for dim in dims])
        return self.add("aten.permute.default", type, self=value, dims=tuple(dims))

    def view(self, value: Value, shape: tuple[int, ...]) -> Value:
        if value.tensor.shape == shape:
            return value
        return self.add("aten.view.default", value.tensor.with_shape(shape), self=value, size=shape)

    @contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """New nodes go to this list, and not to the graph."""
        outer, self._nodes = self._nodes, []
        with self.tensors.nested():
            yield self._nodes
        self._nodes = outer

    def formal(self, name: str, type: Type) -> Value:
        """An input of a nested graph."""
        value = Value(self._unique(name), type)
        self._values.add(value)
        return value
