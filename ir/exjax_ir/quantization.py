"""How integers stand for real numbers, and how those of fewer than 8 bits are packed into bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from exjax_ir.errors import SpecViolationError
from exjax_ir.shape.sizes import Size

QUANTIZE, DEQUANTIZE, UNPACK = "exjax.quantize", "exjax.dequantize", "exjax.unpack_int4"
# At which bit of a run of bytes its successive integers start, by their number of bits. The run counts as one
# little-endian number. ExecuTorch's embeddings have the same for 2 and 4 bits.
_SHIFTS = {2: range(0, 8, 2), 3: range(0, 24, 3), 4: (4, 0), 5: range(0, 40, 5), 6: range(0, 24, 6)}


@dataclass(frozen=True)
class Quantization:
    """An integer `q` of `dtype`, from `limits[0]` to `limits[1]`, stands for `(q - zero point) * scale + offset`.

    int8 and uint8 may have 2 to 6 `bits`, and are then packed along the last axis, as `pack` writes them.

    A whole tensor may have one fixed `scale` and `zero_point`. Otherwise tables beside it, of `scale_dtype` and
    perhaps `zero_point_dtype` and `offset_dtype`, have an entry for each block. `block` is a block's size along each
    axis, with `None` for all of the axis: `(1, None)` gives each row of a matrix a scale, and `(1, 32)` each group of
    32 in a row. With no `block`, there are no offsets, and the tables have one entry, which counts as a Python number
    does.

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
    offset_dtype: np.dtype | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "bits", self.bits or 8 * self.dtype.itemsize)
        if self.is_packed and (self.dtype not in (np.int8, np.uint8) or self.bits not in _SHIFTS):
            raise SpecViolationError(f"{self.dtype.name} cannot be packed into {self.bits} bits")
        object.__setattr__(self, "limits", tuple(self.limits) or self.widest_limits)
        if len(self.limits) != len(self.widest_limits) or any(size is not None and size < 1 for size in self.block):
            raise SpecViolationError(f"{self} must have a lowest and a highest integer, and blocks that are not empty")
        if self.offset_dtype is not None and (self.is_fixed or not self.block):
            raise SpecViolationError(f"{self} can have offsets only beside the scales of blocks")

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
        return (*stored[:-1], _count(stored[-1], self.bits)) if self.is_packed else tuple(stored)

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] * self.bits // 8) if self.is_packed else tuple(shape)

    def unpack(self, stored: Any) -> Any:
        """The integers, of `dtype`, from the NumPy or JAX array that holds them."""
        if not self.is_packed:
            return stored
        return unpack(stored, self.bits) if self.dtype == np.int8 else _unpack_unsigned(stored, self.bits)

    def pack(self, integers: Any) -> Any:
        """The inverse of `unpack`. Each is stored as its distance from the lowest that there is room for."""
        if not self.is_packed:
            return integers
        shifts, distances = _SHIFTS[self.bits], integers.view(np.uint8) + np.uint8(-self.widest_limits[0])
        runs = distances.reshape(-1, len(shifts))
        parts: list[list[Any]] = [[] for _ in range(len(shifts) * self.bits // 8)]  # of each byte of a run
        for place, shift in enumerate(shifts):
            byte, bit = divmod(shift, 8)
            parts[byte].append(runs[:, place] << bit)
            if bit + self.bits > 8:
                parts[byte + 1].append(runs[:, place] >> 8 - bit)
        packed = integers.__array_namespace__().stack([reduce(or_, each) for each in parts], axis=-1)
        return packed.reshape(self.stored_shape(integers.shape))

    def first_bit(self, index: int) -> int:
        """Where the integer of this `index` in a row starts, if the row's bytes are one little-endian number."""
        shifts = _SHIFTS[self.bits] if self.is_packed else (0,)
        place = index % len(shifts)
        return (index - place) * self.bits + shifts[place]

    def counts(self, shape: Sequence[Size]) -> tuple[Any, ...]:
        """How many blocks lie along each axis of a tensor whose unpacked shape this is."""
        block = self.block or (None,) * len(shape)
        return tuple(1 if b is None else size if b == 1 else size // b for size, b in zip(shape, block, strict=True))

    def with_tables(
        self, block: Sequence[int | None], scales: Any, zero_points: Any, offsets: Any = None
    ) -> Quantization:
        """The tables are arrays or tensor types, and there may be no `zero_points` or `offsets`."""
        tables = {"scale_dtype": scales, "zero_point_dtype": zero_points, "offset_dtype": offsets}
        dtypes: dict[str, Any] = {name: None if table is None else table.dtype for name, table in tables.items()}
        return replace(self, scale=1.0, zero_point=0, block=tuple(block), **dtypes)

    def __str__(self) -> str:
        details: dict[str, Any] = {"scale": self.scale, "zero_point": self.zero_point}
        if not self.is_fixed:
            block = ", ".join("all" if size is None else str(size) for size in self.block)
            details = {"block": f"[{block}]", "scales": self.scale_dtype, "zero_points": self.zero_point_dtype}
        details["offsets"] = self.offset_dtype
        if self.limits != self.widest_limits:
            details["limits"] = list(self.limits)
        name = self.dtype.name.replace("8", str(self.bits)) if self.is_packed else self.dtype.name
        return f"{name}<{', '.join(f'{key}={value}' for key, value in details.items() if value is not None)}>"


def by_channel(axis: int, rank: int) -> tuple[int | None, ...]:
    """The block that gives each index along `axis` a scale."""
    return tuple(1 if dim == axis % rank else None for dim in range(rank))


def unpack(packed: Any, bits: int) -> Any:
    """int8 from the bytes along the last axis of a NumPy or JAX array. Each is stored with half its range added."""
    return _unpack_unsigned(packed, bits).astype(np.int8) - 2 ** (bits - 1)


def _unpack_unsigned(packed: Any, bits: int) -> Any:
    *rows, size = packed.shape
    run = len(_SHIFTS[bits]) * bits // 8
    runs = packed.reshape(*rows, size // run, run)

    def integer(byte: int, bit: int) -> Any:
        low = runs[..., byte] >> bit
        return low | runs[..., byte + 1] << 8 - bit if bit + bits > 8 else low

    if run <= 4 and not isinstance(packed, np.ndarray):  # XLA fuses a broadcast best, where NumPy is slow at it
        dtype = np.uint8 if run == 1 else np.uint32
        words = reduce(or_, (runs[..., byte : byte + 1].astype(dtype) << 8 * byte for byte in range(run)))
        shifted = (words >> np.array(_SHIFTS[bits], dtype)).astype(np.uint8)
    else:
        shifted = packed.__array_namespace__().stack([integer(*divmod(shift, 8)) for shift in _SHIFTS[bits]], axis=-1)
    return (shifted & 2**bits - 1).reshape(*rows, _count(size, bits))


def _count(size: Any, bits: int) -> Any:
    """How many integers so many bytes hold."""
    return size * 8 // bits if 8 % bits else size * (8 // bits)


def pack_int4(integers: np.ndarray) -> np.ndarray:
    return Quantization(np.dtype(np.int8), 4).pack(integers)
