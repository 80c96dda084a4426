"""The three transforms of Winograd's F(4, 3) in integers, along one axis, at the points 0, ±1, ±2 and ∞.

In two axes, transformed bytes are at most 100 × 128, and weights 49 × 128, so both fit in 16 bits. The fractions of the
usual transform are cleared by a factor of 24² = 9 × 64. Sums wrap in 32 bits, where 9 has an inverse, so 26 bits of
each result come back exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

from exjax_kernels.native.language.dots import on_pairs
from exjax_kernels.native.language.values import Ints

MOST_CHANNELS = (2**25 - 1) // (9 * 128 * 128)  # whose sum fits in those bits


class Pairs:
    """Arithmetic on the two int16 of each lane."""

    def __init__(self, ints: Ints) -> None:
        self.ints = ints

    def __add__(self, other: Pairs) -> Pairs:
        return Pairs(on_pairs("add", self.ints, other.ints))

    def __sub__(self, other: Pairs) -> Pairs:
        return Pairs(on_pairs("sub", self.ints, other.ints))

    def __mul__(self, factor: int) -> Pairs:
        return Pairs(on_pairs("mul", self.ints, factor * 0x10001))


def input_to_points(x: Sequence[Pairs]) -> list[Pairs]:
    even, odd, far_even, far_odd = x[4] - x[2] * 4, x[3] - x[1] * 4, x[4] - x[2], x[3] - x[1]
    first, last = (x[0] - x[2]) * 4 + far_even, x[5] - x[3] - far_odd * 4
    return [first, even + odd, even - odd, far_even + far_odd * 2, far_even - far_odd * 2, last]


def window_to_points(w: Sequence[Pairs]) -> list[Pairs]:
    even, far_even, far_odd = w[0] + w[2], w[0] + w[2] * 4, w[1] * 2
    return [w[0], even + w[1], even - w[1], far_even + far_odd, far_even - far_odd, w[2]]


def from_points(m: Sequence[Ints]) -> list[Ints]:
    """24 times the results."""
    even, odd, far_even, far_odd = (m[1] + m[2]) * 4, (m[1] - m[2]) * 4, m[3] + m[4], m[3] - m[4]
    return [m[0] * 6 + far_even - even, far_odd * 2 - odd, far_even * 4 - even, m[5] * 24 + far_odd * 8 - odd]


def unscaled(result: Ints) -> Ints:
    """After `from_points` along both axes."""
    return (result * pow(9, -1, 2**32)) >> 6
