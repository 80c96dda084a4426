"""Rounding to 4 bits so that a layer's results change least, as GPTQ does (Frantar et al., 2022).

A layer's inputs are correlated. So when a weight has been rounded, those of its row that are still floats can take
back much of its error.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import blas

from exjax._support.deferred import blocks
from exjax._support.weights import owned
from exjax.quantization.blockwise import Rounding
from exjax.quantization.hessians import Factor, factors
from exjax.quantization.parts import Compile, Sample, returning, run_in_parts
from exjax.quantization.rounding import GROUP_SIZE, Grid, Rounded, best_grid, packed, to_int4
from exjax.quantization.sites import Kind, Rows, Site
from exjax.quantization.weights import Weights
from exjax_ir.graph import Value
from exjax_ir.layout import convert
from exjax_ir.program import Program
from exjax_kernels.xla.windows import per_axis


def compensate(
    program: Program, sites: Collection[Site], weights: Weights, samples: Sequence[Sample], compile: Compile
) -> None:
    """Rounds the weights of the sites, each as soon as the float program has given the inputs of all its layers.

    A table is looked up too, where nothing takes an error back, so it is left to be rounded to the nearest integers.
    """
    readers = defaultdict[int, list[Site]](list)
    for site in sites:
        for weight in site.weights:
            readers[weights.numbers[weight]].append(site)
    waiting = [layers for layers in readers.values() if _can_compensate(layers, weights)]
    values, inputs = _operands(site for layers in waiting for site in layers), _Inputs()
    for place, arrays in run_in_parts(returning(program, program.graph, values), samples, compile, "Calibrating"):
        inputs.arrays[values[place]] = arrays
        for layers in [layers for layers in waiting if all(value in inputs.arrays for value in _operands(layers))]:
            weights.rounded(_rows(layers[0]), 4, functools.partial(inputs.rounding, layers))
            waiting.remove(layers)
        inputs.keep_only(_operands(site for layers in waiting for site in layers))


class _Inputs:
    """The layers' operands in each sample. There is one Hessian at a time, which the layers on one input share."""

    def __init__(self) -> None:
        self.arrays: dict[Value, list[np.ndarray]] = {}
        self._factors: dict[Hashable, list[Factor]] = {}

    def rounding(self, layers: Sequence[Site], part: int) -> Rounding:
        key = *_operands(layers), *(site for site in layers if site.kind is Kind.CONVOLUTION), part
        if key not in self._factors:
            self._factors.clear()
            batches = (batch for site in layers for batch in _vectors(site, part, self.arrays))
            self._factors[key] = factors(batches, _rows(layers[0]).depth)
        return functools.partial(compensated, factors=self._factors[key])

    def keep_only(self, values: Collection[Value]) -> None:
        self.arrays = {value: self.arrays[value] for value in values if value in self.arrays}
        self._factors.clear()


def _can_compensate(sites: Sequence[Site], weights: Weights) -> bool:
    rows, *others = map(_rows, sites)
    are_alike = all(site.inputs for site in sites) and all(other[1:] == rows[1:] for other in others)
    return are_alike and rows.depth % GROUP_SIZE == 0 and not weights.is_rounded(rows, 4)


def _rows(site: Site) -> Rows:
    return site.rows(site.weights[0])


def _operands(sites: Iterable[Site]) -> list[Value]:
    """Each one's input, and after that of experts, where their rows end."""
    values = (value for site in sites for value in (*site.inputs, site.node.args.get("ends")))
    return [value for value in dict.fromkeys(values) if value]


def _vectors(site: Site, part: int, arrays: Mapping[Value, Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
    """In batches, the vectors that the rows of one part of the site's weight multiply."""
    for input, *ends in zip(*(arrays[value] for value in _operands([site]))):
        input = convert(input, site.inputs[0].tensor.layout, ())
        if site.kind is Kind.CONVOLUTION:
            yield from _windows(input, site.node.args, part)
            continue
        rows = input.reshape(-1, input.shape[-1])
        if ends:
            rows = rows[slice(*np.append(0, ends)[part : part + 2])]
        yield from (np.asarray(block, np.float32) for _, block in blocks(rows))


def _windows(input: np.ndarray, args: Mapping[str, Any], group: int) -> Iterator[np.ndarray]:
    """What one group of a convolution sees at each pixel, in the order of its filter: channels, and then taps."""
    _, channels, *taps = args["weight"].tensor.shape
    stride, padding, dilation = (per_axis(args[name], len(taps)) for name in ("stride", "padding", "dilation"))
    extents = [(size - 1) * step + 1 for size, step in zip(taps, dilation)]
    steps = [slice(None, None, step) for step in (*stride, *dilation)]
    for image in input[:, group * channels : (group + 1) * channels]:
        padded = np.pad(owned(image, np.float32), [(0, 0), *zip(padding, padding)])
        windows = sliding_window_view(padded, extents, tuple(range(1, padded.ndim)))[:, *steps]
        for _, block in blocks(np.moveaxis(windows, 0, len(taps))):
            yield block.reshape(-1, channels * np.prod(taps))


def compensated(weight: np.ndarray, factors: Sequence[Factor]) -> Rounded:
    """As `to_int4`. Columns that no factor has are rounded to the nearest integers."""
    nearest = to_int4(weight)
    if not factors or not np.isfinite(nearest.scales.astype(np.float32)).all():
        return nearest
    # With a column for each row of the weight, so that each step below reads a run of memory.
    floats = np.asarray(weight, np.float32).reshape(len(weight), -1).T.copy()
    integers = nearest.quantization.unpack(nearest.integers).T.copy()
    tables = [table.T.astype(np.float32) for table in nearest[2:] if table is not None]
    for columns, lower in factors:
        targets = floats[columns]
        errors = np.empty_like(targets)
        # The error of a result is that of `lower.T @ errors`. Going back from the last, each weight cancels one term.
        for start in reversed(range(0, len(columns), GROUP_SIZE)):
            group, later = slice(start, start + GROUP_SIZE), slice(start + GROUP_SIZE, None)
            terms = lower[later, group].T @ errors[later]
            grid, integers[columns[group]] = _round_group(targets[group], terms, lower[group, group], len(tables) > 1)
            errors[group] = targets[group] - grid.values(integers[columns[group]])
            for table, entries in zip(tables, grid):
                table[columns[start] // GROUP_SIZE] = entries
    if not np.isfinite(tables[0]).all():  # weights near the end of float32's range
        return nearest
    return packed(integers.T.copy(), Grid(*(table.T.copy() for table in tables)))


def _round_group(
    weights: np.ndarray, terms: np.ndarray, lower: np.ndarray, has_zero_points: bool
) -> tuple[Grid, np.ndarray]:
    """`terms` are what the errors of the groups before have left. The grid suits the values that would cancel them."""
    diagonal = lower.diagonal()
    ideal = weights + blas.strsm(1.0, lower, terms.T, side=1, lower=True).T
    grid = best_grid(ideal, has_zero_points, importance=np.square(diagonal / diagonal.max()))
    shares, integers, errors = (lower / diagonal).T.copy(), np.empty_like(ideal), np.zeros_like(ideal)
    for index in reversed(range(GROUP_SIZE)):
        integers[index] = grid.nearest(ideal[index] + shares[index, index + 1 :] @ errors[index + 1 :])
        errors[index] = ideal[index] - grid.values(integers[index])
    return grid, integers
