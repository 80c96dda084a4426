"""Take the masks of one attention apart: into a band, segments, and the smallest mask that says the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax.passes.attention.conditions import ALWAYS, Choice, Condition
from exjax.passes.attention.elements import Element, Scores
from exjax.passes.attention.reading import Reader
from exjax.passes.patterns import op
from exjax_ir.graph import Argument, Value, is_tensor
from exjax_ir.traits import Trait
from exjax_kernels.dtypes import compute_type

# Beside a score that is seen, one that is lowered by so much has a weight of exactly zero. It is float16's lowest.
_HIDES = -65504.0
# A sum with this is the same whatever the score.
_ABSORBS = -1e30
_MOST_NESTED = 5
# Up to so many scores of a head, a square mask costs less than the gradient of the queries that see no key.
FEW_SCORES = 2**16

SUM = op("aten.add.Tensor", self=is_tensor, other=is_tensor, alpha=1)


class Added(NamedTuple):
    """Floats that are added to the scores, with the sum rounded to `dtype`."""

    element: Element
    dtype: np.dtype


class Flags(NamedTuple):
    """Bools. Where one is not `seen`, `low` is added to the score, or `replaces` it."""

    element: Element
    seen: bool
    low: float = -math.inf
    replaces: bool = False


class _Hiding(NamedTuple):
    seen: Condition
    low: float
    origin: Added | Flags


class Parts(NamedTuple):
    """`args` are those of `exjax.attention`. With `uniform`, a query that sees no key takes the mean of all values.

    That is what a finite mask does. It is the mask itself, since only one that is added lets a gradient through.
    """

    args: dict[str, Argument]
    uniform: Added | Flags | None = None


def take_apart(
    reader: Reader, masks: Sequence[Added | Flags], seen: Condition, dtype: np.dtype, has_sinks: bool
) -> Parts | None:
    """`seen` is what holds besides the masks. None if no such arguments give the same result."""
    scores = reader.scores
    terms = [term for mask in masks for term in _terms(reader, mask)]
    biases = [term.element for term in terms if isinstance(term, Added)]
    hidings = [term for term in terms if isinstance(term, _Hiding)]
    finite = [hiding for hiding in hidings if hiding.low != -math.inf]

    uniform = None
    # A finite mask on the keys alone is as small as it gets, and is right in every row.
    if any(hiding.seen.is_structured or _replaces(hiding) for hiding in finite):
        may_hide = not biases and all(hiding.low <= _HIDES for hiding in finite)
        if may_hide and (has_sinks or _leaves_a_key(_all(seen, hidings), scores)):
            finite = []
        elif may_hide and len(hidings) == 1 and seen == ALWAYS and _levels(finite[0]) and _pays(finite[0], scores):
            uniform, finite = finite[0].origin, []
    hidings = [hiding for hiding in hidings if hiding not in finite]
    if any(map(_replaces, finite)) or (whole := _all(seen, hidings)) is None:
        return None

    # The op has one mask, which either replaces scores or is added to them.
    ways = {_replaces(hiding) for hiding in hidings if hiding.seen.flags}
    if True in ways and (False in ways or biases or finite):
        return None
    added = [*map(scores.build, biases), *(_as_bias(scores, hiding) for hiding in finite)]
    args = _structure(scores, whole) | {"attn_mask": _mask(scores, whole, added, dtype), "fills": True in ways}
    return Parts(args, uniform)


def _terms(reader: Reader, mask: Added | Flags, depth: int = 0) -> Iterator[Added | _Hiding]:
    """A sum of masks is read term by term. What is not understood stays an `Added`."""
    element = reader.scores.source(mask.element)
    known = reader.read(element)
    if isinstance(mask, Flags):
        if known is not mask.seen:
            seen = known.where(mask.seen) if isinstance(known, Choice) else None
            yield _Hiding(reader.within_runs(seen or Condition(flags=((element, mask.seen),))), mask.low, mask)
        return
    if known == 0:
        return
    if isinstance(known, Choice) and 0 in known[1:] and (low := sum(known[1:])) < 0 and (seen := known.where(0)):
        yield _Hiding(reader.within_runs(seen), low, mask)
        return
    parts = _summands(reader, element, mask.dtype) if depth < _MOST_NESTED else []
    terms = [term for part in parts for term in _terms(reader, part, depth + 1)]
    lows = [term.low for term in terms if isinstance(term, _Hiding)]
    # In a narrower type, a finite mask may have become infinite.
    is_narrowed = any(part.element.value.tensor.dtype.itemsize > element.value.tensor.dtype.itemsize for part in parts)
    yield from terms if lows and not (is_narrowed and max(lows) > -math.inf) else [mask]


def _summands(reader: Reader, element: Element, dtype: np.dtype) -> list[Added | Flags]:
    if (fill := reader.fill(element)) and fill.low == -math.inf and fill.rest.tensor.is_floating:
        return [Added(element.operand(fill.rest), dtype), Flags(fill.flags, fill.keeps)]
    node = reader.scores.producer(element.value)
    if node and (SUM.matches(node) or node.has(Trait.CAST)) and all(x.tensor.is_floating for x in node.tensors):
        return [Added(element.operand(value), dtype) for value in node.tensors]
    return []


def _replaces(hiding: _Hiding) -> bool:
    return isinstance(hiding.origin, Flags) and hiding.origin.replaces


def _levels(hiding: _Hiding) -> bool:
    """Whether all the scores that it hides come out equal."""
    if isinstance(hiding.origin, Flags):
        return hiding.origin.replaces
    return hiding.low <= max(_ABSORBS, float(jnp.finfo(hiding.origin.dtype).min))


def _pays(hiding: _Hiding, scores: Scores) -> bool:
    count = scores.shape[2] * scores.shape[3]
    return _replaces(hiding) or not scores.b.target.is_trainable or not isinstance(count, int) or count > FEW_SCORES


def _all(seen: Condition, hidings: Sequence[_Hiding]) -> Condition | None:
    whole: Condition | None = seen
    for hiding in hidings:
        whole = whole and whole.both(hiding.seen)
    return whole


def _leaves_a_key(seen: Condition | None, scores: Scores) -> bool:
    """Whether every query is sure to see one."""
    if seen is None or seen.flags or seen.segments or min(seen.left or 0, seen.right or 0) < 0:
        return False
    *_, queries, keys = scores.shape
    return seen.left is None or queries == keys


def _structure(scores: Scores, seen: Condition) -> dict[str, Any]:
    *_, queries, keys = scores.shape
    bounds = {"left": (seen.left, queries), "right": (seen.right, keys)}
    # A window that is as long as the sequence hides nothing.
    args: dict[str, Any] = {
        name: None if bound is None or (isinstance(size, int) and bound >= size - 1) else bound
        for name, (bound, size) in bounds.items()
    }
    for name, element, dim in zip(["query_segments", "key_segments"], seen.segments or (), [2, 3]):
        built = scores.build(element)
        args[name] = scores.reshape(built, (built.tensor.shape[0], built.tensor.shape[dim]))
    return args


def _flags(scores: Scores, seen: Condition) -> Value | None:
    built = [(scores.build(element), wanted) for element, wanted in seen.flags]
    flags = [x if wanted else scores.pointwise("aten.logical_not.default", bool, self=x) for x, wanted in built]

    def both(a: Value, b: Value) -> Value:
        return scores.pointwise("aten.logical_and.default", bool, self=a, other=b)

    return functools.reduce(both, flags) if flags else None


def _as_bias(scores: Scores, hiding: _Hiding) -> Value:
    element = hiding.origin.element
    if hiding.seen.is_structured or (flags := _flags(scores, hiding.seen)) is None:
        return scores.build(element)
    return _lowered(scores, scores.full((1, 1, 1, 1), 0, element.value.tensor.dtype), flags, hiding.low)


def _lowered(scores: Scores, bias: Value, seen: Value, low: float) -> Value:
    return scores.pointwise("aten.where.ScalarOther", bias.tensor.dtype, condition=seen, self=bias, other=low)


def _mask(scores: Scores, seen: Condition, added: list[Value], dtype: np.dtype) -> Value | None:
    flags = _flags(scores, seen)
    if not added:
        return flags
    if {value.tensor.dtype for value in added} != {dtype}:
        dtype = compute_type(dtype)

    def add(a: Value, b: Value) -> Value:
        return scores.pointwise("aten.add.Tensor", dtype, self=a, other=b)

    bias = functools.reduce(add, (scores.cast(value, dtype) for value in added))
    return _lowered(scores, bias, flags, -math.inf) if flags else bias
