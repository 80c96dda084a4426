"""Run a model on arrays from NumPy files."""

import argparse
from pathlib import Path

import numpy as np

from exjax._support.progress import waiting
from exjax.cli import arrays, common
from exjax.runtime.calling.structure import flatten, output_names
from exjax_ir.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "inputs", type=Path, nargs="*", help=".npz with arrays by input name or in order, or .npy files"
    )
    parser.add_argument("-o", "--output", type=Path, help="the .npz file to write; without it, results are printed")
    common.add_compile_arguments(parser)


def main(args: argparse.Namespace) -> None:
    sources = [path for path in (args.model, *args.inputs) if path.exists()]
    if args.output and args.output.exists() and any(map(args.output.samefile, sources)):
        raise InputError(f"{args.output} is one of the files to read; choose another output")
    program = common.load(args)
    run = common.compile(program, args)
    keywords = arrays.as_keywords(program, arrays.read_leaves(program, args.inputs))
    with waiting("Compiling and running"):
        leaves = flatten(program.call.result, run(**keywords))
    outputs = {name: np.asarray(leaf) for name, leaf in zip(output_names(program), leaves) if leaf is not None}
    if args.output:
        arrays.write_npz(args.output, outputs)
    rows = [
        (name, f"{array.dtype.name}{list(array.shape)}", *[_preview(array)] * (not args.output))
        for name, array in outputs.items()
    ]
    common.print_table(f"Wrote {args.output}" if args.output else "Outputs", rows)


def _preview(array: np.ndarray) -> str:
    return np.array2string(array.ravel(), max_line_width=1000, threshold=12, edgeitems=4)
