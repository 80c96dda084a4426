"""Find the band in a mask that a model holds as a constant."""

from typing import Any

import numpy as np

from exjax.passes.attention.conditions import Choice, Condition, Known
from exjax_ir.graph import Value


def band_of(value: Value, weight: Any) -> Known:
    """A constant as a number, or as one matrix that has one value within a band and another outside it."""
    shape: tuple[Any, ...] = value.tensor.shape
    if any(size != 1 for size in shape[:-2]) or 0 in shape or value.tensor.is_permuted or value.tensor.packing:
        return None
    matrix = np.asarray(weight).astype(value.tensor.dtype, copy=False).reshape((1, 1, *shape)[-2:])
    if (matrix == matrix[0, 0]).all():
        return matrix[0, 0].item()
    if 1 in matrix.shape or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    steps = [int(at) - len(matrix) + 1 for at in np.flatnonzero(diagonals[1:] != diagonals[:-1])]
    first, last = diagonals[0].item(), diagonals[-1].item()
    match steps:
        case [right]:
            return Choice(Condition(right=right), first, last)
        case [before, right] if first == last:
            return Choice(Condition(left=-before - 1, right=right), diagonals[right + len(matrix) - 1].item(), first)
    return None
