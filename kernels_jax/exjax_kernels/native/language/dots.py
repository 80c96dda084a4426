"""Exact dot products of small integers that lie side by side in a lane of `Ints`: four bytes, or a pair of int16."""

import functools
from collections.abc import Sequence

import numpy as np

from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.functions import fma, shuffle_parts
from exjax_kernels.native.language.values import Ints, Vector

# The lowest and the highest value of a byte. One that can be negative is an int8, and any other a uint8.
Range = tuple[int, int]
INT8, UINT8, NIBBLE = (-128, 127), (0, 255), (0, 15)

SIGN_BITS = 0x80808080  # ^ with these adds 128 to each int8, or takes 128 from each uint8


def nibbles(x: Ints) -> tuple[Ints, Ints]:
    """The low four bits of each byte, and the high four, as bytes from 0 to 15."""
    return x & 0x0F0F0F0F, (x >> 4) & 0x0F0F0F0F


def byte_pairs(x: Ints, range: Range) -> tuple[Ints, Ints]:
    """Bytes 0 and 2 of each lane as a pair, and bytes 1 and 3."""
    if range[0] >= 0:
        return x & 0x00FF00FF, on_pairs("lshr", x, 0x00080008)
    return on_pairs("ashr", on_pairs("shl", x, 0x00080008), 0x00080008), on_pairs("ashr", x, 0x00080008)


def on_pairs(instruction: str, a: Ints, b: Ints | int) -> Ints:
    """One of LLVM's instructions, such as "add", on each int16."""
    return from_parts(module().assign(f"{instruction} {as_parts(a, 16)}, {as_parts(Ints.of(b), 16).split()[-1]}"), 16)


def on_bytes(instruction: str, a: Ints, b: Ints) -> Ints:
    """Likewise on each byte; or an intrinsic, such as "usub.sat"."""
    code, left, right = module(), as_parts(a, 8), as_parts(b, 8)
    if "." in instruction:
        return from_parts(code.intrinsic(_vector(8), instruction, left, right), 8)
    return from_parts(code.assign(f"{instruction} {left}, {right.split()[-1]}"), 8)


def pair_products(a: Ints, b: Ints) -> Ints:
    """x86-64's products of uint8 and int8. Neighbours are added to make a pair, which saturates."""
    return _x86({4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}, 16, (a, 8), (b, 8))


def packed(a: Ints, b: Ints, dtype: np.dtype) -> Ints:
    """Lanes saturated to int16, or pairs to a kind of byte. Each 16 bytes have those of `a`'s, and then of `b`'s."""
    code, bits, limits = module(), 8 * dtype.itemsize, np.iinfo(dtype)
    if code.cpu.is_x86:
        name = {"int16": "packssdw", "int8": "packsswb", "uint8": "packuswb"}[dtype.name]
        names = {4: f"sse2.{name}.128", 8: f"avx2.{name}", 16: f"avx512.{name}.512"}
        return _x86(names, bits, (a, 2 * bits), (b, 2 * bits))
    wide = _vector(2 * bits, 32 // bits)
    x = shuffle_parts(as_parts(a, 2 * bits), as_parts(b, 2 * bits), range(code.cpu.lanes * 32 // bits))
    for bound, limit in [("smax", limits.min), ("smin", limits.max)]:
        x = code.intrinsic(wide, bound, f"{wide} {x}", f"{wide} splat (i{2 * bits} {limit:d})")
    return from_parts(code.assign(f"trunc {wide} {x} to {_vector(bits)}"), bits)


def dot_pairs(a: Ints, b: Ints) -> Ints:
    """a[0] * b[0] + a[1] * b[1] in each lane."""
    if module().cpu.is_x86:
        return _x86({4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}, 32, (a, 16), (b, 16))
    code, wide = module(), _vector(32, 2)
    left, right = (code.assign(f"sext {as_parts(x, 16)} to {wide}") for x in (a, b))
    products = f"{wide} {code.assign(f'mul {wide} {left}, {right}')}"
    even, odd = (Ints(shuffle_parts(products, products, range(first, 2 * code.cpu.lanes, 2))) for first in (0, 1))
    return even + odd


def dot_bfloat16(sums: Vector, a: Ints, b: Ints) -> Vector:
    """`sums`, plus the products of the two bfloat16 in each lane. The instruction takes denormals for zeros."""
    code, type = module(), f"<{2 * module().cpu.lanes} x bfloat>"
    if code.cpu.has("avx512bf16"):
        pairs = (f"{type} {code.assign(f'bitcast {x} to {type}')}" for x in (a, b))
        return Vector.intrinsic(f"x86.avx512bf16.dpbf16ps.{32 * code.cpu.lanes}", sums, *pairs)
    high, low = ([(x << shift & 0xFFFF0000).as_floats() for x in (a, b)] for shift in (0, 16))
    return fma(low[0], low[1], fma(high[0], high[1], sums))


def dot_bytes(sums: Ints, a: Sequence[Ints], b: Sequence[Ints], a_range: Range, b_range: Range) -> Ints:
    """`sums`, plus the products of the bytes of each `a` with those of its `b`, lane by lane. Each `b` has int8.

    It is exact for any ranges, and fastest where `a` fits `Cpu.byte_dot`. AVX2 has none, and is the faster the smaller
    the ranges are: two products must fit in 16 bits, and as many more as do are added there.
    """
    cpu, is_unsigned = module().cpu, a_range[0] >= 0
    has_dot = cpu.has("dotprod") or cpu.has("avx512vnni") or (cpu.has("avxvnni") and cpu.lanes < 16)
    if has_dot:
        dot = _vnni if cpu.is_x86 else _sdot
        for x, y in zip(a, b, strict=True):
            if is_unsigned if cpu.is_x86 else a_range[1] < 128:
                sums = dot(sums, x, y)
            else:  # x = (x ^ 128) ∓ 128, and these bytes are ±128 to the instruction
                sums = dot(sums, x ^ SIGN_BITS, y) - dot(Ints.of(0), Ints.of(SIGN_BITS), y)
        return sums
    room = (2**15 - 1) // (2 * max(1, *map(abs, a_range)) * max(1, *map(abs, b_range)))
    if cpu.is_x86 and room and (is_unsigned or b_range[0] > -128):
        halves = [_add_products(x, y, is_unsigned) for x, y in zip(a, b, strict=True)]
        for start in range(0, len(halves), room):
            total = functools.reduce(functools.partial(on_pairs, "add"), halves[start : start + room])
            sums += dot_pairs(total, Ints.of(0x00010001))
        return sums
    for x, y in zip(a, b, strict=True):
        for left, right in zip(byte_pairs(x, a_range), byte_pairs(y, INT8)):
            sums += dot_pairs(left, right)
    return sums


def _vnni(sums: Ints, a: Ints, b: Ints) -> Ints:
    return _x86({lanes: f"avx512.vpdpbusd.{32 * lanes}" for lanes in (4, 8, 16)}, 32, (sums, 32), (a, 8), (b, 8))


def _sdot(sums: Ints, a: Ints, b: Ints) -> Ints:
    return Ints.intrinsic("aarch64.neon.sdot", sums, as_parts(a, 8), as_parts(b, 8))


def _add_products(a: Ints, b: Ints, is_unsigned: bool) -> Ints:
    """Of neighbouring bytes, as pairs. The instruction takes an unsigned `a`, so `b` gets its sign."""
    if not is_unsigned:
        b = _x86({4: "ssse3.psign.b.128", 8: "avx2.psign.b"}, 8, (b, 8), (a, 8))
        a = from_parts(module().intrinsic(_vector(8), "abs", as_parts(a, 8), "i1 false"), 8)
    return pair_products(a, b)


def _x86(names: dict[int, str], result_bits: int, *arguments: tuple[Ints, int]) -> Ints:
    """An intrinsic, by its lanes. Each argument comes with the bits of its parts. A vector too wide goes in halves."""
    code, lanes = module(), module().cpu.lanes
    step = lanes if lanes in names and (lanes < 16 or code.cpu.has("avx512bw")) else lanes // 2
    result, halves = _vector(result_bits, lanes=step), []
    for start in range(0, lanes, step):
        parts = []
        for x, bits in arguments:
            whole, count = as_parts(x, bits), 32 // bits
            picks = range(start * count, (start + step) * count)
            parts.append(
                whole if step == lanes else f"{_vector(bits, lanes=step)} {shuffle_parts(whole, whole, picks)}"
            )
        halves.append(code.intrinsic(result, f"x86.{names[step]}", *parts))
    if step < lanes:
        halves = [shuffle_parts(f"{result} {halves[0]}", f"{result} {halves[1]}", range(lanes * 32 // result_bits))]
    return from_parts(halves[0], result_bits)


def _vector(bits: int, per_lane: int = 0, lanes: int = 0) -> str:
    return f"<{(lanes or module().cpu.lanes) * (per_lane or 32 // bits)} x i{bits}>"


def as_parts(x: Ints, bits: int) -> str:
    """The type and the name of `x` as integers of so many bits."""
    return f"{_vector(bits)} {module().assign(f'bitcast {x} to {_vector(bits)}')}"


def from_parts(parts: str, bits: int) -> Ints:
    return Ints.emit(f"bitcast {_vector(bits)} {parts} to {Ints.type()}")
