"""What a hook stores in Python's objects while it is traced: tensors without values, which must be taken out again."""

import contextlib
import functools
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

# The objects nearest to the hook are looked at first.
_MAX_OBJECTS = 2000
_ABSENT: Any = object()
# Where a hook may store something: the id of a container, with the name of an entry if it is a dict.
Place = tuple[int, Hashable]


class Changes(NamedTuple):
    """What was only added to a list or a set is a log, and no state."""

    places: set[Place]
    has_state: bool


class Snapshot:
    """The variables, attributes and containers that some functions can reach."""

    def __init__(self, *roots: Any) -> None:
        self._undos: list[Callable[[], Changes]] = []
        _walk(roots, self._visit)

    def restore(self) -> Changes:
        changes = [undo() for undo in self._undos]
        return Changes({place for each in changes for place in each.places}, any(each.has_state for each in changes))

    def _visit(self, item: Any) -> Iterable[Any]:
        match item:
            case torch.Tensor() | type() | types.ModuleType() | logging.Logger() | torch.fx.Tracer():
                return ()
            case types.FunctionType() if item.__globals__.get("__name__", "").startswith("torch."):
                return ()  # which lead to the state of the export itself
            case types.FunctionType():
                before = {name: item.__globals__.get(name, _ABSENT) for name in _names_in(item.__code__)}
                self._undos.append(functools.partial(_restore_entries, item.__globals__, before))
                return *(item.__closure__ or ()), *before.values(), item.__defaults__, item.__kwdefaults__
            case types.CellType():
                with contextlib.suppress(ValueError):  # it is empty
                    self._undos.append(functools.partial(_restore_cell, item, item.cell_contents))
                    return (item.cell_contents,)
                return ()
            case types.MethodType() | types.BuiltinMethodType():
                return item.__self__, getattr(item, "__func__", None)
            case functools.partial():
                return item.func, item.args, item.keywords
            case dict():
                self._undos.append(functools.partial(_restore_dict, item, dict(item)))
                return item.values()
            case list() | deque() | set():
                self._undos.append(functools.partial(_restore_items, item, list(item)))
                return item
            case tuple():
                return item
        return getattr(item, "__dict__", None), type(item).__call__


def can_read(hook: Any, places: Collection[Place]) -> bool:
    """Whether the names in a hook's code lead to one of the places."""
    names: set[str] = set()
    containers: set[int] = set()
    entries: set[Place] = set()

    def named_in(namespace: dict[str, Any]) -> list[Any]:
        entries.update((id(namespace), name) for name in names)
        return [namespace[name] for name in names if name in namespace]

    def visit(item: Any) -> Iterable[Any]:
        match item:
            case torch.Tensor() | type() | types.ModuleType() | logging.Logger():
                return ()
            case types.FunctionType():
                names.update(_names_in(item.__code__))
                return *(item.__closure__ or ()), *named_in(item.__globals__), *(item.__defaults__ or ())
            case types.MethodType():
                return item.__func__, item.__self__
            case functools.partial():
                return item.func, *item.args, *item.keywords.values()
            case types.CellType():
                containers.add(id(item))
                with contextlib.suppress(ValueError):  # it is empty
                    return (item.cell_contents,)
                return ()
            case dict() | list() | deque() | set():
                containers.add(id(item))
                return item.values() if isinstance(item, dict) else item
        return named_in(getattr(item, "__dict__", {}))

    _walk([hook], visit)
    return any(place[0] in containers or place in entries for place in places)


def _walk(roots: Iterable[Any], visit: Callable[[Any], Iterable[Any]]) -> None:
    seen: dict[int, Any] = {}
    pending = deque(roots)
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.popleft()
        if id(item) not in seen:
            seen[id(item)] = item
            pending += itertools.islice(visit(item), max(_MAX_OBJECTS - len(pending), 0))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _restore_cell(cell: types.CellType, before: Any) -> Changes:
    is_changed, cell.cell_contents = cell.cell_contents is not before, before
    return Changes({(id(cell), None)} if is_changed else set(), is_changed)


def _restore_dict(entries: dict[Any, Any], before: dict[Any, Any]) -> Changes:
    return _restore_entries(entries, dict.fromkeys(entries, _ABSENT) | before)


def _restore_entries(entries: dict[Any, Any], before: dict[Any, Any]) -> Changes:
    changed = {key: value for key, value in before.items() if entries.get(key, _ABSENT) is not value}
    for key, value in changed.items():
        if value is _ABSENT:
            del entries[key]
        else:
            entries[key] = value
    return Changes({(id(entries), key) for key in changed}, bool(changed))


def _restore_items(items: Any, before: list[Any]) -> Changes:
    has_all = len(items) >= len(before) and (isinstance(items, set) or all(a is b for a, b in zip(items, before)))
    if has_all and len(items) == len(before):
        return Changes(set(), False)
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(before)
    return Changes({(id(items), None)}, not has_all)
