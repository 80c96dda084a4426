"""Rounding some rows of a weight to the nearest integers, and choosing their scales. A row is an output channel."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax_ir.quantization import Quantization, by_channel

GROUP_SIZE = 32
INT8, INT4 = Quantization(np.dtype(np.int8), limits=(-127, 127)), Quantization(np.dtype(np.int8), bits=4)
_TINY = np.finfo(np.float32).tiny
# The steps from zero that are tried for a group's extreme. Clipping it makes every other step finer.
_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0)
# With a zero point, the ranges that are tried for a group, as parts of its own.
_SHRINKS = (1.0, 0.95, 0.9)
_AT_ONCE = 4096  # groups


class Rounded(NamedTuple):
    """A weight's arguments for `exjax.dequantize`."""

    integers: np.ndarray
    quantization: Quantization
    scales: np.ndarray
    zero_points: np.ndarray | None = None


class Grid(NamedTuple):
    """The sixteen values that each of some groups can take."""

    scales: np.ndarray  # float32, with the values of bfloat16
    zero_points: np.ndarray | None = None

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The integers, as floats."""
        steps = values / self.scales
        np.rint(steps, out=steps)
        if self.zero_points is not None:
            steps += self.zero_points
        return steps.clip(-8, 7, out=steps)

    def values(self, integers: np.ndarray) -> np.ndarray:
        return (integers if self.zero_points is None else integers - self.zero_points) * self.scales


def to_int8(weight: np.ndarray) -> Rounded:
    """A matrix, with a scale for each row."""
    rows = weight.astype(np.float32, order="C").reshape(len(weight), -1)
    scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / 127, _TINY)
    rows /= scales[:, None]
    return Rounded(np.rint(rows, out=rows).astype(np.int8), INT8.with_tables(by_channel(0, 2), scales, None), scales)


def to_int4(weight: np.ndarray) -> Rounded:
    """A matrix, with a bfloat16 scale for each group of a row.

    Only filters get zero points, which lessen the error: decoding takes the time of reading its matrices.
    """
    groups = weight.reshape(-1, GROUP_SIZE)
    integers, grids = np.empty(groups.shape, np.int8), []
    for start in range(0, len(groups), _AT_ONCE):
        # Some at a time, which stay in the cache, and as columns, which NumPy reduces much faster.
        columns = np.asarray(groups[start : start + _AT_ONCE], np.float32).T.copy()
        grids.append(best_grid(columns, has_zero_points=weight.ndim > 2))
        integers[start : start + _AT_ONCE] = grids[-1].nearest(columns).T
    tables = (np.concatenate(parts).reshape(len(weight), -1) for parts in zip(*grids) if parts[0] is not None)
    return packed(integers.reshape(len(weight), -1), Grid(*tables))


def packed(integers: np.ndarray, grid: Grid) -> Rounded:
    scales = grid.scales.astype(jnp.bfloat16)
    zero_points = None if grid.zero_points is None else grid.zero_points.astype(np.int8)
    return Rounded(INT4.pack(integers), INT4.with_tables((1, GROUP_SIZE), scales, zero_points), scales, zero_points)


def best_grid(groups: np.ndarray, has_zero_points: bool, importance: np.ndarray | None = None) -> Grid:
    """For each column, the grid with the least squared error, in which each row counts by its `importance`."""
    scales, zero_points = (_with_zero_points if has_zero_points else _around_zero)(groups, importance)
    return Grid(scales.astype(jnp.bfloat16).astype(np.float32), zero_points)


def _around_zero(groups: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, None]:
    """There is a step more below zero than above, so a scale's sign is the one that puts the extreme there."""
    low, high = groups.min(0), groups.max(0)
    unit = np.maximum(np.maximum(high, -low), 16 * _TINY) * np.where(high > -low, np.float32(-1), np.float32(1))
    parts, steps = groups / unit, np.empty_like(groups)
    dots, squares = np.empty((2, len(_REACHES), len(unit)), np.float32)
    for reach, dot, square in zip(_REACHES, dots, squares):
        np.rint(np.multiply(parts, reach, out=steps), out=steps).clip(-8, 7, out=steps)
        dot[:], square[:] = _dots(steps, parts, importance), _dots(steps, steps, importance)
    # The scale that fits some steps best lessens the squared error by its product with their dot.
    scales = dots / np.maximum(squares, _TINY)
    best = np.take_along_axis(scales, (scales * dots).argmax(0)[None], 0)[0]
    return np.maximum(best, 1 / 16) * unit, None


def _with_zero_points(groups: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    low, high = groups.min(0, initial=0), groups.max(0, initial=0)
    unit = np.maximum(high / 15 - low / 15, 2 * _TINY)
    parts, zero_points = groups / unit, np.rint(-low / unit) - 8

    def error(shrink: float) -> np.ndarray:
        differences = np.clip(np.rint(parts / shrink), -8 - zero_points, 7 - zero_points) * shrink - parts
        return _dots(differences, differences, importance)

    return np.take(_SHRINKS, np.argmin([*map(error, _SHRINKS)], 0)) * unit, zero_points


def _dots(a: np.ndarray, b: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b) if importance is None else importance @ (a * b)
