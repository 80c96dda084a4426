"""Every failure that a user can cause, and warnings."""

import sys
import traceback
import warnings
from collections.abc import Iterable

# Ours, and those that call back into them.
_NOT_THE_USERS = ("exjax", "exjax_ir", "exjax_kernels", "contextlib", "functools", "flax", "jax", "torch")


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive a terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def some_of(items: Iterable[str], most: int = 8) -> str:
    """The first few, for a message."""
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def warn(message: str) -> None:
    """At the user's line that called exjax, however deep this is."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((n for n, name in enumerate(modules, 1) if name.partition(".")[0] not in _NOT_THE_USERS), 1)
    warnings.warn(printable(message), stacklevel=level)


class ExjaxError(Exception):
    """The base of all errors. A message says what is wrong, where, and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


class FormatError(ExjaxError):
    """A file is missing, damaged, too large or of another kind."""


class SpecViolationError(ExjaxError):
    """A graph breaks the rules of the IR."""


class UnsupportedError(ExjaxError):
    """A valid program needs something that exjax cannot do."""


class InputError(ExjaxError):
    """An argument does not fit the program or function that it was given to."""


class RegistryError(ExjaxError):
    """A kernel cannot be registered or found."""


class PassError(ExjaxError):
    """A pass failed on a valid program, which is a bug in exjax."""


class ExecutionError(ExjaxError):
    """A program failed on the values that it was given, as it would in PyTorch."""
