"""A relative error that huge values cannot hide, whether they are few or most.

It is read from an `error_histogram`, so those of several samples can be added first.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from exjax_kernels.xla.quantized.probes import OCTAVES, error_histogram

# Past this error, the ordinary values are lost. Layers, sums and pools that suit their ranges reach 10%.
LOST = 0.15
# Neither the depth of a program nor 4-bit weights excuse more than this.
RUINED = 0.5
# The least width of a gap, in octaves. Values that are closer than that to the huge ones keep enough steps.
_GAP = 3
# Towards zero, each octave of a smooth distribution has half the values of the one above, so about as many lie below
# an octave as in it. Below a gap there are this many times more, and this many besides, which is no chance.
_EXCESS, _FEWEST = 8, 32
# Above a gap, some octave of huge values has this many times more than the gap.
_RISE = 4
# What lies below a gap that is lower than this is rounding noise, or a channel that training has switched off.
_LOWEST_GAP = 2**-8
# Values below this part of the largest, or of 1, may be a mere tail, as of a softmax. Their own sizes do not count.
_TAIL = 1 / 8
_histogram = jax.jit(error_histogram)


def histogram_of(actual: Any, expected: Any) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_histogram(actual, expected))


def relative_error(histogram: np.ndarray) -> float:
    """The error of all the values or, if it is worse, of a group that gaps in the sizes set apart. It is at most 1."""
    counts, sizes, errors = histogram.T
    if not sizes.any() or not np.isfinite(errors).all():
        return float(errors.any())
    overall = min(errors.sum() / sizes.sum(), 1)
    by_group = (_mean_error(histogram[group], OCTAVES[group][-1]) for group in _groups(counts))
    return float(max(overall, *by_group))


def _groups(counts: np.ndarray) -> Iterator[slice]:
    """The runs of octaves between the gaps, without the zeros."""
    occupied, start = (1 + np.flatnonzero(counts[1:])).tolist(), 1
    for below, above in itertools.pairwise(occupied):
        in_gap = counts[below + 1 : below + 1 + _GAP].max()
        has_group_below = counts[start : below + 1].sum() * (above - below) >= _EXCESS * in_gap + _FEWEST
        huge = counts[above:][OCTAVES[above:] > 1]
        if has_group_below and huge.max(initial=0) > _RISE * in_gap and OCTAVES[above] > _LOWEST_GAP:
            yield slice(start, below + 1)
            start = above
    yield slice(start, occupied[-1] + 1)


def _mean_error(histogram: np.ndarray, largest: float) -> float:
    """Each value's error is a part of its own size, or of the median size if that is larger."""
    counts, sizes, errors = histogram.T
    mean_sizes = sizes / np.maximum(counts, 1)
    median = mean_sizes[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
    least = max(median, _TAIL * min(largest, 1))
    return np.minimum(errors / np.maximum(mean_sizes, least), counts).sum() / counts.sum()
