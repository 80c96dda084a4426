"""Time a model: to its first result, and per call."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exjax._support.progress import progress, waiting
from exjax.cli import arrays, common
from exjax.runtime.calling.structure import Binder
from exjax.runtime.loaded import LoadedProgram
from exjax.runtime.tuning.examples import made_up_inputs
from exjax_ir.program import Program

# The loaded program, the call to time, what comes before each call, and a description of the inputs.
_Subject = tuple[LoadedProgram, Callable[[], Any], Callable[[], None], list[tuple[str, Any]]]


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
    wants_method = args.inputs or args.method or args.tune
    subject = _token if "generation.json" in program.attachments and not wants_method else _call
    loaded, call, reset, inputs = subject(program, args)
    with waiting("Compiling"):
        jax.block_until_ready(call())
    first = time.perf_counter() - start
    times = []
    for _ in progress(range(args.runs), "Timing"):
        reset()
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(1000 * (time.perf_counter() - start))
    common.print_table("Inputs", inputs)
    rows = [
        ("first result", f"{first:.2f} s"),
        ("median", f"{statistics.median(times):.3f} ms"),
        ("fastest", f"{min(times):.3f} ms"),
    ]
    common.print_table(f"Time, over {args.runs} calls", rows)
    if args.profile or args.trace:
        from exjax.cli import profile

        reset()
        profile.report(loaded, call, args.trace)


def _call(program: Program, args: argparse.Namespace) -> _Subject:
    leaves = arrays.read_leaves(program, args.inputs) if args.inputs else made_up_inputs(program)
    keywords = arrays.as_keywords(program, leaves)
    run = common.compile(program, args)
    shapes = [(name, np.shape(leaf)) for name, leaf in zip(arrays.input_names(program), Binder(program)((), keywords))]
    return run._loaded, lambda: run(**keywords), run.reset, shapes


def _token(program: Program, args: argparse.Namespace) -> _Subject:
    """A generator's step for one token, in the middle of its cache."""
    from exjax.generation.model import Model
    from exjax.generation.steps import Numbers

    model = Model(program, **common.compile_options(args))
    position = model.max_length // 2
    cache = model.zeros(1, model.capacity(position + 1, model.source_length))

    def step() -> jax.Array:
        nonlocal cache
        outputs, cache = model.step(np.zeros((1, 1), np.int32), Numbers(position, model.source_length, 0), cache)
        return outputs.best

    return model.loaded, step, lambda: None, [("one token", f"at position {position} of {model.max_length}")]
