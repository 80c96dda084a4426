"""Rules for ops that pick or replace elements by their indices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exjax.runtime.sizes.proof.facts import READS_PADDING, REAL, Facts, Place, Region, Unproven, combined
from exjax.runtime.sizes.proof.intervals import ANYTHING, ONE, ZERO, Interval, at_most, choice, exactly, of_array
from exjax.runtime.sizes.proof.step import Demand, Rules, Step, real_extents
from exjax_ir.graph import Value
from exjax_ir.shape.sizes import Size
from exjax_ir.traits import Trait

rules = Rules()


@rules.on(Trait.LOOKS_UP)
def _look_up(step: Step) -> Facts:
    table, indices = step.args["weight"], step.args["indices"]
    if step.facts(table).axes:
        return _picked(step, table, {0: (indices, step.facts(indices))}, {1: indices.tensor.rank})
    stored = step.ledger.weights.get(table)

    def row(index: Interval) -> Interval:
        """The row for padding is often all zeros."""
        if not index.is_constant:
            return ANYTHING
        step.require(0, index.low, f"has no row {index.low}")
        step.require(index.low + 1, table.tensor.shape[0], f"has no row {index.low}")
        return ANYTHING if stored is None else of_array(np.asarray(stored)[index.low])

    return step.facts(indices).mapped(row)


@rules.on("gather take_along_dim")
def _gather(step: Step) -> Facts:
    source, index = step.node.tensors
    if step.args["dim"] is None:
        raise Unproven(READS_PADDING)
    (dim,) = step.dims(source, step.args["dim"]) or [0]
    others = [other for other in range(source.tensor.rank) if other != dim]
    if any(source.tensor.shape[axis.dim] != step.shape[axis.dim] for axis in step.facts(source).without([dim]).axes):
        raise Unproven("takes a part of a padded dim")
    return _picked(step, source, {dim: (index, step.facts(index))}, dict(zip(others, others)))


@rules.on("index_select")
def _index_select(step: Step) -> Facts:
    source, index = step.node.tensors
    (dim,) = step.dims(source, step.args["dim"]) or [0]
    others = {other: other for other in range(source.tensor.rank) if other != dim}
    return _picked(step, source, {dim: (index, step.facts(index).shifted(dim))}, others)


@rules.on(Trait.INDEXES)
def _index(step: Step) -> Facts:
    source = step.args["self"]
    indices = {dim: index for dim, index in enumerate(step.args["indices"]) if index is not None}
    if any(map(_is_mask, indices.values())):
        return _by_mask(step, source, indices)
    others = [dim for dim in range(source.tensor.rank) if dim not in indices]
    # The indices' dims stand where they did if they are neighbours, and otherwise come first.
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    count = len(step.shape) - len(others)
    lined_up = {dim: (index, step.broadcast(index, start + count)) for dim, index in indices.items()}
    return _picked(step, source, lined_up, {dim: at + count * (at >= start) for at, dim in enumerate(others)})


def _is_mask(index: Value) -> bool:
    return index.tensor.dtype in (np.bool_, np.uint8)


def _by_mask(step: Step, source: Value, indices: Mapping[int, Value]) -> Facts:
    """`x[mask]` is right if the mask leaves out the padding."""
    (dim, mask), *others = indices.items()
    dims = range(dim, dim + mask.tensor.rank)
    facts = combined([step.facts(source), step.facts(mask).shifted(dim)], lambda _, taken: taken)
    if others or (facts.places(dims) and facts.padding(dims) != ZERO) or facts.without(dims).axes:
        raise Unproven(READS_PADDING)
    step.require_whole(facts, dims)
    return Facts.of((), ANYTHING)


def _picked(step: Step, source: Value, indices: Mapping[int, tuple[Value, Facts]], others: Mapping[int, int]) -> Facts:
    """`indices` has the index for some dims of the source, with facts in the result's dims. `others` maps the rest."""
    facts = step.facts(source)
    for dim, (index, _) in indices.items():
        if axis := facts.along(dim):
            _require_real(step, index, axis.real - 1)
    kept = facts.without(indices).moved(others)
    frame = combined([kept, *(lined_up for _, lined_up in indices.values())], lambda *_: ANYTHING)

    def held(region: Region) -> Interval:
        sure: set[Place] = set()
        unsure: list[Place] = []
        for axis in facts.axes:
            if axis.dim in indices:
                index = combined([frame, indices[axis.dim][1]], lambda _, index: index).held[region]
                is_real = at_most(ZERO, index) == ONE == at_most(index, exactly(axis.real - 1)) or region == REAL
                is_padding = at_most(exactly(axis.real), index) == ONE
            else:
                is_real = (place := (others[axis.dim], axis.outer)) not in region
                is_padding = not is_real and replace(axis, dim=place[0]) in frame.axes
            if is_padding and not is_real:
                sure.add(axis.place)
            elif not is_real:
                unsure.append(axis.place)
        return facts.across(unsure, frozenset(sure))

    return Facts.of(frame.axes, held)


def _require_real(step: Step, index: Value, last: Size) -> None:
    """A negative index would count from the end of the padding."""
    facts = step.facts(index)
    from_start, within = at_most(ZERO, facts.held[REAL]), at_most(facts.held[REAL], exactly(last))
    if ZERO in (from_start, within):
        raise Unproven(READS_PADDING)
    if not from_start == within == ONE:
        step.ledger.demand(Demand(index, real_extents(index, facts), last))


@rules.on("index_put")
def _write_by_mask(step: Step) -> Facts:
    """`x[mask] = number`."""
    indices = [(dim, index) for dim, index in enumerate(step.args["indices"]) if index is not None]
    (dim, mask), values = indices[0], step.args["values"]
    if len(indices) > 1 or not _is_mask(mask) or step.args["accumulate"] or values.tensor.rank:
        raise Unproven("writes by index into a padded tensor")
    return combined([step.facts(mask).shifted(dim), step.facts(values), step.facts(step.args["self"])], choice)
