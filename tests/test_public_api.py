"""The public surface. A released name, parameter or flag stays, so `public_api.txt` only ever gains."""

import argparse
import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from exjax import cli

MODULES = ["exjax", "exjax.ir", "exjax.kernels", "exjax.testing", "exjax.executorch", "exjax.flax"]


def parameters(fn):
    plain = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(fn).parameters.values()
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def surface():
    seen = set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (parameters(item) if inspect.isfunction(item) else "")
            if isinstance(item, enum.EnumType):
                yield from (f"{path}.{member.name}" for member in item)
            elif inspect.isclass(item) and item not in seen:
                seen.add(item)
                for member, value in inspect.getmembers(item):
                    fn = getattr(value, "fget", value)
                    if (
                        inspect.isfunction(fn)
                        and fn.__module__.startswith("exjax")
                        and (member[0] != "_" or member == "__init__")
                    ):
                        yield f"{path}.{member}{parameters(fn) if fn is value else ''}"
    for name, command in cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"exjax {name} {' '.join('|'.join(action.option_strings) or action.dest for action in parser._actions)}"


def test_the_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_importing_loads_no_optional_library():
    code = "import sys, exjax, exjax.cli; print(*{'torch', 'flax', 'matplotlib', 'sympy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
