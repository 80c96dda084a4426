"""What is known of one tensor of the padded run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from exjax.runtime.sizes.proof.intervals import ONE, ZERO, Interval, hull
from exjax_ir.graph import Node
from exjax_ir.shape.sizes import Size, call, quotient

# An axis's dim and its `outer`.
Place = tuple[int, Size]
# The elements that lie past the real part along these axes, and within it along the others.
Region = frozenset[Place]
REAL: Region = frozenset()

READS_PADDING = "reads the padded places"
_MOST_AXES, _LONGEST_SIZE = 8, 2000


class Unproven(Exception):
    """`reason` completes "The op …". `node` is the op, if it is not the one in hand."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        self.reason, self.node = reason, node


@dataclass(frozen=True)
class Axis:
    """A padded axis, which has `size` elements in the unpadded run. The runs agree in the first `real` of them.

    Those are fewer once an op, the `cause`, has let padding in at the end, as a convolution does; a slice may yet drop
    the rest. Where a reshape has merged dims, `outer` counts the items that come before the axis within its dim.
    """

    dim: int
    size: Size
    real: Size
    outer: Size = 1
    cause: Node | None = field(default=None, compare=False)

    @property
    def place(self) -> Place:
        return self.dim, self.outer

    @property
    def is_whole(self) -> bool:
        return self.real == self.size

    def resized(self, size: Size, real: Size, node: Node) -> Axis:
        """As it comes out of `node`."""
        real = least(size, real)
        if len(str(real)) > _LONGEST_SIZE:
            raise Unproven(READS_PADDING, self.cause)
        return replace(self, size=size, real=real, cause=None if real == size else self.cause or node)


@dataclass(frozen=True)
class Facts:
    """`held` bounds the elements of each region."""

    axes: tuple[Axis, ...]
    held: Mapping[Region, Interval]

    @classmethod
    def of(cls, axes: Iterable[Axis], held: Callable[[Region], Interval] | Interval) -> Facts:
        axes = tuple(axes)
        if len(axes) > _MOST_AXES:
            raise Unproven(f"has over {_MOST_AXES} padded dims")
        regions = regions_of([axis.place for axis in axes])
        return cls(axes, {region: held(region) if callable(held) else held for region in regions})

    def at(self, region: Region) -> Interval:
        """The region may be one of a result to which the tensor is broadcast."""
        return self.held[region.intersection(axis.place for axis in self.axes)]

    def places(self, dims: Collection[int]) -> list[Place]:
        return [axis.place for axis in self.axes if axis.dim in dims]

    def across(self, places: Collection[Place], region: Region = REAL) -> Interval:
        """Of the region, extended over all of these axes."""
        return hull(self.at(region | more) for more in regions_of(places))

    def padding(self, dims: Collection[int]) -> Interval:
        """What an op meets past the real part when it goes along these dims from a real element."""
        return hull(self.held[region] for region in regions_of(self.places(dims)) if region)

    def along(self, dim: int) -> Axis | None:
        """For an op that counts positions along the dim, which must then start with its real part."""
        found = [axis for axis in self.axes if axis.dim == dim]
        if any(axis.outer != 1 for axis in found):
            raise Unproven("counts along a dim in which padding lies between the elements")
        return found[0] if found else None

    def with_axes(self, axes: Sequence[Axis]) -> Facts:
        """Each of these takes over from the axis at its index."""
        new = {old.place: axis.place for old, axis in zip(self.axes, axes, strict=True)}
        return Facts(tuple(axes), {frozenset(map(new.__getitem__, r)): held for r, held in self.held.items()})

    def with_axis(self, axis: Axis) -> Facts:
        """In the stead of the one at its place. If there is none, its real part and its padding hold the same."""
        return Facts.of([*(other for other in self.axes if other.place != axis.place), axis], self.at)

    def moved(self, dims: Mapping[int, int] | Sequence[int]) -> Facts:
        """`dims` has the new number of each dim."""
        return self.with_axes([replace(axis, dim=dims[axis.dim]) for axis in self.axes])

    def shifted(self, count: int) -> Facts:
        """With more dims in front, as broadcasting adds them."""
        return self.with_axes([replace(axis, dim=axis.dim + count) for axis in self.axes]) if count else self

    def without(self, dims: Collection[int]) -> Facts:
        """The real part along these dims."""
        return Facts.of((axis for axis in self.axes if axis.dim not in dims), self.at)

    def collapsed(self, dims: Collection[int]) -> Facts:
        """Without the axes of these dims, and with all that lay along them."""
        return Facts.of(self.without(dims).axes, lambda region: self.across(self.places(dims), region))

    def blurred(self, place: Place) -> Facts:
        """Once elements that were real along this axis may count as its padding."""
        return Facts.of(self.axes, lambda r: self.across([place], r - {place}) if place in r else self.held[r])

    def mapped(self, change: Callable[[Interval], Interval]) -> Facts:
        return Facts(self.axes, {region: change(held) for region, held in self.held.items()})

    def fitted(self, shape: Sequence[Size]) -> Facts:
        """An axis that starts its dim, and shares it with no other, comes to count all of the dim's elements."""

        def fit(axis: Axis) -> Axis:
            size = shape[axis.dim]
            if axis.size == size or axis.outer != 1 or len(self.places([axis.dim])) > 1:
                return axis
            # Without a quotient, the export has two spellings of one size.
            real = size if axis.is_whole else axis.real * (quotient([size], [axis.size]) or 1)
            return replace(axis, size=size, real=real)

        return Facts(tuple(map(fit, self.axes)), self.held)


def regions_of(places: Collection[Place]) -> list[Region]:
    return [frozenset(some) for count in range(len(places) + 1) for some in itertools.combinations(places, count)]


def combined(operands: Sequence[Facts], compute: Callable[..., Interval]) -> Facts:
    """Of a result whose elements follow from those at the same position in operands whose dims line up."""
    axes: dict[Place, Axis] = {}
    layouts: dict[int, Any] = {}
    for facts in operands:
        for axis in facts.axes:
            layout = {(other.outer, other.size) for other in facts.axes if other.dim == axis.dim}
            layout = layout if len(layout) > 1 or axis.outer != 1 else set()
            if layouts.setdefault(axis.dim, layout) != layout:
                raise Unproven("pairs up tensors that have their padding in different places")
            axes[axis.place] = _shorter(axes.get(axis.place, axis), axis)
    lined_up = []
    for facts in operands:
        for axis in facts.axes:
            if not axes[axis.place].is_whole and axis.real != axes[axis.place].real:
                facts = facts.blurred(axis.place)
        lined_up.append(facts)
    return Facts.of(axes.values(), lambda region: compute(*(facts.at(region) for facts in lined_up)))


def padded_places(axis: Axis) -> Facts:
    """Of a mask that is true past the axis's real part."""
    return Facts.of([axis], lambda region: ONE if region else ZERO)


def any_of(*intervals: Interval) -> Interval:
    """For `combined`, where each element is taken from one of the operands."""
    return hull(intervals)


def least(a: Size, b: Size) -> Size:
    is_first = call("<=", a, b)
    return call("min", a, b) if not isinstance(is_first, bool) else a if is_first else b


def _shorter(a: Axis, b: Axis) -> Axis:
    if a.is_whole or b.is_whole:
        return b if a.is_whole else a
    real = least(a.real, b.real)
    return b if real == b.real else replace(a, real=real)
