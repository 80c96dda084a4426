"""Rules for ops that gather up a dim. Along a padded one, the padding must hold what makes no difference to them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from exjax.runtime.sizes.proof.facts import READS_PADDING, REAL, Facts, Unproven, combined
from exjax.runtime.sizes.proof.intervals import ANYTHING, ONE, ZERO, Interval, exactly, truth
from exjax.runtime.sizes.proof.masks import hidden
from exjax.runtime.sizes.proof.step import Demand, Rules, Step, by_op, entry_for, real_extents
from exjax_ir.graph import Value

rules = Rules()


def summed(step: Step, facts: Facts, dims: Collection[int], neutral: Interval = ZERO) -> Facts:
    """Without these dims, though the others keep their numbers."""
    if facts.places(dims):
        step.require_whole(facts, dims)
        padding = facts.padding(dims)
        if not padding.is_only(neutral.low):
            raise Unproven(f"reads the padded places, which are not known to hold {neutral.low}")
        step.risks_nan |= padding.nan

    return facts.collapsed(dims).mapped(lambda terms: terms if terms.is_only(neutral.low) else ANYTHING)


def _reduced_dims(step: Step) -> tuple[Value, list[int]]:
    source = step.node.tensors[0]
    return source, step.dims(source, step.args.get("dim"))


def _closed_up(step: Step, facts: Facts, dims: Collection[int]) -> Facts:
    """With the numbers that the remaining dims have in the result."""
    rank = step.node.tensors[0].tensor.rank
    return facts if len(step.shape) == rank else facts.moved([d - sum(gone < d for gone in dims) for d in range(rank)])


_NEUTRAL = by_op({"sum count_nonzero any": ZERO, "prod all": ONE})


@rules.on("sum count_nonzero prod")
def _sum_or_product(step: Step) -> Facts:
    source, dims = _reduced_dims(step)
    return _closed_up(step, summed(step, step.facts(source), dims, entry_for(step.node, _NEUTRAL)), dims)


@rules.on("any all")
def _any_or_all(step: Step) -> Facts:
    source, dims = _reduced_dims(step)
    # To these ops an empty list means no dim.
    dims = [] if step.args.get("dim") == () else dims
    facts = step.facts(source).mapped(truth)
    summed(step, facts, dims, entry_for(step.node, _NEUTRAL))
    return _closed_up(step, facts.collapsed(dims), dims)


@rules.on("linalg_vector_norm norm")
def _norm(step: Step) -> Facts:
    source, dims = _reduced_dims(step)
    order = step.args.get("ord", step.args.get("p"))
    if not isinstance(order, int | float | None) or (order or 0) < 0:
        step.require_unpadded(step.facts(source), dims)
    return _closed_up(step, summed(step, step.facts(source), dims), dims)


@rules.on("mean")
def _mean(step: Step) -> Facts:
    source, dims = _reduced_dims(step)
    if step.facts(source).places(dims):
        raise Unproven("counts the padded places")
    return _closed_up(step, summed(step, step.facts(source), dims), dims)


_SIGNS = by_op({"amax argmax max.dim max.default": 1, "amin argmin min.dim min.default": -1})
_POSITIONS = by_op({"argmax argmin": 0, "max.dim min.dim": 1})


@rules.on("amax argmax max.dim max.default amin argmin min.dim min.default")
def _extreme(step: Step) -> list[Facts]:
    source, dims = _reduced_dims(step)
    facts, sign, position = step.facts(source), entry_for(step.node, _SIGNS), entry_for(step.node, _POSITIONS)
    if facts.places(dims):
        if position is not None and (len(dims) > 1 or not facts.along(dims[0])):
            raise Unproven("counts the padded places")
        step.require_whole(facts, dims)
        real, padding = ((held if sign > 0 else -held).numeric for held in (facts.held[REAL], facts.padding(dims)))
        # Of equal elements the first wins, which is a real one.
        if padding.high > real.low:
            if sign > 0 and source.tensor.dtype.kind == "i" and padding.high <= 0:
                # Ids and positions are not negative, but only a run can show that.
                step.ledger.demand(Demand(source, real_extents(source, facts), np.iinfo(source.tensor.dtype).max))
            else:
                facts = hidden(step, source, dims, -sign * math.inf)
        step.risks_nan |= facts.padding(dims).nan
    results = [_closed_up(step, facts.collapsed(dims), dims)] * len(step.node.outputs)
    if position is not None:
        last = math.prod(source.tensor.shape[dim] for dim in dims) - 1
        results[position] = Facts.of(results[0].axes, lambda region: Interval(0) if region else Interval(0, last))
    return results


@rules.on("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _global_maximum(step: Step) -> list[Facts | Unproven]:
    """A padded dim must be pooled to one element, since other windows follow from its size."""
    source = step.args["self"]
    dims = range(source.tensor.rank - len(step.args["output_size"]), source.tensor.rank)
    step.require_unpadded(step.facts(source), [dim for dim in dims if step.shape[dim] != 1])
    values = Facts.of(hidden(step, source, dims).without(dims).axes, ANYTHING)
    return [values, Unproven("counts the padded places") if step.facts(source).places(dims) else values]


@rules.on("topk")
def _top(step: Step) -> list[Facts]:
    """Of equal elements the first is taken, so padding that is hidden comes after all the real ones."""
    source, dims = _reduced_dims(step)
    for dim in dims:
        if axis := step.facts(source).along(dim):
            step.require(step.number(step.args["k"]), axis.real)
    facts = hidden(step, source, dims, -math.inf if step.args["largest"] else math.inf)
    return [Facts.of(facts.without(dims).axes, ANYTHING)] * len(step.node.outputs)


@rules.on("softmax _softmax _safe_softmax")
def _softmax(step: Step) -> Facts:
    return _normalized(step, padding=ZERO, others=Interval(0, 1))


@rules.on("log_softmax _log_softmax")
def _log_softmax(step: Step) -> Facts:
    return _normalized(step, padding=exactly(-math.inf), others=Interval(high=0))


def _normalized(step: Step, padding: Interval, others: Interval) -> Facts:
    source, dims = _reduced_dims(step)
    facts = hidden(step, source, dims)
    places = set(facts.places(dims))
    return Facts.of(facts.axes, lambda region: replace(padding if region and region <= places else others, nan=True))


@rules.on("logsumexp")
def _logsumexp(step: Step) -> Facts:
    source, dims = _reduced_dims(step)
    return _closed_up(step, Facts.of(hidden(step, source, dims).without(dims).axes, ANYTHING), dims)


@rules.on("cumsum cumprod cummax cummin logcumsumexp")
def _scan(step: Step) -> list[Facts]:
    """Each element follows from those before it."""
    source, dims = _reduced_dims(step)
    for dim in dims:
        step.facts(source).along(dim)
    return [Facts.of(step.facts(source).axes, ANYTHING)] * len(step.node.outputs)


@rules.on("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
def _loss(step: Step) -> list[Facts]:
    """A mean or a sum is right if the labels are padded with `ignore_index`."""
    scores, target = step.args["self"], step.args["target"]
    classes = min(scores.tensor.rank - 1, 1)
    step.require_unpadded(step.facts(scores), [classes])
    if target.tensor.is_floating:
        raise Unproven(READS_PADDING)
    by_label = step.facts(scores).moved([dim - (dim > classes) for dim in range(scores.tensor.rank)])
    is_ignored = exactly(step.args["ignore_index"])
    losses = combined([by_label, step.facts(target)], lambda _, label: ZERO if label == is_ignored else ANYTHING)
    if step.args["reduction"]:
        losses = summed(step, losses, range(target.tensor.rank)).mapped(lambda _: ANYTHING)
    return [losses, Facts.of((), ANYTHING)][: len(step.node.outputs)]
