"""Rounding weights to integers."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exjax._support.weights import owned, place
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.rewrite import constant_weights, extract
from exjax.quantization.errors import RUINED, histogram_of, relative_error
from exjax.quantization.sites import Site
from exjax_ir.errors import InputError
from exjax_ir.graph import Value, needed_nodes
from exjax_ir.layout import convert
from exjax_ir.program import Program
from exjax_ir.quantization import Quantization, by_channel, pack_int4
from exjax_kernels.context import Context

GROUP_SIZE = 32
_INT8 = np.dtype(np.int8)
_TINY = np.finfo(np.float32).tiny
# The steps from zero that are tried for a group's extreme. Clipping it makes every other step finer.
_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0)
# With a zero point, the ranges that are tried for a group, as parts of its own.
_SHRINKS = (1.0, 0.95, 0.9)
_AT_ONCE = 1024  # groups
# Trained weights are smaller, as a rule, and so are spared the time of a check.
_HUGE = 32


class Rounded(NamedTuple):
    """A weight's arguments for `exjax.dequantize`."""

    integers: np.ndarray
    quantization: Quantization
    scales: np.ndarray
    zero_points: np.ndarray | None = None


def to_int8(weight: np.ndarray, axis: int) -> Rounded:
    """With a scale for each channel."""
    others = tuple(dim for dim in range(weight.ndim) if dim != axis)
    scales = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, _TINY)
    quantization = Quantization(_INT8, limits=(-127, 127)).with_tables(by_channel(axis, weight.ndim), scales, None)
    return Rounded(np.rint(weight / scales).astype(_INT8, order="C"), quantization, scales.ravel())


def to_int4(weight: np.ndarray) -> Rounded:
    """A matrix with a row for each output channel, and a bfloat16 scale for each group of a row.

    Only filters get zero points, which lessen the error: decoding takes the time of reading its matrices.
    """
    is_matrix = weight.ndim == 2
    groups, round_columns = weight.reshape(-1, GROUP_SIZE), _around_zero if is_matrix else _with_zero_points
    # Some at a time, which stay in the cache, and with the groups along the rows, which NumPy reduces much faster.
    parts = [round_columns(groups[start : start + _AT_ONCE].T.copy()) for start in range(0, len(groups), _AT_ONCE)]
    integers, scales, *rest = (np.concatenate(arrays).reshape(len(weight), -1) for arrays in zip(*parts))
    zero_points = None if is_matrix else rest[0]
    quantization = Quantization(_INT8, bits=4).with_tables((1, GROUP_SIZE), scales, zero_points)
    return Rounded(integers, quantization, scales, zero_points)


def _around_zero(groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """There is a step more below zero than above, so a scale's sign is the one that puts the extreme there."""
    low, high = groups.min(0), groups.max(0)
    unit = np.maximum(np.maximum(high, -low), 16 * _TINY) * np.where(high > -low, np.float32(-1), np.float32(1))
    parts = groups / unit

    def attempt(reach: float) -> tuple[np.ndarray, np.ndarray]:
        """The scale that fits these steps best, and by how much that lessens the squared error."""
        steps = np.clip(np.rint(parts * reach), -8, 7)
        dot, square = (steps * parts).sum(0), np.maximum(np.square(steps).sum(0), 1)
        return np.maximum(dot / square, 1 / 16), dot * dot / square

    scales, gains = zip(*map(attempt, _REACHES))
    scale = (np.choose(np.argmax(gains, 0), scales) * unit).astype(jnp.bfloat16)
    return _packed(groups, scale, 0), scale


def _with_zero_points(groups: np.ndarray) -> tuple[np.ndarray, ...]:
    low, high = groups.min(0, initial=0), groups.max(0, initial=0)
    unit = np.maximum(high / 15 - low / 15, 2 * _TINY)
    parts, zero_point = groups / unit, np.rint(-low / unit) - 8

    def error(shrink: float) -> np.ndarray:
        steps = np.clip(np.rint(parts / shrink), -8 - zero_point, 7 - zero_point)
        return np.square(steps * shrink - parts).sum(0)

    scale = (np.take(_SHRINKS, np.argmin([*map(error, _SHRINKS)], 0)) * unit).astype(jnp.bfloat16)
    return _packed(groups, scale, zero_point), scale, zero_point.astype(np.int8)


def _packed(groups: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | int) -> np.ndarray:
    """With a row for each group again."""
    return pack_int4(np.clip(np.rint(groups / scale.astype(np.float32)) + zero_point, -8, 7).astype(_INT8).T)


class Store:
    """The arrays of a quantized program. Its methods share a weight by holding one array, under one name."""

    def __init__(self) -> None:
        self.rounded: dict[tuple[Any, int, int], Rounded] = {}
        self._copies: dict[int, tuple[Any, np.ndarray]] = {}
        self._named: dict[str, np.ndarray] = {}

    def copy(self, weight: Any) -> np.ndarray:
        if id(weight) not in self._copies:
            self._copies[id(weight)] = weight, owned(weight)  # which keeps its id only while it lives
        return self._copies[id(weight)][1]

    def name(self, array: np.ndarray, wanted: str) -> str:
        names = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
        return next(name for name in names if self._named.setdefault(name, array) is array)


class Weights:
    """The values of a program's weights and of what is computed from them, such as a filter with its batch norm."""

    def __init__(
        self, program: Program, target: Target, origins: Mapping[Value, Value], wanted: Iterable[Value], store: Store
    ) -> None:
        self.origins, self.store = origins, store
        self._arrays = constant_weights(program)
        if derived := [value for value in dict.fromkeys(wanted) if value.node]:
            graph, operands = extract(needed_nodes(program.graph.nodes, derived), derived)
            compute = jax.jit(functools.partial(Evaluator(target, Context(target.platform)).run, graph))
            with jax.enable_x64(True):
                self._arrays.update(zip(derived, compute(*(place(self._arrays[value]) for value in operands))))

    def floats(self, value: Value) -> np.ndarray:
        return owned(self._logical(value))

    def _logical(self, value: Value) -> np.ndarray:
        return convert(np.asarray(self._arrays[value]), value.tensor.layout, (), value.tensor.shape)

    def would_be_lost(self, site: Site) -> bool:
        """Whether huge weights, as in a table of masks, leave no steps for the others in their channels."""
        axis = site.layer.axis if site.layer else 0
        for value in site.weights:
            weight = np.moveaxis(np.asarray(self._logical(value), np.float32), axis, 0)
            if _HUGE < max(weight.max(), -weight.min()) < np.inf:
                rows = weight.reshape(len(weight), -1)
                integers, _, scales, _ = to_int8(rows, 0)
                if relative_error(histogram_of(integers * scales[:, None], rows)) > RUINED:
                    return True
        return False

    def rounded(self, value: Value, axis: int, bits: int) -> Rounded:
        """A matrix, and anything in 4 bits, has its channels first. Rows that are not whole groups get 8 bits."""
        # Each method computes its own copy of what is derived from a weight.
        array = self._arrays[value]
        source = (hashlib.sha256(np.asarray(array).tobytes()).digest(), value.type) if value.node else id(array)
        if (source, axis, bits) not in self.store.rounded:
            weight = owned(self._logical(value), np.float32)
            if not np.isfinite(weight).all():
                name = self.origins[value].name
                raise InputError(f"the weight {name!r} holds NaN or infinity; leave it in float with skip=[{name!r}]")
            if bits == 4 and weight.size // weight.shape[axis] % GROUP_SIZE == 0:
                rounded = to_int4(weight.swapaxes(0, axis))
            else:
                rounded = to_int8(weight.swapaxes(0, axis), 0) if weight.ndim == 2 else to_int8(weight, axis)
            self.store.rounded[source, axis, bits] = rounded
        return self.store.rounded[source, axis, bits]
