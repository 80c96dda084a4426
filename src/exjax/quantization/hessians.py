"""What a layer's inputs say about which errors of its weights matter: their second moments, the Hessian of its error.

Few inputs give a Hessian that is singular and mostly chance. So it is damped by as much as best predicts some inputs
that were held out, and it is not used at all unless it predicts them better than no knowledge does.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from exjax.quantization.rounding import GROUP_SIZE

# A Hessian with more entries keeps only blocks along its diagonal.
MOST_ENTRIES = 2**26
_HELD_OUT, _AT_ONCE = 512, 2048  # rows
_FEWEST = 8  # rows
# The damping is what is added to the diagonal, in units of a typical entry. It counts for at least so many rows for
# each column, since an input that no sample has shown, not even one that was held out, may still come.
_LEAST_DAMPING, _PRIOR_ROWS = 0.01, 0.05
_MOST_DAMPING = 20
# Each entry of the diagonal also grows by this part of itself, so that float32 can factor any Hessian.
_SAFETY = 0.005
# In the logarithm of the squared error. A smaller gain on the held-out inputs may be luck.
_LEAST_GAIN = 0.05


class Factor(NamedTuple):
    """`lower @ lower.T` is the Hessian of these `columns` of a weight. They come in whole groups, the largest last."""

    columns: np.ndarray
    lower: np.ndarray


def factors(batches: Iterable[np.ndarray], depth: int) -> list[Factor]:
    """From batches of float32 rows, each of which the weight multiplies. Nothing, if they tell too little."""
    count = math.ceil(depth / max(MOST_ENTRIES // depth, GROUP_SIZE))
    spans = [slice(*(GROUP_SIZE * (depth // GROUP_SIZE * end // count) for end in (i, i + 1))) for i in range(count)]
    spans = [span for span in spans if span.start < span.stop]
    hessians = [np.zeros((span.stop - span.start,) * 2, np.float32, order="F") for span in spans]
    seen, pending = 0, [np.empty((0, depth), np.float32)]

    def add_pending(but: int) -> np.ndarray:
        rows = np.concatenate(pending)
        for hessian, span in zip(hessians, spans):
            _add(hessian, rows[: len(rows) - but, span])
        return rows[len(rows) - but :].copy()

    with np.errstate(all="ignore"):
        for batch in batches:
            pending.append(batch[batch.any(1) & np.isfinite(batch).all(1)])
            seen += len(pending[-1])
            if sum(map(len, pending)) > _AT_ONCE:
                pending = [add_pending(but=_HELD_OUT)]
        if seen < _FEWEST:
            return []
        held_out = add_pending(but=min(seen // 4, _HELD_OUT))
        found = [_factor(hessian, held_out[:, span], seen, span.start) for hessian, span in zip(hessians, spans)]
    return [factor for factor in found if factor]


def _add(hessian: np.ndarray, rows: np.ndarray) -> None:
    """To its lower triangle."""
    if len(rows):
        blas.ssyrk(1.0, rows.T, beta=1.0, c=hessian, lower=True, overwrite_c=True)


def _factor(hessian: np.ndarray, held_out: np.ndarray, rows: int, first_column: int) -> Factor | None:
    damping = max(_LEAST_DAMPING, _PRIOR_ROWS * len(hessian) / rows)
    surprise = _surprise(_damped_factor(hessian, damping), held_out)
    while damping < _MOST_DAMPING and (damped := _surprise(_damped_factor(hessian, 4 * damping), held_out)) < surprise:
        damping, surprise = 4 * damping, damped
    if not surprise < -_LEAST_GAIN:
        return None
    _add(hessian, held_out)
    order = _order(hessian.diagonal())
    hessian += np.tril(hessian, -1).T
    lower = _damped_factor(hessian.T.take(order, 0).take(order, 1).T, damping)
    return None if lower is None else Factor(first_column + order, lower)


def _damped_factor(hessian: np.ndarray, damping: float) -> np.ndarray | None:
    """Cholesky's, with a typical entry of 1. A few huge inputs do not move that, as they would the diagonal's mean."""
    damped = hessian / np.square(np.sqrt(hessian.diagonal()).mean())
    np.fill_diagonal(damped, damped.diagonal() * (1 + _SAFETY) + damping)
    lower, failure = lapack.spotrf(damped, lower=True, overwrite_a=True)
    return None if failure or not np.isfinite(lower.diagonal()).all() else lower


def _surprise(lower: np.ndarray | None, rows: np.ndarray) -> float:
    """How unlikely the directions of the rows are under a normal distribution with this factor; 0 for the identity."""
    rows = rows[rows.any(1)]
    if lower is None or not len(rows):
        return math.inf
    rows = rows / np.abs(rows).max(1, keepdims=True)
    whitened = blas.strsm(1.0, lower, rows.T, lower=True)
    ratios = np.square(whitened).sum(0) / np.square(rows).sum(1)
    return float(np.log(ratios).mean() + 2 * np.log(lower.diagonal()).mean())


def _order(energies: np.ndarray) -> np.ndarray:
    """The groups by their largest input, and each group's columns by theirs. A group shares a scale, so it stays."""
    groups = energies.reshape(-1, GROUP_SIZE)
    columns = np.argsort(groups, 1) + np.arange(0, groups.size, GROUP_SIZE)[:, None]
    return columns[np.argsort(groups.max(1))].ravel()
