"""Tells where Winograd's method is as good as a direct sum.

A direct sum's rounding error is in proportion to the sum of |input| × |weight| over the output's own window. Winograd's
is in proportion to the largest such products anywhere in the patch. So each channel gets an upper and a lower bound:

    of its inputs    the patch's largest |input|, and the least sum of |input| that each window is sure to hold
    of a filter      its largest |weight|, and its smallest

A patch passes if its upper bounds, summed over the channels, are within a factor of its lower ones. One with an outlier
does not, nor one with a window of zeros.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from exjax_kernels.native.language.functions import lane_sum, larger, smaller, where
from exjax_kernels.native.language.values import Mask, Vector

# The most that upper bounds may be, over the sum of the lower ones. Ordinary activations stay a little below these.
_FOR_ONE_CHANNEL, _FOR_ALL_CHANNELS, _WITH_WEIGHTS = 1.0, 16.0, 256.0
# Errors average out over the channels, so a filter whose weight lies in few of them is allowed only this for each.
_FOR_EACH_CHANNEL_READ = 64.0


def weight_bounds(taps: Sequence[Vector]) -> list[Vector]:
    """Upper and lower, of the nine taps of a filter."""
    sizes = [abs(tap) for tap in taps]
    return [functools.reduce(larger, sizes), functools.reduce(smaller, sizes)]


def row_sizes(row: Sequence[Vector]) -> list[Vector]:
    """Of a patch's row: its largest input, the pair that windows 0 and 1 share, and the pair that 2 and 3 share."""
    sizes = [abs(x) for x in row]
    return [functools.reduce(larger, sizes), sizes[1] + sizes[2], sizes[3] + sizes[4]]


def input_bounds(largest_in_rows: Sequence[Vector], squares: Sequence[Vector]) -> list[Vector]:
    """Upper and lower. Each window holds one of the `squares`, sums of 2 × 2 inputs."""
    # A direct sum of round numbers has no error at all, so they leave no room for Winograd's.
    inexact = [where(_is_round(square), 0.0, square) for square in squares]
    return [functools.reduce(larger, largest_in_rows), functools.reduce(smaller, inexact)]


class Totals(NamedTuple):
    """Of the inputs' bounds over the channels, lane by lane."""

    largest: Any = 0.0
    upper: Any = 0.0
    lower: Any = 0.0

    def add(self, upper: Vector, lower: Vector) -> "Totals":
        return Totals(larger(self.largest, upper), self.upper + upper, self.lower + lower)

    def has_outlier(self) -> Mask:
        lower = lane_sum(self.lower)
        return (self.largest > lower * _FOR_ONE_CHANNEL) | (lane_sum(self.upper) > lower * _FOR_ALL_CHANNELS)


def filter_limit(largest: Vector, total: Vector) -> Vector:
    """For `is_uneven`, from the largest of a filter's upper bounds and their total over the channels."""
    return smaller(total / largest * _FOR_EACH_CHANNEL_READ, _WITH_WEIGHTS)


def is_uneven(upper: Vector, lower: Vector, limit: Vector) -> Mask:
    """From the sums of the inputs' bounds times a filter's. A filter may read few channels, or few of its taps."""
    return upper > lower * limit


def _is_round(x: Vector) -> Mask:
    """A whole number, or a fraction such as 3/8 that has at most 16 significant bits."""
    return Vector.of(x.rounded()).equals(x) | (x.as_bits() & 0xFF).equals(0)
