"""Time a model: to its first result, and per call."""

import argparse
import statistics
import time
from pathlib import Path

import jax
import numpy as np

from exjax._support.progress import progress, waiting
from exjax.cli import arrays, common
from exjax.runtime.tuning.examples import made_up_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("inputs", type=Path, nargs="*", help="as for run; by default made up, at the smallest sizes")
    parser.add_argument("--runs", type=common.positive, default=20, help="how many calls to time (20)")
    parser.add_argument("--profile", action="store_true", help="also show the time by node and by module")
    parser.add_argument("--trace", type=Path, metavar="JSON", help="write a trace that Perfetto opens")
    common.add_compile_arguments(parser)


def main(args: argparse.Namespace) -> None:
    args.no_cache |= args.profile or bool(args.trace)  # a profile needs what tracing learns
    start = time.perf_counter()
    program = common.load(args)
    leaves = arrays.read_leaves(program, args.inputs) if args.inputs else made_up_inputs(program)
    keywords = arrays.as_keywords(program, leaves)
    run = common.compile(program, args)
    with waiting("Compiling"):
        jax.block_until_ready(run(**keywords))
    first = time.perf_counter() - start
    times = []
    for _ in progress(range(args.runs), "Timing"):
        run.reset()
        start = time.perf_counter()
        jax.block_until_ready(run(**keywords))
        times.append(1000 * (time.perf_counter() - start))
    common.print_table("Inputs", [(name, np.shape(leaf)) for name, leaf in zip(arrays.input_names(program), leaves)])
    rows = [
        ("first result", f"{first:.2f} s"),
        ("median", f"{statistics.median(times):.3f} ms"),
        ("fastest", f"{min(times):.3f} ms"),
    ]
    common.print_table(f"Time, over {args.runs} calls", rows)
    if args.profile or args.trace:
        from exjax.cli import profile

        profile.report(run, keywords, args.trace)
