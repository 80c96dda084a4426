"""The part of a source file's path that may be shown to others: no user's name, and no folder outside the project."""

import re
import sys

_INSTALLED = ("site-packages", "dist-packages")
_HOMES = ("home", "Users")
_DEEPEST_MODULE = 16


def short_path(path: str) -> str:
    """The path within its package or project, or else the file's name alone. A short path stays as it is.

    The path may come from a file that was written on another system, so nothing is looked up on the disk.
    """
    parts = re.split(r"[\\/]", path)
    if installed := [index for index, part in enumerate(parts[:-1]) if part in _INSTALLED]:
        parts = parts[installed[-1] + 1 :]
    if any(map(_leads_outside, parts[:-1])):
        parts = _within_project(path, parts)
    return "/".join(parts)


def _leads_outside(folder: str) -> bool:
    """As the start of `/a`, `../a`, `~/a`, `C:\\a`, `file:/a` and torch's `<generated> from /a` does."""
    return folder in ("", "..") or folder.startswith(("~", "<")) or ":" in folder


def _within_project(path: str, parts: list[str]) -> list[str]:
    """The name of the module that was imported from this file tells where its project begins."""
    for start in range(max(len(parts) - _DEEPEST_MODULE, 1), len(parts) - 1):
        name = ".".join(parts[start:]).removesuffix(".py").removesuffix(".__init__")
        is_in_a_home = parts[start] in _HOMES or parts[start - 1] in _HOMES
        if not is_in_a_home and getattr(sys.modules.get(name), "__file__", None) == path:
            return parts[start:]
    return parts[-1:]
