"""Undoing what a hook stores in Python's objects while it is traced, which would be tensors without values."""

import contextlib
import functools
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

# The objects nearest to the hook are looked at first.
_MAX_OBJECTS = 2000
_ABSENT: Any = object()


class Snapshot:
    """The variables, attributes and containers that some functions can reach."""

    def __init__(self, *roots: Any) -> None:
        self._undos: list[Callable[[], bool]] = []
        seen: dict[int, Any] = {}
        pending = deque(roots)
        while pending and len(seen) < _MAX_OBJECTS:
            item = pending.popleft()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += itertools.islice(self._visit(item), max(_MAX_OBJECTS - len(pending), 0))

    def restore(self) -> bool:
        """Whether there was state to undo. What was only added to a list or a set is a log, and no state."""
        had_state = [undo() for undo in self._undos]
        return any(had_state)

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


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _restore_cell(cell: types.CellType, before: Any) -> bool:
    is_changed, cell.cell_contents = cell.cell_contents is not before, before
    return is_changed


def _restore_dict(entries: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return _restore_entries(entries, dict.fromkeys(entries, _ABSENT) | before)


def _restore_entries(entries: dict[Any, Any], before: dict[Any, Any]) -> bool:
    changed = {key: value for key, value in before.items() if entries.get(key, _ABSENT) is not value}
    for key, value in changed.items():
        if value is _ABSENT:
            del entries[key]
        else:
            entries[key] = value
    return bool(changed)


def _restore_items(items: Any, before: list[Any]) -> bool:
    has_all = len(items) >= len(before) and (isinstance(items, set) or all(a is b for a, b in zip(items, before)))
    if not has_all or len(items) != len(before):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(before)
    return not has_all
