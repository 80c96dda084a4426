"""`public_api.txt` pins what the manual shows. A released name, parameter or flag stays."""

import argparse
import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from exjax import cli

ROOT = Path(__file__).parent.parent
MODULES = ["exjax", "exjax.ir", "exjax.kernels", "exjax.testing", "exjax.executorch", "exjax.flax"]
LINES = Path(__file__).with_name("public_api.txt").read_text().splitlines()
COMMANDS = [line for line in LINES if line.startswith("exjax ")]
# Each name, with its parameters in brackets if it has any.
NAMES = {name: line.removeprefix(name) for line in LINES if line not in COMMANDS for name in [line.partition("(")[0]]}


def signature(item, pinned):
    """A constructor may have further, optional parameters for exjax's own use."""
    shown = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(item).parameters.values()
        if not inspect.isclass(item) or p.default is p.empty or p.name in re.findall(r"\w+", pinned)
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def test_each_pinned_name_is_there_with_its_parameters():
    for name, pinned in NAMES.items():
        item = functools.reduce(getattr, name.split(".")[1:], importlib.import_module("exjax"))
        if pinned or inspect.isfunction(item):
            assert signature(item, pinned) == pinned, name


def test_each_exported_name_is_pinned():
    exported = {f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__}
    assert exported - NAMES.keys() == set()


def test_the_commands_are_as_pinned():
    found = []
    for name, command in cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        found.append(" ".join(["exjax", name, *("|".join(a.option_strings) or a.dest for a in parser._actions)]))
    assert found == COMMANDS


def test_the_manual_shows_each_pinned_name_and_flag():
    pages = [path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if path.stem not in ("architecture", "ops")]
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL)]
    shown = set(re.findall(r"--[\w-]+|\w+", " ".join(code)))
    pinned = {*(name.rpartition(".")[2] for name in NAMES), *re.findall(r"--[\w-]+", " ".join(COMMANDS))}
    assert pinned - shown == set()


def test_importing_loads_no_optional_library():
    code = "import sys, exjax, exjax.cli; print(*{'torch', 'flax', 'matplotlib', 'sympy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_bfloat16_is_known_before_jax_is_imported():
    code = "from exjax.frontends.transformers import loading; loading._type_name('bfloat16')"
    subprocess.run([sys.executable, "-c", code], check=True)
