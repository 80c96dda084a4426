"""The kernel language's functions: choices, lanes, and elementary functions."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.values import Bool, Floats, Index, Int, Ints, Mask, Pointer, Value, Vector, as_value

Lanes = TypeVar("Lanes", Vector, Ints)


def where(condition: Bool | Mask | bool, then: Any, otherwise: Any) -> Any:
    """Chooses between integers, pointers or vectors; lane by lane, for a mask."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    known = [type(value) for value in (then, otherwise) if isinstance(value, Value)]
    kind = known[0] if known else Vector if isinstance(condition, Mask) else type(as_value(then))
    return kind.emit(f"select {condition}, {kind.of(then)}, {kind.of(otherwise)}")


def larger(a: Any, b: Any) -> Any:
    """Of integers or vectors, in one instruction. Where either is NaN it gives `b`."""
    return where(a > b, a, b)


def smaller(a: Any, b: Any) -> Any:
    """Of integers or vectors, in one instruction. Where either is NaN it gives `b`."""
    return where(a < b, a, b)


def maximum(a: Vector, b: Vector) -> Vector:
    """NaN where either is."""
    return where(a.is_nan(), a, larger(a, b))


def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """A NaN in `x` passes through."""
    x = x if low is None else larger(low, x)
    return x if high is None else smaller(high, x)


def fma(a: Floats, b: Floats, c: Floats) -> Vector:
    """a * b + c, rounded once."""
    return Vector.intrinsic("fma", Vector.of(a), Vector.of(b), Vector.of(c))


def pinned(x: Ints) -> Ints:
    """`x`, which is computed as it is written. LLVM would regroup a run of sums, and then have too few registers.

    With only 16 it must also be computed at this very place, and what is loaded after it is loaded anew.
    """
    if module().cpu.registers > 16:
        return Vector.intrinsic("arithmetic.fence", x.as_floats()).as_bits()
    return Ints.emit(f'call {Ints.type()} asm sideeffect "", "=x,0"({x})')


def sqrt(x: Vector) -> Vector:
    return Vector.intrinsic("sqrt", x)


def first_lanes(count: Index) -> Mask | None:
    """The mask of a tail of `count` floats: any integer. None, which is no mask, if that is known to be all."""
    lanes = module().cpu.lanes
    if isinstance(count, int) and count >= lanes:
        return None
    if isinstance(count, int):  # where there is no masked load of bytes, LLVM then needs no branch for each lane
        return Mask(f"<{', '.join(f'i1 {lane < count:d}' for lane in range(lanes))}>")
    return Mask.emit(f"icmp slt {_indices(range(lanes))}, {Ints.of(clamp(count, 0, lanes)).name}")


def lane_numbers() -> Ints:
    return Ints(_indices(range(module().cpu.lanes)).removeprefix(f"{Ints.type()} "))


def any_lane(mask: Mask) -> Bool:
    return Bool.intrinsic("vector.reduce.or", mask)


def shuffle(a: Lanes, b: Lanes, lanes: Iterable[int]) -> Lanes:
    """Picks from the lanes of `a`, followed by those of `b`."""
    return type(a)(shuffle_parts(str(a), str(b), lanes))


def pick(vectors: Sequence[Lanes], places: Sequence[int]) -> Lanes:
    """`shuffle` for any number of vectors."""
    lanes, picked = module().cpu.lanes, vectors[places[0] // module().cpu.lanes]
    for number in sorted({place // lanes for place in places}):
        sources = [lanes + place % lanes if place // lanes == number else lane for lane, place in enumerate(places)]
        picked = shuffle(picked, vectors[number], sources)
    return picked


def shuffle_parts(a: str, b: str, picks: Iterable[int]) -> str:
    """`shuffle` for any of LLVM's vectors, each given as its type and its name. Gives the result's name."""
    return module().assign(f"shufflevector {a}, {b}, {_indices(picks)}")


def across_lanes(combine: Callable[[Lanes, Lanes], Lanes], x: Lanes) -> Lanes:
    """Reduces the lanes, and leaves the result in every one."""
    lanes = module().cpu.lanes
    for bit in reversed(range(lanes.bit_length() - 1)):
        x = combine(x, shuffle(x, x, [lane ^ (1 << bit) for lane in range(lanes)]))
    return x


def lane_sum(x: Lanes) -> Lanes:
    return across_lanes(operator.add, x)


def transpose(rows: Sequence[Lanes]) -> list[Lanes]:
    """Of as many vectors as there are lanes. Each round swaps one bit of the row's number with that of the lane's."""
    lanes, rows = module().cpu.lanes, list(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        rows = [shuffle(rows[i & ~bit], rows[i | bit], [lane + (i & bit) for lane in low]) for i in range(lanes)]
    return rows


def zeros(count: int) -> Pointer:
    """Floats that are all zero, to read in place of padding or of a missing bias. Never write to them."""
    name = f"@zeros{Int.of(count).name}"
    module().declarations[name] = f"{name} = internal global [{count:d} x float] zeroinitializer, align 64"
    return Pointer(name)


def filled(count: int, value: int, dtype: np.dtype) -> Pointer:
    """Like `zeros`. Bytes may have another value."""
    if not value:
        return zeros(count).view(dtype)
    name, byte = f"@bytes{count:d}of{value % 256:d}", f"\\{value % 256:02X}"
    module().declarations[name] = f'{name} = internal global [{count:d} x i8] c"{byte * count}", align 64'
    return Pointer(name).view(dtype)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The highest power comes first."""
    return functools.reduce(lambda total, c: fma(total, x, c), coefficients[1:], Vector.of(coefficients[0]))


def exp(x: Vector) -> Vector:
    """2ⁿ · exp(r), where x = n · ln 2 + r. Results below 2e-38 are zero."""
    x = clamp(x, -87.3, 89.0)
    # The sum rounds to an integer, whose low bits are the exponent of 2ⁿ⁻¹: 2ⁿ itself could overflow too early.
    shift = 1.5 * 2**23 + 126
    shifted = fma(x, 1 / math.log(2), shift)
    n = shifted - shift
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    return polynomial(r, [2 * c for c in _EXP]) * _with_exponent(shifted)


def _with_exponent(x: Vector) -> Vector:
    """The power of two whose exponent field is the low bits of `x`."""
    return (x.as_bits() << 23).as_floats()


def times_sigmoid(x: Vector, y: Vector) -> Vector:
    """x / (1 + 2ⁿ · 2ʳ). Shorter than `sigmoid`, since it loses precision only where the result is next to nothing."""
    y, scale, shift = clamp(y, -88.7, 87.0), -1 / math.log(2), 1.5 * 2**23 + 127
    shifted = fma(y, scale, shift)
    r = fma(y, scale, shift - shifted)
    return x / fma(polynomial(r, _EXP2), _with_exponent(shifted), 1.0)


def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Vector) -> Vector:
    return _odd_ratio(clamp(x, -7.99881172180175781, 7.99881172180175781), *_TANH)


def erf(x: Vector) -> Vector:
    return clamp(_odd_ratio(clamp(x, -4.2, 4.2), *_ERF), -1.0, 1.0)


def _odd_ratio(x: Vector, numerator: Sequence[float], denominator: Sequence[float]) -> Vector:
    square = x * x
    return x * polynomial(square, numerator) / polynomial(square, denominator)


def _indices(numbers: Iterable[int]) -> str:
    entries = [f"i32 {number:d}" for number in numbers]
    return f"<{len(entries)} x i32> <{', '.join(entries)}>"


# Minimax coefficients: those of tanh are Eigen's, and those of erf XLA's.
_EXP = (1.3814612e-3, 8.3687100e-3, 4.1668389e-2, 1.6666521e-1, 4.9999994e-1, 1.0, 1.0)
_EXP2 = (1.32647274e-03, 9.67151297e-03, 5.55073375e-02, 2.40222421e-01, 6.93146978e-01, 1.0)
_TANH = (
    (
        *(-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08),
        *(1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03),
    ),
    (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03),
)
_ERF = (
    (2.2905065861350646e-4, 3.4082910107109506e-3, 5.0955695062380861e-2, 0.18520832239976145, 1.128379143519084),
    (
        *(-1.1791602954361697e-7, 2.3547966471313185e-5, 1.0179625278914885e-3, 1.4070470171167667e-2),
        *(0.11098505178285362, 0.49746925110067538, 1.0),
    ),
)
