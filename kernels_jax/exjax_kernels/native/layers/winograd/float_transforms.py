"""The three transforms of Winograd's F(4, 3), along one axis, at the points 0, ±A, ±B and ∞."""

from collections.abc import Sequence

from exjax_kernels.native.language.functions import fma
from exjax_kernels.native.language.values import Vector

# These round several times less than the usual 1 and 2, and with fused multiplications cost no more.
A, B = 0.625, 1.5


def input_to_points(x: Sequence[Vector]) -> list[Vector]:
    def end(first: Vector, middle: Vector, last: Vector) -> Vector:
        return fma(first, A * A * B * B, fma(middle, -A * A - B * B, last))

    def pair(point: float, other: float) -> list[Vector]:
        return _both_signs(fma(x[2], -other * other, x[4]), point, fma(x[1], -other * other, x[3]))

    return [end(*x[0::2]), *pair(A, B), *pair(B, A), end(*x[1::2])]


def window_to_points(w: Sequence[Vector]) -> list[Vector]:
    """The polynomial whose coefficients are the three weights, at ±A and ±B. At 0 it is w[0], and at ∞ it is w[2]."""
    return [value for point in (A, B) for value in _both_signs(fma(w[2], point * point, w[0]), point, w[1])]


def from_points(m: Sequence[Vector]) -> list[Vector]:
    """It also divides by each point's Lagrange denominator, which keeps the weights' transform short."""
    a, b = 1 / (2 * A * A * (A * A - B * B)), 1 / (2 * B * B * (B * B - A * A))
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        fma(even_a, a, fma(even_b, b, m[0] * (1 / (A * A * B * B)))),
        fma(odd_a, a * A, odd_b * (b * B)),
        fma(even_a, a * A**2, even_b * (b * B**2)),
        fma(odd_a, a * A**3, fma(odd_b, b * B**3, m[5])),
    ]


def _both_signs(even: Vector, point: float, odd: Vector) -> list[Vector]:
    return [fma(odd, point, even), fma(odd, -point, even)]
