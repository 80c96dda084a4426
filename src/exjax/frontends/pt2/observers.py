"""A hook that reads a gradient's values cannot be traced. Its bytecode may still show that it changes nothing."""

import contextlib
import dis
import functools
import inspect
import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from types import CodeType, MethodType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_RETURN_NONE = ("print", "append", "debug", "info", "warning")


def only_looks(hook: Any) -> bool:
    """It returns no new gradient, spells no write to a tensor, and calls none of the user's own functions."""
    held = [*hook.args, *hook.keywords.values()] if isinstance(hook, functools.partial) else []
    function = hook.func if isinstance(hook, functools.partial) else hook
    if inspect.ismethod(function):
        held, function = [*held, function.__self__], function.__func__
    if not inspect.isfunction(function):
        return False
    code = function.__code__
    names = {name for inner in _codes(code) for name in inner.co_names}
    variables = {name: function.__globals__.get(name) for name in names} | _closure(function)
    objects = [*held, *variables.values(), *(function.__defaults__ or ())]
    if any(map(_is_users_code, _with_attributes(objects, {*names, "__call__"}))):
        return False
    dicts = {name for name, value in variables.items() if isinstance(value, dict)}
    return _returns_nothing_new(code) and not any(_may_write(inner, dicts) for inner in _codes(code))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _closure(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            variables[name] = cell.cell_contents
    return variables


def _with_attributes(objects: list[Any], names: set[str]) -> Iterator[Any]:
    """All that a chain of these attributes leads to, as in `self.clipper.clip`."""
    seen: dict[int, Any] = {}
    pending = list(objects)
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += [inspect.getattr_static(item, name, None) for name in names]


def _is_users_code(item: Any) -> bool:
    if isinstance(item, functools.partial):
        return _is_users_code(item.func)
    if isinstance(item, MethodType | staticmethod | classmethod):
        return _is_users_code(item.__func__)
    return inspect.isfunction(item) and not item.__code__.co_filename.startswith(_LIBRARIES)


def _may_write(code: CodeType, dicts: set[str]) -> bool:
    """As in `g.mul_(2)`, `g *= 2`, `g[0] = 0`, `g.data = h` and `out=g`. An entry of one of `dicts` may be set."""
    keywords = {item for constant in code.co_consts if isinstance(constant, tuple) for item in constant}
    if keywords & {"out", "inplace"} or any(name.endswith("_") and name[0] != "_" for name in code.co_names):
        return True
    steps = list(dis.get_instructions(code))
    for place, step in enumerate(steps):
        if step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            return True
        if step.opname == "STORE_ATTR" and step.argval in ("data", "grad"):
            return True
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE") and not _sets_an_entry(steps[:place], dicts):
            return True
    return False


def _sets_an_entry(before: Sequence[dis.Instruction], dicts: set[str]) -> bool:
    container, key = before[-2:]
    is_dict = container.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and container.argval in dicts
    return is_dict and key.opname in ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


def _returns_nothing_new(code: CodeType) -> bool:
    """Each `return` gives `None`, or the only argument as it came."""
    steps = list(dis.get_instructions(code))
    is_assigned = any("STORE_FAST" in step.opname and code.co_varnames[0] in step.argrepr for step in steps)
    harmless: set[tuple[str, Any]] = {("LOAD_CONST", None)}
    if code.co_argcount == 1 and not is_assigned:
        harmless.add(("LOAD_FAST", code.co_varnames[0]))
    for before, step in itertools.pairwise(steps):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        if step.opname == "RETURN_VALUE":
            is_one_call = code.co_name == "<lambda>" and before.opname.startswith("CALL")
            is_harmless = (before.opname, before.argval) in harmless or (is_one_call and _is_a_logging_call(steps))
            if step.is_jump_target or not is_harmless:
                return False
    return True


def _is_a_logging_call(steps: Sequence[dis.Instruction]) -> bool:
    """Whether an expression has no branch and starts as `print(` or `log.append(` does."""
    if any(step.is_jump_target for step in steps):
        return False
    first, *rest = (step for step in steps if step.opname.startswith("LOAD_"))
    callee = first
    for step in rest:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            break
        callee = step
    is_method = callee is not first and first.argval not in ("np", "numpy", "jnp")
    return callee.argval == "print" or (is_method and callee.argval in _RETURN_NONE)
