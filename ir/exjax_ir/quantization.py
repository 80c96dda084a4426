"""How integers stand for real numbers, and how those of fewer than 8 bits are packed into bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_ir.errors import SpecViolationError
from exjax_ir.shape.sizes import Size

QUANTIZE, DEQUANTIZE, UNPACK = "exjax.quantize", "exjax.dequantize", "exjax.unpack_int4"
# Where in a byte the successive integers lie, by their number of bits. ExecuTorch's embeddings have the same.
_SHIFTS = {4: (4, 0), 2: (0, 2, 4, 6)}


@dataclass(frozen=True)
class Quantization:
    """An integer `q` of `dtype`, from `limits[0]` to `limits[1]`, stands for `(q - zero point) * scale`.

    With fewer `bits` than the dtype has, the integers are packed along the last axis, as `unpack` reads them.

    A whole tensor may have one fixed `scale` and `zero_point`. Otherwise tables beside it, of `scale_dtype` and
    perhaps `zero_point_dtype`, have an entry for each block. `block` is a block's size along each axis, with `None` for
    all of the axis: `(1, None)` gives each row of a matrix a scale, and `(1, 32)` each group of 32 in a row. With no
    `block`, the tables have one entry, which counts as a Python number does.

    `bits` and `limits` default to all that there is room for. A bfloat16 weight is the dtype alone, with no limits.
    """

    dtype: np.dtype
    bits: int = 0
    limits: tuple[int, ...] = ()
    scale: float = 1.0
    zero_point: int = 0
    block: tuple[int | None, ...] = ()
    scale_dtype: np.dtype | None = None
    zero_point_dtype: np.dtype | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "bits", self.bits or 8 * self.dtype.itemsize)
        if self.is_packed and (self.dtype != np.int8 or self.bits not in _SHIFTS):
            raise SpecViolationError(f"{self.dtype.name} cannot be packed into {self.bits} bits")
        object.__setattr__(self, "limits", tuple(self.limits) or self.widest_limits)
        if len(self.limits) != len(self.widest_limits) or any(size is not None and size < 1 for size in self.block):
            raise SpecViolationError(f"{self} must have a lowest and a highest integer, and blocks that are not empty")

    @property
    def widest_limits(self) -> tuple[int, ...]:
        if self.dtype.kind not in "iu":
            return ()
        lowest = -(2 ** (self.bits - 1)) if self.dtype.kind == "i" else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def is_packed(self) -> bool:
        return self.bits != 8 * self.dtype.itemsize

    @property
    def is_fixed(self) -> bool:
        """Whether it has no tables."""
        return self.scale_dtype is None

    @property
    def stored_dtype(self) -> np.dtype:
        """That of the array that holds the integers."""
        return np.dtype(np.uint8) if self.is_packed else self.dtype

    def unpacked_shape(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        return (*stored[:-1], stored[-1] * (8 // self.bits)) if self.is_packed else tuple(stored)

    def counts(self, shape: Sequence[Size]) -> tuple[Any, ...]:
        """How many blocks lie along each axis of a tensor whose unpacked shape this is."""
        block = self.block or (None,) * len(shape)
        return tuple(1 if b is None else size if b == 1 else size // b for size, b in zip(shape, block, strict=True))

    def with_tables(self, block: Sequence[int | None], scales: Any, zero_points: Any) -> Quantization:
        """The tables are arrays or tensor types, and there may be no `zero_points`."""
        dtypes = {"scale_dtype": scales.dtype, "zero_point_dtype": None if zero_points is None else zero_points.dtype}
        return replace(self, scale=1.0, zero_point=0, block=tuple(block), **dtypes)

    def __str__(self) -> str:
        details: dict[str, Any] = {"scale": self.scale, "zero_point": self.zero_point}
        if not self.is_fixed:
            block = ", ".join("all" if size is None else str(size) for size in self.block)
            details = {"block": f"[{block}]", "scales": self.scale_dtype, "zero_points": self.zero_point_dtype}
        if self.limits != self.widest_limits:
            details["limits"] = list(self.limits)
        name = f"int{self.bits}" if self.is_packed else self.dtype.name
        return f"{name}<{', '.join(f'{key}={value}' for key, value in details.items() if value is not None)}>"


def by_channel(axis: int, rank: int) -> tuple[int | None, ...]:
    """The block that gives each index along `axis` a scale."""
    return tuple(1 if dim == axis % rank else None for dim in range(rank))


def unpack(packed: Any, bits: int) -> Any:
    """int8 from the bytes along the last axis of a NumPy or JAX array. Each is stored with half its range added."""
    stored = (packed[..., None] >> np.array(_SHIFTS[bits], np.uint8)) & (2**bits - 1)
    return stored.astype(np.int8).reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits)) - 2 ** (bits - 1)


def pack_int4(integers: np.ndarray) -> np.ndarray:
    """The inverse of `unpack`, for int8 from -8 to 7."""
    stored = integers.view(np.uint8) + np.uint8(8)
    return stored[..., 0::2] << 4 | stored[..., 1::2]
