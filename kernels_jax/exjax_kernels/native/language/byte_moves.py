"""Moving bytes, four to a lane. Between int8 and uint8, a value moves by 128."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exjax_kernels.native.language.dots import as_parts, from_parts, packed
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import Lanes, shuffle, shuffle_parts
from exjax_kernels.native.language.values import Ints, Pointer
from exjax_kernels.native.language.vector_loops import pieces
from exjax_kernels.native.runtime.cpu import Cpu

_BLOCK = 16  # bytes, within which x86-64 moves them quickly


def factor_dtype(cpu: Cpu) -> np.dtype:
    """The kind of byte that the processor multiplies by int8."""
    return np.dtype(cpu.byte_dot or (np.uint8 if cpu.is_x86 else np.int8))


def moved(value: Any, current: np.dtype, wanted: np.dtype) -> Any:
    return value + int(np.iinfo(wanted).min - np.iinfo(current).min)


def copy_bytes(source: Pointer, target: Pointer, count: int) -> None:
    """The last piece overlaps the one before."""
    piece = min(4 * module().cpu.lanes, 1 << count.bit_length() - 1)
    for start, length in pieces(count, 4 * piece):
        for at in (start + min(offset, length - piece) for offset in range(0, length, piece)):
            _store(_load(source + at, piece, target.dtype), piece, target + at)


def load_bytes(source: Pointer, count: int, dtype: np.dtype) -> Ints:
    """As the first of a register's bytes. The others repeat them."""
    x, size = f"<{count} x i8> {_load(source, count, dtype)}", 4 * module().cpu.lanes
    return from_parts(shuffle_parts(x, x, (at % count for at in range(size))), 8)


def store_bytes(values: Sequence[Ints], dtype: np.dtype, target: Pointer, is_interleaved: bool = False) -> None:
    """Saturates up to four vectors to `dtype`, and stores them side by side. That takes fewer steps than one by one."""
    lanes, pairs = module().cpu.lanes, np.dtype(np.int16)
    a, b, c, d = [*values, *values, *values, *values][:4]
    bytes = as_parts(packed(packed(a, b, pairs), packed(c, d, pairs), dtype), 8)
    order = range(4 * lanes) if is_interleaved else _block_order(lanes)[: len(values) * lanes]
    _store(_as(shuffle_parts(bytes, bytes, order), len(order), dtype, target.dtype), len(order), target)


def interleave(a: Ints, b: Ints, size: int) -> tuple[Ints, Ints]:
    """`size` bytes of each by turns: from the first half of each block, and from the second."""
    count = 4 * module().cpu.lanes
    left, right = as_parts(a, 8), as_parts(b, 8)

    def half(first: int) -> Ints:
        starts = [block + at for block in range(0, count, _BLOCK) for at in range(first, first + _BLOCK // 2, size)]
        picks = (start + side + byte for start in starts for side in (0, count) for byte in range(size))
        return from_parts(shuffle_parts(left, right, picks), 8)

    return half(0), half(_BLOCK // 2)


def as_interleaved(vectors: Sequence[Lanes]) -> list[Lanes]:
    """Up to four vectors, in the four that their channels' bytes would be in after interleaving twice."""
    return _rearranged((list(vectors) + [vectors[-1]] * 3)[:4], _block_order(module().cpu.lanes))


def in_order(quarters: Sequence[Lanes]) -> list[Lanes]:
    """Undoes that."""
    return _rearranged(quarters, np.argsort(_block_order(module().cpu.lanes)).tolist())


def _rearranged(vectors: Sequence[Lanes], sources: list[int]) -> list[Lanes]:
    lanes, results = module().cpu.lanes, []
    for picks in (sources[start : start + lanes] for start in range(0, 4 * lanes, lanes)):
        low, high = (shuffle(a, b, [at % (2 * lanes) for at in picks]) for a, b in zip(vectors[::2], vectors[1::2]))
        results.append(shuffle(low, high, [lane + lanes * (at >= 2 * lanes) for lane, at in enumerate(picks)]))
    return results


def _block_order(lanes: int) -> list[int]:
    """For each lane of four vectors, its byte in a register, if each vector has its quarter of every block."""
    return [lane // 4 * _BLOCK + 4 * vector + lane % 4 for vector in range(4) for lane in range(lanes)]


def _load(source: Pointer, count: int, dtype: np.dtype) -> str:
    return _as(module().assign(f"load <{count} x i8>, {source}, align 1"), count, source.dtype, dtype)


def _store(x: str, count: int, target: Pointer) -> None:
    module().do(f"store <{count} x i8> {x}, {target}, align 1")


def _as(x: str, count: int, current: np.dtype, wanted: np.dtype) -> str:
    return x if current == wanted else module().assign(f"xor <{count} x i8> {x}, splat (i8 -128)")
