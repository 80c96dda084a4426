"""Rounding weights to integers."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from exjax._support.weights import owned, place
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.rewrite import constant_weights, extract
from exjax_ir.errors import InputError
from exjax_ir.graph import Value
from exjax_ir.layout import convert
from exjax_ir.program import Program
from exjax_kernels.context import Context

GROUP_SIZE = 32
_TINY = np.finfo(np.float32).tiny
# Ranges that are tried for a group, as parts of its own: clipping an extreme makes every other step finer.
_SHRINKS = (1.0, 0.95, 0.9)


class Rounded(NamedTuple):
    """int8 with a scale for each channel; or int4, two to a byte, with a scale and a zero point for each group."""

    integers: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None = None


def to_int8(weight: np.ndarray, axis: int) -> Rounded:
    others = tuple(dim for dim in range(weight.ndim) if dim != axis)
    scale = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, _TINY)
    return Rounded(np.rint(weight / scale).astype(np.int8, order="C"), scale.ravel())


def to_int4(weight: np.ndarray) -> Rounded:
    """Each row is one output channel. The bytes are laid out as `embedding_4bit` reads them."""
    groups = weight.reshape(len(weight), -1, GROUP_SIZE)
    low, high = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)

    def attempt(shrink: float) -> tuple[np.ndarray, ...]:
        scale = np.maximum((high - low) * (shrink / 15), _TINY)
        offset = np.clip(np.rint(-low * shrink / scale), 0, 15)
        steps = np.clip(np.rint(groups / scale) + offset, 0, 15)
        error = np.square((steps - offset) * scale - groups).sum(-1, keepdims=True)
        return error, steps.astype(np.uint8), scale, offset.astype(np.int8)

    def better(best: tuple[np.ndarray, ...], other: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return tuple(np.where(other[0] < best[0], new, old) for old, new in zip(best, other))

    _, steps, scale, offset = functools.reduce(better, map(attempt, _SHRINKS))
    pairs = steps.reshape(len(weight), -1, 2)
    return Rounded(pairs[..., 0] << 4 | pairs[..., 1], scale[..., 0], offset[..., 0] - 8)


class Weights:
    """The values of a program's weights and of what is computed from them, such as a filter with its batch norm."""

    def __init__(
        self, program: Program, target: Target, origins: Mapping[Value, Value], wanted: Iterable[Value]
    ) -> None:
        self.origins = origins
        self._arrays = constant_weights(program)
        self._rounded: dict[tuple[Value, int, int], Rounded] = {}
        if derived := [value for value in dict.fromkeys(wanted) if value.node]:
            needed, nodes = set(derived), []
            for node in reversed(program.graph.nodes):
                if not needed.isdisjoint(node.outputs):
                    needed.update(node.inputs)
                    nodes.append(node)
            graph, operands = extract(nodes[::-1], derived)
            compute = jax.jit(functools.partial(Evaluator(target, Context(target.platform)).run, graph))
            with jax.enable_x64(True):
                self._arrays.update(zip(derived, compute(*(place(self._arrays[value]) for value in operands))))

    def floats(self, value: Value) -> np.ndarray:
        return owned(self._logical(value))

    def _logical(self, value: Value) -> np.ndarray:
        return convert(np.asarray(self._arrays[value]), value.tensor.layout, (), value.tensor.shape)

    def rounded(self, value: Value, axis: int, bits: int) -> Rounded:
        """A matrix always has its channels first. Rows that do not divide into groups get 8 bits."""
        if (value, axis, bits) not in self._rounded:
            weight = owned(self._logical(value), np.float32)
            if not np.isfinite(weight).all():
                name = self.origins[value].name
                raise InputError(f"the weight {name!r} holds NaN or infinity; leave it in float with skip=[{name!r}]")
            weight, channels = (weight.T, 0) if axis and weight.ndim == 2 else (weight, axis)
            in_groups = bits == 4 and not channels and weight[0].size % GROUP_SIZE == 0
            self._rounded[value, axis, bits] = to_int4(weight) if in_groups else to_int8(weight, channels)
        return self._rounded[value, axis, bits]
