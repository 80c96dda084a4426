"""The `exjax` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from exjax.cli import bench, cache, convert, generate, inspect, ops, run
from exjax_ir.errors import ExjaxError, printable

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module for module in (run, generate, inspect, convert, bench, ops, cache)
}


def _version() -> str:
    return next((found.version for found in metadata.distributions(name="exjax")), "from a checkout")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("exjax", description="Run programs exported from PyTorch on JAX.")
    parser.add_argument("--version", action="version", version=f"exjax {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command].main(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ExjaxError, OSError, MemoryError) as error:
        print(f"exjax: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
