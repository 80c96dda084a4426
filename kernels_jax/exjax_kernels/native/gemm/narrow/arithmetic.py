"""The ways to multiply a word of narrow weights by the input: as floats, in pairs of 16 bits, or as four bytes."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.language.dots import (
    INT8,
    NIBBLE,
    SIGN_BITS,
    UINT8,
    byte_pairs,
    dot_bfloat16,
    dot_bytes,
    dot_pairs,
    nibbles,
    on_pairs,
)
from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.values import Ints, Vector
from exjax_kernels.native.runtime.cpu import Cpu


@dataclass(frozen=True)
class Arithmetic(abc.ABC):
    """A step multiplies as many of the input's `dtype` as fill a lane. An input may be two `digits` in base 256."""

    dtype: ClassVar[np.dtype]
    format: Format
    digits: int = 1

    @property
    def per_step(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def in_float32(self) -> bool:
        return self.per_step == 1

    @property
    def steps(self) -> int:
        """In a word."""
        return self.format.per_word // self.per_step

    @property
    def order(self) -> list[int]:
        """Which of a word's weights the steps meet, in turn. Shifts give every other one, so the input is shuffled."""
        places = [part * self.steps + step for step in range(self.steps) for part in range(self.per_step)]
        return [place ^ (self.format.bits == 4) for place in places]

    @property
    def excess(self) -> int:
        """By how much `unpack` gives more than the weight."""
        return 8 if self.format.bits == 4 else 0

    @abc.abstractmethod
    def unpack(self, word: Ints) -> list[Any]:
        """The weights of each step."""

    @abc.abstractmethod
    def add_product(self, total: Any, weights: Any, inputs: Any) -> Any: ...


class Floats(Arithmetic):
    dtype = np.dtype(np.float32)

    def unpack(self, word: Ints) -> list[Vector]:
        if self.format.bits == 16:
            return [(word << 16).as_floats(), (word & 0xFFFF0000).as_floats()]
        if self.format.bits == 8:
            return [Vector.of(word << shift >> 24) for shift in (24, 16, 8, 0)]
        return [Vector.of(word >> shift & 15) for shift in range(0, 32, 4)]

    def add_product(self, total: Vector, weights: Vector, inputs: Vector) -> Vector:
        return fma(inputs, weights, total)


class FloatPairs(Arithmetic):
    """bfloat16 weights, by an input that is rounded likewise."""

    dtype = np.dtype(jnp.bfloat16)

    def unpack(self, word: Ints) -> list[Ints]:
        return [word]

    def add_product(self, total: Vector, weights: Ints, inputs: Ints) -> Vector:
        return dot_bfloat16(total, weights, inputs)


class Pairs(Arithmetic):
    dtype = np.dtype(np.int16)

    def unpack(self, word: Ints) -> list[Ints]:
        if self.format.bits == 8:
            return list(byte_pairs(word, INT8))
        return [*(word >> shift & 0x000F000F for shift in (0, 4, 8)), on_pairs("lshr", word, 0x000C000C)]

    def add_product(self, total: Ints, weights: Ints, inputs: Ints) -> Ints:
        # Without the fence LLVM regroups the additions, and runs out of registers.
        return Vector.intrinsic("arithmetic.fence", (total + dot_pairs(weights, inputs)).as_floats()).as_bits()


class Bytes(Arithmetic):
    dtype = np.dtype(np.int8)

    def unpack(self, word: Ints) -> list[Ints]:
        return [word] if self.format.bits == 8 else list(nibbles(word))

    def add_product(self, total: Ints, weights: Ints, inputs: Ints) -> Ints:
        return dot_bytes(total, [weights], [inputs], INT8 if self.format.bits == 8 else NIBBLE, INT8)


class UnsignedBytes(Bytes):
    """int8 weights for VNNI, which takes one side unsigned."""

    excess = 128

    def unpack(self, word: Ints) -> list[Ints]:
        return [word ^ SIGN_BITS]

    def add_product(self, total: Ints, weights: Ints, inputs: Ints) -> Ints:
        return dot_bytes(total, [weights], [inputs], UINT8, INT8)


def gains_by_bfloat16(cpu: Cpu) -> bool:
    """AMD's processors multiply a pair in the time of one float. Intel's take as long as for two."""
    return cpu.has("avx512bf16") and cpu.lanes == 16 and cpu.name.startswith("znver")


def choose_arithmetic(cpu: Cpu, format: Format, input_bits: int | None) -> Arithmetic:
    """The integer ones give the same sums. Pairs take one instruction with VNNI and two with AVX2; NEON has none."""
    if input_bits is None:
        return FloatPairs(format) if format.bits == 16 and gains_by_bfloat16(cpu) else Floats(format)
    if cpu.byte_dot == "int8":
        return Bytes(format, digits=input_bits // 8)
    if cpu.byte_dot and input_bits == 8:
        return UnsignedBytes(format) if format.bits == 8 else Bytes(format)
    return Pairs(format)
