"""Whether the elements of one strided array share memory with each other."""

import math
from collections.abc import Sequence

import numpy as np

_MAX_COUNTED = 2**20


def has_overlap(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """A large array whose dims interleave is taken to overlap."""
    if 0 in sizes:
        return False
    dims = sorted((abs(stride), size) for size, stride in zip(sizes, strides) if size > 1)
    reach, are_nested = 0, True
    for stride, size in dims:
        are_nested &= stride > reach
        reach += stride * (size - 1)
    if are_nested:
        return False
    if math.prod(sizes) > _MAX_COUNTED or reach >= 2**63:
        return True
    addresses = np.zeros(1, np.int64)
    for stride, size in dims:
        addresses = np.add.outer(addresses, np.arange(size) * stride).ravel()
    return np.unique(addresses).size < addresses.size
