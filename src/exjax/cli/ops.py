"""List the ops that have a kernel, or say which of a model's ops do."""

import argparse
from collections import Counter
from pathlib import Path

import jax

import exjax
from exjax.cli import common
from exjax.lowering.target import Target
from exjax_ir.errors import InputError
from exjax_kernels.registry import default_registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", default="", help="a model's file, or text that the names must contain")


def main(args: argparse.Namespace) -> None:
    from exjax.passes.pipeline import CANONICAL, run_passes

    if Path(args.what).is_file() or args.what.endswith((".pt2", ".pte", ".exjax")):
        program = exjax.load(args.what)
        run_passes(program, Target(platform=jax.default_backend()), CANONICAL)
        counts = Counter(node.op for node in program.graph.walk())
        common.print_table("Every op is supported", [(count, op) for op, count in counts.most_common()])
        return
    names = sorted(name for name in default_registry.names() if args.what in name)
    if not names:
        raise InputError(f"no op's name contains {args.what!r}")
    print("\n".join(names))
