"""Moving more bytes at a time than a vector has lanes. Between int8 and uint8, a value moves by 128."""

from collections.abc import Sequence

import numpy as np

from exjax_kernels.native.emitter import module
from exjax_kernels.native.language import Ints, Pointer
from exjax_kernels.native.sweeps import pieces


def copy_bytes(source: Pointer, target: Pointer, count: int) -> None:
    """The last piece overlaps the one before."""
    piece = min(4 * module().cpu.lanes, 1 << count.bit_length() - 1)
    for start, length in pieces(count, 4 * piece):
        for at in (start + min(offset, length - piece) for offset in range(0, length, piece)):
            x = module().assign(f"load <{piece} x i8>, {source + at}, align 1")
            _store(_as(x, piece, source.dtype, target.dtype), piece, target + at)


def store_bytes(values: Sequence[Ints], dtype: np.dtype, target: Pointer, apart: int) -> None:
    """Saturates vectors to `dtype`, and stores them `apart` bytes apart. Several at once take fewer steps."""
    code, lanes, limits = module(), module().cpu.lanes, np.iinfo(dtype)
    count = min(4, 1 << len(values).bit_length() - 1)
    size, names = lanes, [value.name for value in values[:count]]
    while len(names) > 1:
        names, size = [_picked(a, b, size, 32, range(2 * size)) for a, b in zip(names[::2], names[1::2])], 2 * size
    x, wide = names[0], f"<{size} x i32>"
    for bound, limit in [("smax", limits.min), ("smin", limits.max)]:
        x = code.intrinsic(wide, bound, f"{wide} {x}", f"{wide} splat (i32 {limit:d})")
    x = _as(code.assign(f"trunc {wide} {x} to <{size} x i8>"), size, dtype, target.dtype)
    piece = size if apart == lanes else lanes
    for number, start in enumerate(range(0, size, piece)):
        _store(_picked(x, x, size, 8, range(start, start + piece)), piece, target + number * apart)
    if values[count:]:
        store_bytes(values[count:], dtype, target + count * apart, apart)


def _as(x: str, count: int, current: np.dtype, wanted: np.dtype) -> str:
    return x if current == wanted else module().assign(f"xor <{count} x i8> {x}, splat (i8 -128)")


def _store(x: str, count: int, target: Pointer) -> None:
    module().do(f"store <{count} x i8> {x}, {target}, align 1")


def _picked(a: str, b: str, count: int, bits: int, picks: Sequence[int]) -> str:
    type, numbers = f"<{count} x i{bits}>", ", ".join(f"i32 {pick:d}" for pick in picks)
    return module().assign(f"shufflevector {type} {a}, {type} {b}, <{len(picks)} x i32> <{numbers}>")
