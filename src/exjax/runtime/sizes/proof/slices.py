"""Rules for ops that take, add or replace a range of a dim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.runtime.sizes.proof.facts import READS_PADDING, REAL, Axis, Facts, Unproven, any_of, combined, padded_places
from exjax.runtime.sizes.proof.intervals import ANYTHING, ZERO, Interval, choice, hull, of_array
from exjax.runtime.sizes.proof.step import Rules, Step, is_one_of
from exjax_ir.graph import Value, stated
from exjax_ir.shape.sizes import Size, call
from exjax_ir.traits import Trait

rules = Rules()

_REFLECTIONS = "reflection_pad1d reflection_pad2d reflection_pad3d"
_FROM_THE_END = "counts from the end of a padded dim"


@rules.on(Trait.SLICES, "narrow.default narrow_copy", sizes=("start", "end", "length"))
def _slice(step: Step) -> Facts:
    source = step.args["self"]
    (dim,) = step.dims(source, step.args["dim"])
    if step.ledger.varies(stated(step.args["start"])):
        if step.shape[dim] != source.tensor.shape[dim]:
            raise Unproven(_FROM_THE_END)
        return step.facts(source)  # `x[-n:]` takes all of its `n` elements
    facts = _range(step, step.facts(source), dim, step.args["start"] or 0, step.args.get("step", 1), step.shape[dim])
    rows, columns = len(step.shape) - 2, len(step.shape) - 1
    is_square = sorted(axis.dim for axis in facts.axes) == [rows, columns] and step.shape[rows] == step.shape[columns]
    is_square = is_square and all(axis.is_whole and axis.outer == 1 for axis in facts.axes)
    if is_square and (above := _above_diagonal(step, step.node.output)):
        # A real row meets padded columns only there, so a causal mask that the model stores hides them.
        return replace(facts, held={**facts.held, frozenset(facts.places([columns])): above})
    return facts


@rules.on("split_with_sizes split_with_sizes_copy", sizes=("split_sizes",))
def _split(step: Step) -> list[Facts | Unproven]:
    facts, (dim,) = step.facts(step.args["self"]), step.dims(step.args["self"], step.args["dim"])
    results: list[Facts | Unproven] = []
    start: Size = 0
    for part in step.node.outputs:
        size = part.tensor.shape[dim]
        results.append(
            Unproven(_FROM_THE_END) if step.ledger.varies(start) else _range(step, facts, dim, start, 1, size)
        )
        start += size
    return results


def _range(step: Step, facts: Facts, dim: int, start: Any, stride: Any, size: Size) -> Facts:
    """Of `size` elements, from `start` on."""
    axis = facts.along(dim)
    if axis is None:
        return facts.with_axis(Axis(dim, size, size)) if step.ledger.varies(size) else facts
    start, stride = step.number(start), step.number(stride)
    step.require(0, start, _FROM_THE_END)
    if not step.ledger.varies(size):
        step.require(start + (size - 1) * stride + 1, axis.real, cause=axis.cause)
        return facts.without([dim])
    real = size if axis.is_whole else (axis.real - start + stride - 1) // stride
    result = facts.with_axis(new := axis.resized(size, real, step.node))
    end = stated(step.args.get("end", 0))
    goes_to_end = step.args.get("end", 0) is None or end == axis.size or (isinstance(end, int) and end >= 2**62)
    takes_all_real = (axis.is_whole and goes_to_end) or call("<=", axis.real, start + new.real * stride) is True
    return result if takes_all_real else result.blurred(axis.place)


def _above_diagonal(step: Step, value: Value) -> Interval | None:
    """What a top left corner of a stored matrix holds there."""
    while (node := value.node) and "self" in node.args:
        source = node.args["self"]
        is_corner = node.has(Trait.SLICES) and stated(node.args["start"] or 0) == 0 and node.args["step"] == 1
        is_same = node.has(Trait.RESHAPE, Trait.EXPAND) and source.tensor.shape[-2:] == value.tensor.shape[-2:]
        if is_one_of(node, "tril") and node.args["diagonal"] == 0:
            return ZERO
        if not is_corner and not is_same:
            return None
        value = source
    if value not in step.ledger.weights:
        return None
    matrix = np.asarray(step.ledger.weights[value])
    rows, columns = np.triu_indices(matrix.shape[-2], 1, matrix.shape[-1])
    return of_array(matrix[..., rows, columns])


@rules.on("select.int select_copy.int")
def _select(step: Step) -> Facts:
    source = step.args["self"]
    (dim,) = step.dims(source, step.args["dim"])
    facts = _range(step, step.facts(source), dim, step.args["index"], 1, 1)
    return facts.moved([old - (old > dim) for old in range(source.tensor.rank)])


@rules.on("cat concat concatenate")
def _cat(step: Step) -> Facts:
    (dim,) = step.dims(step.node.output, step.args["dim"])
    parts = [value for value in step.args["tensors"] if value.tensor.rank == len(step.shape)]
    return _joined(step, dim, [(step.facts(value), value.tensor.shape[dim]) for value in parts])


def _joined(step: Step, dim: int, parts: Sequence[tuple[Facts, Size]]) -> Facts:
    """Of parts, each with its size, end to end. The real part ends with that of the first that is padded."""
    parts = [part for part in parts if part[1] != 0] or parts
    first = next((index for index, (facts, _) in enumerate(parts) if facts.along(dim)), None)
    if first is None:
        return combined([facts for facts, _ in parts], any_of)
    own = parts[first][0]
    axis = own.along(dim)
    assert axis
    before = [facts for facts, _ in parts[:first]]
    after = [facts for facts, _ in parts[first + 1 :]]
    real = sum(size for _, size in parts[:first]) + axis.real
    # What follows may go on like the padding, as zeros do after zeros. Then it does not matter where it starts.
    tail = hull([own.padding([dim]), *(facts.held[REAL] for facts in after)])
    if axis.is_whole and (not after or tail.is_constant) and not any(facts.along(dim) for facts in after):
        real = step.shape[dim]
        step.risks_nan |= bool(after) and tail.nan
    new = axis.resized(step.shape[dim], real, step.node)
    padding = Facts.of(own.without([dim]).axes, lambda region: own.at(region | {axis.place}))
    late = combined([padding, *(facts.collapsed([dim]) for facts in after)], any_of)
    early = combined([own.without([dim]), *before, *([late] if after else [])], any_of)
    return combined([padded_places(new), late, early], choice)


@rules.on("constant_pad_nd")
def _pad(step: Step) -> Facts:
    source = step.args["self"]
    facts, fill = step.facts(source), step.facts(step.args["value"])
    for dim, before, after in _margins(step, step.args["pad"]):
        if facts.along(dim) is None:
            facts = combined([facts, fill], any_of)
            continue
        before, after = step.number(before), step.number(after)
        if not isinstance(before, int) or not isinstance(after, int):
            raise Unproven(READS_PADDING)
        kept = source.tensor.shape[dim] + min(before, 0) + min(after, 0)
        facts = _range(step, facts, dim, max(-before, 0), 1, kept)
        facts = _joined(step, dim, [(fill, max(before, 0)), (facts, kept), (fill, max(after, 0))])
    return facts


@rules.on(_REFLECTIONS, "pad replication_pad1d replication_pad2d replication_pad3d")
def _pad_with_edge(step: Step) -> Facts:
    facts = step.facts(step.args["self"])
    for dim, before, _ in _margins(step, step.args.get("pad", step.args.get("padding"))):
        if axis := facts.along(dim):
            before = step.number(before)
            if step.args.get("mode") == "circular":
                raise Unproven(_FROM_THE_END)
            step.require(0, before)
            # A reflection reads this far. A replication reads only the first element.
            reflects = step.args.get("mode") == "reflect" or is_one_of(step.node, _REFLECTIONS)
            step.require(before + 1 if reflects else 1, axis.real, cause=axis.cause)
            facts = facts.with_axis(axis.resized(step.shape[dim], before + axis.real, step.node))
    return facts.mapped(lambda _: ANYTHING)


def _margins(step: Step, pad: Sequence[Any]) -> list[tuple[int, Any, Any]]:
    """Each dim that grows or shrinks, with what it gains before and after."""
    pairs = enumerate(zip(pad[::2], pad[1::2]))
    return [(len(step.shape) - 1 - index, before, after) for index, (before, after) in pairs if before or after]


@rules.on("slice_scatter", sizes=("end",))
def _write_slice(step: Step) -> Facts:
    (dim,) = step.dims(step.node.output, step.args["dim"])
    base, part, size = step.facts(step.args["self"]), step.facts(step.args["src"]), step.args["src"].tensor.shape[dim]
    if size == step.shape[dim]:
        return part
    if part.along(dim) is None:
        return _written(step, dim, part, step.args["start"] or 0, (size - 1) * step.number(step.args["step"]) + 1)
    start = step.number(step.args["start"] or 0)
    if step.args["step"] != 1 or start + size != step.shape[dim]:
        raise Unproven("writes the padded places over others")
    return _joined(step, dim, [(_range(step, base, dim, 0, 1, start), start), (part, size)])


@rules.on("select_scatter")
def _write_one(step: Step) -> Facts:
    (dim,) = step.dims(step.node.output, step.args["dim"])
    part = step.facts(step.args["src"]).moved([old + (old >= dim) for old in range(len(step.shape) - 1)])
    return _written(step, dim, part, step.args["index"], 1)


def _written(step: Step, dim: int, part: Facts, start: Any, span: Size) -> Facts:
    """A part of a fixed size must land within the real part, and leaves the padding as it was."""
    base = step.facts(step.args["self"])
    if (axis := base.along(dim)) is None:
        return combined([base, part], any_of)
    _range(step, base, dim, start, 1, span)
    return combined([padded_places(axis), base, combined([base, part], any_of)], choice)
