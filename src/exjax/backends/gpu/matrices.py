"""A weight as the GPU's kernels take it, and its product with many rows, which runs on tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from exjax_ir.quantization import Quantization
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.xla.linalg.matmul import dot
from exjax_kernels.xla.quantized.narrow import ARRAYS, float_tables, narrow_floats


@dataclass(frozen=True)
class Matrix:
    """N × K, or a stack of such. The fields are the arguments of `exjax.narrow_linear`; floats have no tables."""

    weight: Array
    quantization: Quantization
    scales: Array | None = None
    zero_points: Array | None = None
    offsets: Array | None = None
    table_quantization: Quantization | None = None
    super_scales: Array | None = None
    super_offsets: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> Matrix:
        present = [name for name in ARRAYS if getattr(self, name) is not None]
        arrays: dict[str, Any] = {name: function(getattr(self, name)) for name in present}
        return replace(self, **arrays)

    @property
    def is_only_converted(self) -> bool:
        """Whether XLA's product can read it as it is. That converts an operand, but neither unpacks nor scales it."""
        return not self.quantization.is_packed and self.quantization.block[1:] in ((), (None,))

    def floats(self, dtype: Any) -> Array:
        return (self.weight if self.scales is None else narrow_floats(**vars(self))).astype(dtype)

    def tables(self) -> list[Array | None]:
        """The scales, the zero points and the offsets, as float32."""
        scales, offsets = float_tables(
            self.scales, self.offsets, self.table_quantization, self.super_scales, self.super_offsets
        )
        return [None if table is None else cast(table, np.float32) for table in (scales, self.zero_points, offsets)]


def scaled(total: Array, rows_total: Array, scales: Any, zero_points: Any, offsets: Any) -> Array:
    """A product with real weights, from the `total` with their integers and from the sum of the input."""
    total = total if zero_points is None else total - rows_total * zero_points
    total = total if scales is None else total * scales
    return total if offsets is None else total + rows_total * offsets


def multiply(rows: Array, matrix: Matrix, ctx: Context, dtype: Any = None) -> Array:
    """[..., M, K] by [..., N, K], with operands of the rows' type. The result is as `dot` gives it for `dtype`."""
    batch = tuple(range(rows.ndim - 2))
    dims = (((rows.ndim - 1,),) * 2, (batch, batch))
    if matrix.scales is None or not matrix.is_only_converted:
        return dot(rows, matrix.floats(rows.dtype), dims, ctx, dtype)
    # A half type holds every byte. `cast` would go by way of float32, and XLA would then write the result out.
    total = dot(rows, matrix.weight.astype(rows.dtype), dims, ctx)
    by_column = (None if table is None else table.mT for table in matrix.tables())
    return cast(scaled(total, widen(rows).sum(-1, keepdims=True), *by_column), dtype or total.dtype)
