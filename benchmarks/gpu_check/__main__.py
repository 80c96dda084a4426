"""Run the tests whose outcome depends on the device, and time exjax beside PyTorch, on this machine's GPU.

It stops in time, and fails if anything has failed or was not reached. `--resume` goes on from there.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.gpu_check import generation, inference, testing, timing, training
from benchmarks.gpu_check.processes import seconds_until
from benchmarks.gpu_check.results import FAILED, NOT_REACHED, Results


@dataclass(frozen=True)
class Part:
    """After another part, it begins only with `least_seconds` left, since a start that is cut off is lost."""

    run: Callable
    report: Callable
    packages: tuple[str, ...]
    least_seconds: int


PARTS = {
    "tests": Part(testing.run, testing.report, ("pytest",), 120),
    "models": Part(partial(timing.run, inference), inference.report, (), 200),
    "training": Part(partial(timing.run, training), training.report, ("optax", "safetensors"), 200),
    "generation": Part(partial(timing.run, generation), generation.report, ("safetensors",), 360),
}
PACKAGES = ("jax", "flatbuffers", "llvmlite", "scipy", "tqdm", "xxhash", "torch", "transformers")
DESCRIBE = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
REQUIRE_CUDA = "import sys, torch; sys.exit(not torch.cuda.is_available())"
SHARED_MEMORY, SCRATCH_BYTES = Path("/dev/shm"), 20e9


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=570, help="when it stops")
    parser.add_argument("--resume", action="store_true", help="keep what has passed, and run only the rest")
    parser.add_argument("--output", type=Path, help="the folder for the results and logs; by default .cache/gpu-check")
    parser.add_argument("--tests", nargs="+", metavar="PATH", help="only the tests in these files or folders")
    parser.add_argument("--slow", action="store_true", help="all slow tests too, and not only those of tests/devices")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, help="only these of the eight")
    parser.add_argument("--tiny", action="store_true", help="try out the check itself at a tiny size, also on a CPU")
    args = parser.parse_args()
    args.output = (args.output or models.CACHE.parent / f"gpu-check{'-tiny' * args.tiny}").resolve()
    return args


def describe_machine(args):
    """Ends the run if the machine cannot do it."""
    needed = dict.fromkeys([*PACKAGES, *(package for name in args.parts for package in PARTS[name].packages)])
    if missing := [package for package in needed if not importlib.util.find_spec(package)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; install that, or name another: make gpu-check PYTHON=…")
    found = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True).stdout
    platform, _, device = found.strip().partition(" ")
    if not platform:
        sys.exit(f"{sys.executable} cannot start JAX; name another interpreter, as in: make gpu-check PYTHON=python3")
    if platform != "gpu" and not args.tiny:
        sys.exit("JAX finds no GPU. To try out the check itself on a CPU: make gpu-check ARGS=--tiny")
    is_timed = platform == "gpu" and args.parts != ["tests"]
    if is_timed and subprocess.run([sys.executable, "-c", REQUIRE_CUDA]).returncode:
        sys.exit("torch finds no GPU, so it cannot be the peer; install its CUDA build, or give --parts tests")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers"))
    return f"{device}, {versions}" + ". These are tiny sizes, to which the goals do not apply" * args.tiny


def scratch_folder():
    """In memory if there is room, since a checkpoint has up to 16 GB."""
    has_room = os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free > SCRATCH_BYTES
    return tempfile.TemporaryDirectory(dir=SHARED_MEMORY if has_room else None, ignore_cleanup_errors=True)


def is_complete(results):
    return bool(results.read()) and not results.having(FAILED, NOT_REACHED)


def write_report(args, machine, results):
    """Of every part that has results, also from an earlier run."""
    sections = [PARTS[name].report(found).strip() for name in PARTS if (found := results[name].read())]
    text = "\n\n".join([machine, *sections]) + "\n"
    (args.output / "report.md").write_text(text)
    return text


def main():
    args, began = parse_arguments(), time.time()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which ends the workers too
    # Many processes share the device, and JAX would give three quarters of its memory to the first.
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    machine, deadline = describe_machine(args), began + args.seconds
    args.output.mkdir(parents=True, exist_ok=True)
    results = {name: Results(args.output / f"{name}.jsonl") for name in PARTS}
    for name in args.parts:
        results[name].keep(results[name].read() if args.resume else {})
    # A part with only failures left goes last, so that it does not take the time of one that was never reached.
    waiting = [name for name in args.parts if not is_complete(results[name])]
    waiting.sort(key=lambda name: bool(results[name].read()) and not results[name].having(NOT_REACHED))
    for name in waiting:
        if name == waiting[0] or seconds_until(deadline) >= PARTS[name].least_seconds:
            print(f"{name}, from {time.time() - began:.0f} s on", flush=True)
            with scratch_folder() as scratch:
                PARTS[name].run(args, results[name], Path(scratch), deadline)
            write_report(args, machine, results)
    print(f"\n{write_report(args, machine, results)}\n{time.time() - began:.0f} s in all; see {args.output}")
    if left := [name for name in args.parts if not is_complete(results[name])]:
        sys.exit(f"Failed or not reached: {', '.join(left)}. To go on, give the same arguments and --resume")


if __name__ == "__main__":
    main()
