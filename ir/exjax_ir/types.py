"""The types of values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from exjax_ir.errors import SpecViolationError
from exjax_ir.layout import Layout, Packing
from exjax_ir.shape.sizes import Expr, Size, symbols_of


@dataclass(frozen=True, slots=True)
class TensorType:
    """`shape` is always in PyTorch's order. The array that holds the value has its axes permuted to `dim_order`.

    A weight's array may be in a kernel's own `packing` in place of that.
    """

    dtype: np.dtype
    shape: tuple[Size, ...]
    dim_order: tuple[int, ...] = ()
    packing: Packing | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dim_order", tuple(self.dim_order or range(self.rank)))
        if sorted(self.dim_order) != list(range(self.rank)):
            raise SpecViolationError(f"{self.dim_order} is not an order of {self.rank} dims")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return not any(isinstance(size, Expr) for size in self.shape)

    @property
    def is_permuted(self) -> bool:
        return self.dim_order != tuple(range(self.rank))

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype.type.__name__  # `dtype.name` takes ten times as long

    @property
    def layout(self) -> Layout:
        return self.packing or self.dim_order

    @property
    def array_shape(self) -> tuple[Size, ...]:
        return self.packing.array_shape(self.shape) if self.packing else tuple(self.shape[d] for d in self.dim_order)

    def with_layout(self, layout: Layout) -> TensorType:
        if isinstance(layout, tuple):
            return TensorType(self.dtype, self.shape, layout if len(layout) == self.rank else ())
        return TensorType(self.dtype, self.shape, (), layout)

    def with_shape(self, shape: Any) -> TensorType:
        return TensorType(self.dtype, shape)

    def with_dtype(self, dtype: Any) -> TensorType:
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        order = "@" + "".join(map(str, self.dim_order)) if self.is_permuted else ""
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]{f'@{self.packing}' if self.packing else order}"


@dataclass(frozen=True, slots=True)
class ScalarType:
    """A Python number that can differ between calls; `expr` says how it follows from the program's symbols."""

    kind: Literal["int", "float", "bool", "index"]
    expr: Size | None = None

    def __str__(self) -> str:
        return self.kind if self.expr is None else f"{self.kind}({self.expr})"


@dataclass(frozen=True, slots=True)
class FixedType:
    """A Python value that the export fixed, such as `use_cache=False`."""

    value: bool | int | float | str | None

    def __str__(self) -> str:
        return f"fixed({self.value!r})"


Type = TensorType | ScalarType | FixedType
INDEX = ScalarType("index")
NONE = FixedType(None)


def sizes_in(type: Type) -> tuple[Any, ...]:
    """A tensor's shape. A Python number counts as one size, which is `None` unless its type states it."""
    return type.shape if isinstance(type, TensorType) else (getattr(type, "expr", None),)


def symbols_in(type: Type) -> set[str]:
    return set().union(*map(symbols_of, sizes_in(type)))
