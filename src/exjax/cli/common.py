"""The arguments and the output that several commands share."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import exjax
from exjax._support.progress import waiting
from exjax_ir.errors import printable


def add_model_arguments(parser: argparse.ArgumentParser, or_else: str = "") -> None:
    parser.add_argument("model", type=Path, help=f"a .pt2, .pte or .exjax file{or_else}")
    parser.add_argument("--method", help="which method of a .pte to take")
    parser.add_argument("--data", type=Path, help="the .ptd file that holds the weights of a .pte")


def add_compile_arguments(parser: argparse.ArgumentParser, tune: bool = True) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; by default JAX's own choice")
    parser.add_argument("--precision", default="highest", help="highest (the default), tf32 or bfloat16")
    if tune:
        parser.add_argument("--tune", action="store_true", help="time the candidate kernels, and keep the fastest")
    add_native_argument(parser)
    parser.add_argument("--no-cache", action="store_true", help="neither use nor keep the compiled model")


def add_native_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-native", action="store_true", help="leave every op to XLA, without exjax's CPU kernels")


def load(args: argparse.Namespace) -> exjax.Program:
    with waiting("Reading"):
        return exjax.load(args.model, method=args.method, data=args.data)


def compile_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that `compile` and `Generator` share."""
    return {
        "device": args.device,
        "precision": args.precision,
        "native": not args.no_native,
        "cache": not args.no_cache,
    }


def compile(program: exjax.Program, args: argparse.Namespace) -> exjax.CompiledProgram:
    return exjax.compile(program, tune=args.tune, **compile_options(args))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    print(title)
    for row in cells or [["none"]]:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths or [0])).rstrip())
    print()
