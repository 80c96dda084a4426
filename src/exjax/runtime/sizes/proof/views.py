"""Rules for ops that make a tensor, or give its elements another shape."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from exjax.runtime.sizes.proof.facts import READS_PADDING, REAL, Axis, Facts, Unproven, combined
from exjax.runtime.sizes.proof.intervals import ANYTHING, EITHER, ONE, ZERO, Interval
from exjax.runtime.sizes.proof.step import Rules, Step, by_op, entry_for
from exjax_ir.graph import stated
from exjax_ir.shape.sizes import Size, call, quotient, symbols_of
from exjax_ir.traits import Trait
from exjax_kernels.xla.shape.views import permutation

rules = Rules()

_SIZES = ("size", "sizes", "shape")
_FILLS = by_op({"zeros zeros_like new_zeros": ZERO, "ones ones_like new_ones": ONE})


@rules.on(Trait.FILLS, "scalar_tensor", sizes=_SIZES)
def _fill(step: Step) -> Facts:
    given = [step.facts(step.args[name]).held[REAL] for name in ("fill_value", "value", "s") if name in step.args]
    return step.ledger.filled(step.node.output, given[0] if given else entry_for(step.node, _FILLS) or ANYTHING)


@rules.on(Trait.COUNTS, sizes=("end",))
def _count(step: Step) -> Facts:
    start, stride = stated(step.args.get("start", 0)), stated(step.args.get("step", 1))
    facts = step.ledger.filled(step.node.output, ANYTHING)
    if start is None or isinstance(start, float) or not isinstance(stride, int) or stride < 1:
        return facts
    end = start + step.shape[0] * stride
    return Facts.of(facts.axes, lambda region: Interval(end) if region else Interval(start, end - stride))


@rules.on("eye", sizes=("n", "m"))
def _identity(step: Step) -> Facts:
    return step.ledger.filled(step.node.output, EITHER)


@rules.on("alias alias_copy clone contiguous lift_fresh_copy detach detach_copy _to_copy to type_as exjax::reorder")
def _same(step: Step) -> Facts:
    return step.facts(step.args["self"])


@rules.on("view_as_complex view_as_real")
def _complex(step: Step) -> Facts:
    return step.facts(step.args["self"]).mapped(lambda _: ANYTHING)


@rules.on(Trait.PERMUTE, "swapaxes swapdims")
def _permute(step: Step) -> Facts:
    return step.facts(step.args["self"]).moved({old: new for new, old in enumerate(permutation(step.node))})


@rules.on("movedim moveaxis")
def _move(step: Step) -> Facts:
    source = step.args["self"]
    moved = dict(zip(step.dims(source, step.args["source"]), step.dims(source, step.args["destination"])))
    free = (dim for dim in range(len(step.shape)) if dim not in moved.values())
    return step.facts(source).moved([moved[dim] if dim in moved else next(free) for dim in range(len(step.shape))])


@rules.on(Trait.EXPAND, Trait.TILES, "tile", sizes=(*_SIZES, "repeats", "dims"))
def _expand(step: Step) -> Facts:
    source = step.args["self"]
    facts, added = step.broadcast(source, len(step.shape)), len(step.shape) - source.tensor.rank
    repeats = step.args.get("repeats", step.args.get("dims", ()))
    repeats = (1,) * (len(step.shape) - len(repeats)) + repeats
    if any(repeats[axis.dim] != 1 for axis in facts.axes):
        raise Unproven("repeats the padded places")
    for dim in step.ledger.padded_dims(step.node.output):
        if dim < added or not facts.places([dim]):
            facts = facts.with_axis(Axis(dim, step.shape[dim], step.shape[dim]))
    return facts


@rules.on("broadcast_tensors")
def _broadcast(step: Step) -> list[Facts]:
    operands = [step.broadcast(value, len(step.shape)) for value in step.args["tensors"]]
    return [combined([facts, *operands], lambda own, *_: own) for facts in operands]


@rules.on(Trait.RESHAPE, "view_as reshape_as ravel", sizes=_SIZES)
def _reshape(step: Step) -> Facts:
    source = step.args["self"]
    facts, padded = step.facts(source), step.ledger.padded
    axes, blurred = [], []
    for axis in facts.axes:
        dim, outer, size, group = _find(source.tensor.shape, step.shape, axis.place, axis.size, padded)
        real = size if axis.is_whole else call("//", axis.real, group)
        axes.append(replace(axis, dim=dim, outer=outer, size=size, real=real))
        if group != 1 and not axis.is_whole:
            blurred.append(axes[-1].place)
    return functools.reduce(Facts.blurred, blurred, facts.with_axes(axes))


@functools.lru_cache(maxsize=1024)
def _find(
    source: tuple[Size, ...], result: tuple[Size, ...], place: tuple[int, Size], size: Size, padded: frozenset[str]
) -> tuple[int, Size, Size, Size]:
    """The dim, `outer` and size of an axis in the result, and how many of its elements each of the new ones holds."""
    own, outer = place
    before = [*source[:own], outer]
    after: list[Any] = [quotient([source[own]], [outer, size]), *source[own + 1 :]]
    for dim in range(len(result)) if after[0] else ():
        new_outer = quotient(before, result[:dim])
        if new_outer is None or padded.isdisjoint(symbols_of(result[dim])):
            continue
        if quotient(after, result[dim + 1 :]):
            return dim, new_outer, size, 1
        group, groups = quotient(result[dim + 1 :], after), quotient([result[dim]], [new_outer])
        if group and groups and padded.isdisjoint(symbols_of(group)):
            return dim, new_outer, groups, group
    raise Unproven("spreads a padded dim over several")


@rules.on("repeat_interleave.self_int pixel_shuffle", sizes=("output_size",))
@rules.on("upsample_nearest1d upsample_nearest2d upsample_nearest3d", sizes=("output_size",))
def _stretch(step: Step) -> Facts:
    """Along a padded dim, each element gives a fixed number of neighbours."""
    source = step.node.tensors[0]
    facts = step.facts(source)
    if source.tensor.rank != len(step.shape):
        raise Unproven(READS_PADDING)
    for dim in step.ledger.padded_dims(source):
        if (size := source.tensor.shape[dim]) != step.shape[dim] and (axis := facts.along(dim)):
            if not isinstance(times := quotient([step.shape[dim]], [size]), int):
                raise Unproven("scales a padded dim by a factor that is not whole")
            facts = facts.with_axis(replace(axis, size=step.shape[dim], real=axis.real * times))
    return facts
