"""The kernel language's values. Python runs once, to write the code: each operator appends an instruction.

Python's own numbers, loops and conditions are settled while writing, so a Python loop unrolls. `control.py` has those
that run in the kernel, and `functions.py` has the rest of the arithmetic.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from exjax_kernels.native.language.emitter import module

Index: TypeAlias = "Int | int"
Floats: TypeAlias = "Vector | float"


class Value:
    element: ClassVar[str]
    is_vector: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def type(cls) -> str:
        return f"<{module().cpu.lanes} x {cls.element}>" if cls.is_vector else cls.element

    @classmethod
    def emit(cls, instruction: str) -> Self:
        return cls(module().assign(instruction))

    @classmethod
    def intrinsic(cls, name: str, *arguments: object) -> Self:
        return cls(module().intrinsic(cls.type(), name, *map(str, arguments)))

    @classmethod
    def of(cls, value: Any) -> Self:
        """A value of this kind, or a Python constant as one."""
        return value if isinstance(value, cls) else cls(cls._literal(value))

    @classmethod
    def _literal(cls, value: Any) -> str:
        raise TypeError(f"{value!r} is not a {cls.__name__}")

    @property
    def hidden(self) -> str:
        """An instruction that copies an integer or a pointer through empty assembly, which LLVM cannot see into."""
        return f'call {self.type()} asm "", "=r,0"({self}) memory(none)'

    def opaque(self) -> Self:
        return self.emit(self.hidden)

    def __str__(self) -> str:
        return f"{self.type()} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs: use when() or where()")


def _operator(instruction: str, result: type[Value] | None = None) -> Callable[[Any, Any], Any]:
    return lambda self, other: (result or type(self)).emit(f"{instruction} {self}, {self.of(other).name}")


def _reflected(instruction: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.emit(f"{instruction} {self.of(other)}, {self.name}")


class _Logical(Value):
    element = "i1"
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")

    def __invert__(self) -> Self:
        return self.emit(f"xor {self}, {self.of(True).name}")

    @classmethod
    def _literal(cls, value: Any) -> str:
        if not isinstance(value, bool):
            return super()._literal(value)
        word = "true" if value else "false"
        return f"splat (i1 {word})" if cls.is_vector else word


class Bool(_Logical):
    """One condition. Combine with &, | and ~."""


class Mask(_Logical):
    """A condition for each lane. `Mask.of` spreads a `Bool` over the lanes."""

    is_vector = True

    def opaque(self) -> Self:
        code, bits = module(), f"i{module().cpu.lanes}"
        number = Int.emit(f"zext {bits} {code.assign(f'bitcast {self} to {bits}')} to i64").opaque()
        return self.emit(f"bitcast {bits} {code.assign(f'trunc {number} to {bits}')} to {self.type()}")

    def lane(self, number: int) -> Bool:
        return Bool.emit(f"extractelement {self}, i32 {number:d}")

    @classmethod
    def _literal(cls, value: Any) -> str:
        return spread(value) if isinstance(value, Bool) else super()._literal(value)


class Int(Value):
    """A signed integer of 64 bits. // and % are for numbers that are not negative."""

    element = "i64"
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__, __and__ = map(_operator, ["sub", "udiv", "urem", "and"])
    __rsub__, __rfloordiv__, __rmod__ = map(_reflected, ["sub", "udiv", "urem"])
    __lt__, __le__, __gt__, __ge__ = (_operator(f"icmp {name}", Bool) for name in ["slt", "sle", "sgt", "sge"])
    equals = _operator("icmp eq", Bool)

    def __neg__(self) -> Int:
        return 0 - self

    def within(self, size: Index) -> Bool:
        """0 <= self < size"""
        return Bool.emit(f"icmp ult {self}, {Int.of(size).name}")

    @classmethod
    def _literal(cls, value: Any) -> str:
        number = operator.index(value)
        if not -(2**63) <= number < 2**63:
            raise OverflowError(f"{number} does not fit in 64 bits")
        return f"{number:d}"


class Vector(Value):
    """A float32 in each lane. `Vector.of` spreads a number, or an `Int`, over the lanes, and converts `Ints`."""

    element, is_vector = "float", True
    __add__, __sub__, __mul__, __truediv__ = map(_operator, ["fadd", "fsub", "fmul", "fdiv"])
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ["fadd", "fsub", "fmul", "fdiv"])
    __lt__, __le__, __gt__, __ge__ = (_operator(f"fcmp {name}", Mask) for name in ["olt", "ole", "ogt", "oge"])
    equals = _operator("fcmp oeq", Mask)

    def __neg__(self) -> Vector:
        return Vector.emit(f"fneg {self}")

    def __abs__(self) -> Vector:
        return Vector.intrinsic("fabs", self)

    def is_nan(self) -> Mask:
        return Mask.emit(f"fcmp uno {self}, {self.name}")

    def rounded(self) -> Ints:
        """To the nearest, with ties to even. What does not fit in 32 bits becomes anything."""
        return Ints.intrinsic("lrint", self)

    def rounded_to(self, dtype: np.dtype) -> Vector:
        """The nearest that an array of this dtype can hold."""
        array = _pointer_to(dtype)("poison")
        return array._floats(array._narrow(self).removeprefix(f"{array._vector} "))

    def as_bits(self) -> Ints:
        return Ints.emit(f"bitcast {self} to {Ints.type()}")

    @classmethod
    def _literal(cls, value: Any) -> str:
        if isinstance(value, Ints):
            return module().assign(f"sitofp {value} to {cls.type()}")
        if isinstance(value, Int):
            return spread(f"float {module().assign(f'sitofp {value} to float')}")
        if not isinstance(value, int | float | np.number):
            return super()._literal(value)
        with np.errstate(over="ignore"):
            return f"splat (float 0x{struct.pack('>d', np.float32(value)).hex()})"


class Ints(Value):
    """An int32 in each lane, or its four bytes, or its two halves. Arithmetic wraps, and >> keeps the sign."""

    element, is_vector = "i32", True
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __and__, __or__, __xor__ = map(_operator, ["sub", "and", "or", "xor"])
    __lshift__, __rshift__ = map(_operator, ["shl", "ashr"])
    __rsub__ = _reflected("sub")
    __lt__, __le__, __gt__, __ge__ = (_operator(f"icmp {name}", Mask) for name in ["slt", "sle", "sgt", "sge"])
    equals = _operator("icmp eq", Mask)

    def as_floats(self) -> Vector:
        """The floats that have these bits. `Vector.of` converts the numbers."""
        return Vector.emit(f"bitcast {self} to {Vector.type()}")

    @classmethod
    def _literal(cls, value: Any) -> str:
        if isinstance(value, Int):
            return spread(f"i32 {module().assign(f'trunc {value} to i32')}")
        number = operator.index(value)
        if not -(2**31) <= number < 2**32:
            raise OverflowError(f"{number} does not fit in 32 bits")
        return f"splat (i32 {number:d})"


class Pointer(Value):
    """The address of an element of `dtype`. `p + i` is i elements further, and `p[i]` is the vector that starts there.

    A lane has one element, whatever its size: loads widen it, and stores narrow it.
    """

    element = "ptr"
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    def view(self, dtype: DTypeLike) -> Pointer:
        """The same address, of another dtype."""
        return _pointer_to(np.dtype(dtype))(self.name)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return self.emit(f"getelementptr {self._stored}, {self}, {Int.of(offset)}")

    def load(self, offset: Index = 0, mask: Mask | None = None, fill: Floats = 0.0) -> Vector:
        """As floats. Lanes outside the mask touch no memory, and hold `fill`."""
        if self._stored == "float":
            return Vector(self._read(offset, mask, Vector.of(fill).name))
        x = self._floats(self._read(offset, mask))
        return x if mask is None else Vector.emit(f"select {Mask.of(mask)}, {x}, {Vector.of(fill)}")

    def load_ints(self, offset: Index = 0, mask: Mask | None = None) -> Ints:
        """Of an integer dtype. Lanes outside the mask hold zero."""
        return self._ints(self._read(offset, mask))

    def splat(self, offset: Index = 0) -> Vector:
        """One element, as a float in every lane."""
        return self._floats(self._spread(offset))

    def splat_ints(self, offset: Index = 0) -> Ints:
        return self._ints(self._spread(offset))

    def store(self, offset: Index, value: Floats | Ints, mask: Mask | None = None) -> None:
        """Rounds to the nearest, with ties to even. Integers saturate, and a NaN becomes the lowest."""
        vector, address = self._narrow(value), (self + offset).name
        if mask is None:
            module().do(f"store {vector}, ptr {address}, align 1")
            return
        mask = Mask.of(mask)
        if self.dtype.itemsize < 4 and module().cpu.has("avx512bw"):
            mask = mask.opaque()  # if LLVM sees that it has one lane, it forgets to narrow, and stores four bytes
        module().intrinsic("void", "masked.store", vector, f"ptr align 1 {address}", str(mask))

    __getitem__, __setitem__ = load, store

    def store_first(self, offset: Index, value: Vector | Ints) -> None:
        """Stores one element: the first lane."""
        lane = module().assign(f"extractelement {self._narrow(value)}, i32 0")
        module().do(f"store {self._stored} {lane}, {self + offset}, align 1")

    def load_int(self, offset: Index = 0) -> Int:
        """One int32."""
        return Int.emit(f"sext i32 {module().assign(f'load i32, {self + offset}')} to i64")

    def store_int(self, offset: Index, value: Index) -> None:
        module().do(f"store i32 {module().assign(f'trunc {Int.of(value)} to i32')}, {self + offset}")

    def prefetch(self, offset: Index = 0, level: int = 2) -> None:
        """Asks for a line to be brought to this level of the cache. Any address will do: it never faults."""
        module().intrinsic("void", "prefetch", str(self + offset), "i32 0", f"i32 {4 - level:d}", "i32 1")

    @property
    def _stored(self) -> str:
        return _STORED[self.dtype.name]

    @property
    def _vector(self) -> str:
        return f"<{module().cpu.lanes} x {self._stored}>"

    def _read(self, offset: Index, mask: Mask | None, fill: str = "zeroinitializer") -> str:
        code, address = module(), (self + offset).name
        if mask is None:
            return code.assign(f"load {self._vector}, ptr {address}, align 1")
        arguments = f"ptr align 1 {address}", str(Mask.of(mask)), f"{self._vector} {fill}"
        return code.intrinsic(self._vector, "masked.load", *arguments)

    def _spread(self, offset: Index) -> str:
        return spread(f"{self._stored} {module().assign(f'load {self._stored}, {self + offset}, align 1')}")

    def _ints(self, stored: str) -> Ints:
        if self._stored == "i32":
            return Ints(stored)
        return Ints.emit(f"{'sext' if self.dtype.kind == 'i' else 'zext'} {self._vector} {stored} to {Ints.type()}")

    def _floats(self, stored: str) -> Vector:
        if self._stored == "float":
            return Vector(stored)
        if self._stored == "half":
            return Vector.emit(f"fpext {self._vector} {stored} to {Vector.type()}")
        return Vector.of(self._ints(stored)) if self.dtype.kind in "iu" else (self._ints(stored) << 16).as_floats()

    def _narrow(self, value: Floats | Ints) -> str:
        """The type and the name of the value as it is stored."""
        if self.dtype.kind in "iu":
            value = _saturated(value, np.iinfo(self.dtype))
        elif self.dtype.name == "bfloat16":
            value = _upper_halves(Vector.of(value))
        else:
            value = Vector.of(value)
        if self.dtype.itemsize == 4:
            return str(value)
        instruction = "fptrunc" if self._stored == "half" else "trunc"
        return f"{self._vector} {module().assign(f'{instruction} {value} to {self._vector}')}"


_STORED = {"float32": "float", "float16": "half", "bfloat16": "i16", "int32": "i32"}
_STORED |= {f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16)}


@functools.cache
def _pointer_to(dtype: np.dtype) -> type[Pointer]:
    """A class for each dtype, since loops and choices make their results from a value's class."""
    if dtype.name not in _STORED:
        raise TypeError(f"Kernels cannot hold {dtype}")
    return Pointer if dtype == Pointer.dtype else type(f"Pointer[{dtype}]", (Pointer,), {"dtype": dtype})


def _saturated(value: Floats | Ints, limits: np.iinfo) -> Ints:
    if not isinstance(value, Ints):
        x, low, high = Vector.of(value), Vector.of(limits.min), Vector.of(min(limits.max, 2**31 - 128))
        x = Vector.emit(f"select {x > low}, {x}, {low}")
        value = Vector.emit(f"select {x < high}, {x}, {high}").rounded()
    if limits.bits == 32:
        return value
    # Even after the above: LLVM packs with saturation for nothing, and would otherwise shuffle bytes.
    return Ints.intrinsic("smin", Ints.intrinsic("smax", value, Ints.of(limits.min)), Ints.of(limits.max))


def _upper_halves(x: Vector) -> Ints:
    bits = x.as_bits()
    return Ints.emit(f"select {x.is_nan()}, {Ints.of(0x7FC0)}, {(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16}")


def spread(scalar: Value | str) -> str:
    """The name of a vector that has the scalar, or a type and a name, in every lane."""
    lanes = module().cpu.lanes
    type = f"<{lanes} x {str(scalar).split()[0]}>"
    first = module().assign(f"insertelement {type} poison, {scalar}, i32 0")
    return module().assign(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer")


def as_value(value: Any) -> Any:
    """A Python bool as a `Bool`, an int as an `Int` and a float as a `Vector`."""
    if isinstance(value, Value):
        return value
    return (Bool if isinstance(value, bool) else Vector if isinstance(value, float) else Int).of(value)
