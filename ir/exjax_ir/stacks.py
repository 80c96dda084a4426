"""The names of stacked weights. `layers.1:4.weight` holds those of the layers 1, 2 and 3, as Python's slices read."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from exjax_ir.arrays import to_numpy
from exjax_ir.errors import InputError

NUMBER = re.compile(r"([0-9]+)")
_SLICE = re.compile(r"([0-9]{1,9}):([0-9]{1,9})(?::([1-9][0-9]{0,8}))?")


def as_range(numbers: Sequence[int]) -> range | None:
    """The numbers as a range, if they rise in equal steps."""
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    span = range(numbers[0], numbers[-1] + 1, max(step, 1))
    return span if len(span) == len(numbers) and list(span) == list(numbers) else None


def slice_name(span: range | slice) -> str:
    return f"{span.start}:{span.stop}" + (f":{span.step}" if span.step not in (1, None) else "")


def stack_name(names: Sequence[str]) -> str | None:
    """The name for a stack of these weights, if their names differ in one number alone, which rises in equal steps."""
    parts = [NUMBER.split(name) for name in names]
    places = [place for place, texts in enumerate(zip(*parts)) if len(set(texts)) > 1]
    if len(places) != 1 or places[0] % 2 == 0 or not (span := as_range([int(p[places[0]]) for p in parts])):
        return None
    name = "".join([*parts[0][: places[0]], slice_name(span), *parts[0][places[0] + 1 :]])
    return name if list(members(name)) == list(names) else None


def members(name: str) -> Iterator[str]:
    """The names of the weights in a stack. Any other name has none."""
    if found := _SLICE.search(name):
        for number in range(*map(int, found.groups("1"))):
            yield f"{name[: found.start()]}{number}{name[found.end() :]}"


def unstacked(weights: Mapping[str, Any], known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The weights by name, with each stack of `known` weights taken apart."""
    for name, weight in weights.items():
        if name in known or not isinstance(name, str) or next(members(name), None) not in known:
            yield name, weight
            continue
        if stray := next((member for member in members(name) if member not in known), None):
            raise InputError(f"the stack `{name}` would hold `{stray}`, but there is no such weight")
        if twice := next((member for member in members(name) if member in weights), None):
            raise InputError(f"`{twice}` is given twice: on its own, and in the stack `{name}`")
        names, array = list(members(name)), to_numpy(weight)
        if array.shape[:1] != (len(names),):
            raise InputError(f"`{name}` is a stack of {len(names)} weights, but its shape is {array.shape}")
        yield from zip(names, array)
