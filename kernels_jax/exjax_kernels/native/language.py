"""The kernel language's values. Python runs once, to write the code: each operator appends an instruction.

Python's own numbers, loops and conditions are settled while writing, so a Python loop unrolls. `control.py` has those
that run in the kernel, and `functions.py` has the rest of the arithmetic.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from exjax_kernels.native.emitter import module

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

    @classmethod
    def _literal(cls, value: Any) -> str:
        return spread(value) if isinstance(value, Bool) else super()._literal(value)


class Int(Value):
    """A signed integer of 64 bits. // and % are for numbers that are not negative."""

    element = "i64"
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = map(_operator, ["sub", "udiv", "urem"])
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
    """A float32 in each lane. `Vector.of` spreads a number, or an `Int`, over the lanes."""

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

    @classmethod
    def _literal(cls, value: Any) -> str:
        if isinstance(value, Int):
            return spread(_Float.emit(f"sitofp {value} to float"))
        if not isinstance(value, int | float | np.number):
            return super()._literal(value)
        with np.errstate(over="ignore"):
            return f"splat (float 0x{struct.pack('>d', np.float32(value)).hex()})"


class _Float(Value):
    element = "float"


class Pointer(Value):
    """The address of a float. `p + i` is i floats further, and `p[i]` is the vector that starts there."""

    element = "ptr"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer.emit(f"getelementptr float, {self}, {Int.of(offset)}")

    def load(self, offset: Index = 0, mask: Mask | None = None, fill: Floats = 0.0) -> Vector:
        """Lanes outside the mask touch no memory, and hold `fill`."""
        if mask is None:
            return Vector.emit(f"load {Vector.type()}, {self + offset}, align 4")
        return Vector.intrinsic("masked.load", f"ptr align 4 {(self + offset).name}", Mask.of(mask), Vector.of(fill))

    def store(self, offset: Index, value: Floats, mask: Mask | None = None) -> None:
        vector, address = str(Vector.of(value)), (self + offset).name
        if mask is None:
            module().do(f"store {vector}, ptr {address}, align 4")
        else:
            module().intrinsic("void", "masked.store", vector, f"ptr align 4 {address}", str(Mask.of(mask)))

    __getitem__, __setitem__ = load, store

    def splat(self, offset: Index = 0) -> Vector:
        """One float, in every lane."""
        return Vector(spread(_Float.emit(f"load float, {self + offset}, align 4")))

    def store_first(self, offset: Index, value: Vector) -> None:
        """Stores one float: the first lane."""
        lane = _Float.emit(f"extractelement {value}, i32 0")
        module().do(f"store {lane}, {self + offset}, align 4")

    def prefetch(self, offset: Index = 0, level: int = 2) -> None:
        """Asks for a line to be brought to this level of the cache. Any address will do: it never faults."""
        module().intrinsic("void", "prefetch", str(self + offset), "i32 0", f"i32 {4 - level:d}", "i32 1")


def spread(scalar: Value) -> str:
    """The name of a vector that has the scalar in every lane."""
    lanes = module().cpu.lanes
    type = f"<{lanes} x {scalar.element}>"
    first = module().assign(f"insertelement {type} poison, {scalar}, i32 0")
    return module().assign(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer")


def as_value(value: Any) -> Any:
    """A Python bool as a `Bool`, an int as an `Int` and a float as a `Vector`."""
    if isinstance(value, Value):
        return value
    return (Bool if isinstance(value, bool) else Vector if isinstance(value, float) else Int).of(value)
