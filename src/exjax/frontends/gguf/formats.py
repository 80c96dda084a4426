"""ggml's formats, as the integers and tables of `exjax.dequantize`.

A tensor's rows are runs of blocks. Each block holds 32 integers and their scale or, in a K format, 256 integers, a
small integer scale for each group of them, and a float16 that multiplies those. The layouts are in ggml-common.h.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from exjax._support.deferred import Deferred
from exjax._support.deferred import blocks as in_parts
from exjax_ir.quantization import Quantization

FLOATS = {Type.F32: np.dtype(np.float32), Type.F16: np.dtype(np.float16), Type.BF16: np.dtype(jnp.bfloat16)}
_IN_CACHE = 2**17  # weights, which are decoded at once

# From bytes with a row for each block, to a row of numbers for each.
Reader = Callable[[np.ndarray], np.ndarray]


class Format(NamedTuple):
    """`integers` gives each one's distance from the lowest. A table has an entry for each `group` of them."""

    dtype: type
    bits: int
    group: int
    integers: Reader
    scales: "Reader | Format"
    offsets: "Reader | Format | None" = None


def _half(at: int) -> Reader:
    return lambda blocks: blocks[:, at : at + 2].copy().view(np.float16)


def _minus_half(at: int) -> Reader:
    return lambda blocks: -_half(at)(blocks)


def _fields(at: int, size: int, bits: int, run: int) -> Reader:
    """Each `run` of the `size` bytes has that many numbers in its lowest bits, the next above those, and so on."""

    def read(blocks: np.ndarray) -> np.ndarray:
        runs = blocks[:, at : at + size].reshape(len(blocks), -1, run)
        fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=2).reshape(len(blocks), -1)

    return read


def _fifth_bits(at: int) -> Reader:
    return lambda blocks: np.unpackbits(blocks[:, at : at + 4].ravel(), bitorder="little").reshape(len(blocks), -1)


def _signed_bytes(at: int, size: int) -> Reader:
    return lambda blocks: blocks[:, at : at + size] ^ 0x80


def _above(low: Reader, bits: int, high: Reader) -> Reader:
    """Numbers whose lowest `bits` lie in one place, and the others in another."""
    return lambda blocks: low(blocks) | high(blocks) << bits


def _six_bits(half: int, blocks: np.ndarray) -> np.ndarray:
    """Q4_K's scales (`half` 0) or minimums (1). The top bits of the last four lie above the first four."""
    first, last = blocks[:, 4 + 4 * half : 8 + 4 * half], blocks[:, 12:16] >> 4 * half & 15
    return np.hstack([first & 63, last | first >> 6 << 4])


_K_SCALES = Format(np.uint8, 6, 8, partial(_six_bits, 0), _half(0))
_K_OFFSETS = Format(np.uint8, 6, 8, partial(_six_bits, 1), _minus_half(2))
_Q2_SCALES = Format(np.uint8, 4, 16, lambda blocks: blocks[:, :16] & 15, _half(80))
_Q2_OFFSETS = Format(np.uint8, 4, 16, lambda blocks: blocks[:, :16] >> 4, _minus_half(82))
_Q3_SCALES = Format(np.int8, 6, 16, _above(_fields(96, 8, 4, 8), 4, _fields(104, 4, 2, 4)), _half(108))
_Q6_SCALES = Format(np.int8, 8, 16, _signed_bytes(192, 16), _half(208))
FORMATS = {
    Type.Q8_0: Format(np.int8, 8, 32, _signed_bytes(2, 32), _half(0)),
    Type.Q4_0: Format(np.int8, 4, 32, _fields(2, 16, 4, 16), _half(0)),
    Type.Q4_1: Format(np.uint8, 4, 32, _fields(4, 16, 4, 16), _half(0), _half(2)),
    Type.Q5_0: Format(np.int8, 5, 32, _above(_fields(6, 16, 4, 16), 4, _fifth_bits(2)), _half(0)),
    Type.Q5_1: Format(np.uint8, 5, 32, _above(_fields(8, 16, 4, 16), 4, _fifth_bits(4)), _half(0), _half(2)),
    Type.Q2_K: Format(np.uint8, 2, 16, _fields(16, 64, 2, 32), _Q2_SCALES, _Q2_OFFSETS),
    Type.Q3_K: Format(np.int8, 3, 16, _above(_fields(32, 64, 2, 32), 2, _fields(0, 32, 1, 32)), _Q3_SCALES),
    Type.Q4_K: Format(np.uint8, 4, 32, _fields(16, 128, 4, 32), _K_SCALES, _K_OFFSETS),
    Type.Q5_K: Format(
        np.uint8, 5, 32, _above(_fields(48, 128, 4, 32), 4, _fields(16, 32, 1, 32)), _K_SCALES, _K_OFFSETS
    ),
    Type.Q6_K: Format(np.int8, 6, 16, _above(_fields(0, 128, 4, 64), 4, _fields(128, 64, 2, 32)), _Q6_SCALES),
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """The arguments of `exjax.dequantize`. A table that is quantized itself stands for float32."""

    integers: Deferred
    quantization: Quantization
    scales: "Deferred | Quantized"
    offsets: "Deferred | Quantized | None"
    dtype = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`data` has the tensor's shape, but for its last axis, which is a row's bytes. It may be deferred."""

    type: Type
    data: Any

    @property
    def shape(self) -> tuple[int, ...]:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return *self.data.shape[:-1], self.data.shape[-1] // block_bytes * block_size

    def floats(self) -> Any:
        if self.type in FLOATS:
            data, dtype = self.data, FLOATS[self.type]
            if isinstance(data, np.ndarray):
                return data.view(dtype)
            return Deferred(self.shape, dtype, lambda start, stop: data[start:stop].view(dtype), [data])
        if self.data.ndim == 1:
            return gguf.dequantize(self.data, self.type)
        return self._deferred(lambda blocks: gguf.dequantize(blocks.reshape(1, -1), self.type))

    def quantized(self) -> Quantized:
        return self._quantized(FORMATS[self.type])

    def _quantized(self, format: Format) -> Quantized:
        def table(source: Reader | Format) -> Deferred | Quantized:
            return self._quantized(source) if isinstance(source, Format) else self._deferred(source)

        scales, offsets = table(format.scales), format.offsets and table(format.offsets)
        block = *[1] * (len(self.shape) - 1), format.group
        quantization = Quantization(np.dtype(format.dtype), format.bits).with_tables(block, scales, None, offsets)
        lowest: np.ndarray = np.array(quantization.limits[0], format.dtype)
        integers = self._deferred(lambda blocks: quantization.pack(format.integers(blocks).view(format.dtype) + lowest))
        return Quantized(integers, quantization, scales, offsets)

    def _deferred(self, read: Reader) -> Deferred:
        """What `read` gives for each block, in the place of that block."""
        data, (block_size, block_bytes) = self.data, GGML_QUANT_SIZES[self.type]
        example, count = read(np.zeros((1, block_bytes), np.uint8)), _IN_CACHE // block_size
        shape = *data.shape[:-1], data.shape[-1] // block_bytes * example.size

        def rows(start: int, stop: int) -> np.ndarray:
            result, filled = np.empty((stop - start, *shape[1:]), example.dtype), 0
            # A few rows of a table come from many of the file's bytes, so these are read a part at a time.
            span = Deferred(
                (stop - start, *data.shape[1:]), data.dtype, lambda a, b: data[start + a : start + b], [data]
            )
            for _, part in in_parts(span):
                part = part.reshape(-1, block_bytes)
                for at in range(0, len(part), count):
                    numbers = read(part[at : at + count]).ravel()
                    result.reshape(-1)[filled : filled + len(numbers)] = numbers
                    filled += len(numbers)
            return result

        return Deferred(shape, example.dtype, rows, [data])
