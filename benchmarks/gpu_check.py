"""Run the quick tests on this machine's GPU, and time the benchmark's models beside PyTorch, in under 8 minutes.

It needs no network: the weights are random. A test or a peer that lacks a package is skipped, and so is what time does
not allow.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import models, report
from benchmarks.__main__ import environment, start_worker, time_workers
from benchmarks.prepare import Case

PEERS = ("eager", "torch.compile")
ROUNDS = 2
# As shares of the whole time: when the last test starts, when tests are cut off, and when engines must be ready.
LAST_TEST, TESTS_END, ENGINES_READY = 0.56, 0.66, 0.86
SECONDS_FOR_A_MODEL = 6
# These test the CPU's own kernels, and damaged files.
NOT_FOR_A_GPU = ("tests/native", "tests/fuzz")
DESCRIBE = "import jax; print(f'JAX {jax.__version__} on {jax.default_backend()}: {jax.devices()[0].device_kind}')"


def stop(process, how=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, how)


def run_until(deadline, command, log):
    """The command's status. Past the deadline it is interrupted, so that it can still report, and then killed."""
    variables = os.environ | {"OMP_NUM_THREADS": "2"}  # there is about one such process to a core
    process = subprocess.Popen(
        [sys.executable, *command], stdout=log, stderr=log, env=variables, start_new_session=True
    )
    try:
        for how, seconds in [(signal.SIGINT, deadline - time.time()), (signal.SIGKILL, 10)]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(max(seconds, 0))
            stop(process, how)
        return process.wait()
    finally:
        stop(process)


def run_tests(at, first, processes, path):
    options = ["-p", "tests.without_torch", "--skip-missing", "-p", "tests.in_time", f"--last-start={at(LAST_TEST)}"]
    options += ["-q", "-rs", "--tb=short", "--show-capture=no", "-W", "ignore", "-p", "no:cacheprovider"]
    options += [f"--first={text}" for text in first]
    options += [f"--ignore={folder}" for folder in NOT_FOR_A_GPU]
    options += ["-n", str(processes), "--maxschedchunk=2"] * bool(importlib.util.find_spec("xdist"))
    with path.open("w") as log:
        return run_until(at(TESTS_END), ["-m", "pytest", "--continue-on-collection-errors", *options], log)


class Timing:
    """One model. Its peers start while the tests run; exjax starts after them, since XLA times its GPU kernels."""

    def __init__(self, name, caches, log):
        self.case, self.caches, self.log, self.workers = Case(name, pretrained=False), f"{caches}/{name}", log, {}

    def prepare(self, deadline):
        if missing := [suffix for suffix in (".state", ".npy", ".pt2") if not self.case.path(suffix).exists()]:
            run_until(deadline, ["-m", "benchmarks.prepare", *self.case.argv, *missing], self.log)
        self.start(*PEERS)

    def start(self, *engines):
        for name in engines if self.case.path(".pt2").exists() else ():
            variables = environment(name, self.caches, None) | {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
            self.workers[name] = start_worker(name, self.case, sys.executable, variables, self.log)

    def wait(self, deadline):
        """Returns why an engine has no figures, by its name."""
        skipped = {name: f"the model was not built; see {self.log.name}" for name in ["exjax"] if not self.workers}
        for name, worker in list(self.workers.items()):
            in_time = select.select([worker.stdout], [], [], max(deadline - time.time(), 0))[0]
            if not (in_time and worker.stdout.readline()):
                skipped[name] = f"it failed to start; see {self.log.name}" if in_time else "it was not ready in time"
                self.workers.pop(name).kill()
        return {name: {"skipped": reason} for name, reason in skipped.items()}


def available_models():
    if not importlib.util.find_spec("torch"):
        print("the timings are skipped: torch is not installed, and the models are built with it")
        return []
    if not importlib.util.find_spec("transformers"):
        print("only the U-Net is timed: transformers is not installed")
    return [
        m for m in models.MODELS if not models.CATALOGUE[m].architecture or importlib.util.find_spec("transformers")
    ]


def main():
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--seconds", type=float, default=450, help="the time for the whole check")
    parser.add_argument("--output", type=Path, default=models.CACHE.parent / "gpu-check", help="the folder for logs")
    parser.add_argument("--first", nargs="+", default=["tests/devices"], help="parts of the ids of tests to run first")
    parser.add_argument("--only-tests", action="store_true", help="time no model, and give the tests all the time")
    args, began = parser.parse_args(), time.time()
    args.output.mkdir(parents=True, exist_ok=True)
    # Many processes share the device, and JAX would give three quarters of its memory to the first.
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    if subprocess.run([sys.executable, "-c", DESCRIBE]).returncode:
        sys.exit(f"{sys.executable} cannot start JAX; name another interpreter, as in: make gpu-check PYTHON=python3")

    def at(share):
        return began + share * args.seconds * (0.96 / TESTS_END if args.only_tests else 1)

    cores, waiting, results = os.cpu_count(), [] if args.only_tests else available_models(), {}
    with tempfile.TemporaryDirectory() as caches, (args.output / "timings.txt").open("w") as log:
        with ThreadPoolExecutor(cores + 1) as pool:
            tests = pool.submit(run_tests, at, args.first, max(cores - 2, 2), args.output / "tests.txt")
            while waiting and time.time() < at(TESTS_END + 0.05):
                count = max(cores // 2, 1)
                timings, waiting = [Timing(name, caches, log) for name in waiting[:count]], waiting[count:]
                list(pool.map(lambda timing: timing.prepare(at(TESTS_END + 0.05)), timings))
                tests.result()
                for timing in timings:
                    timing.start("exjax")
                deadline = min(at(ENGINES_READY), at(1) - SECONDS_FOR_A_MODEL * len(timings))
                skipped = [timing.wait(deadline) for timing in timings]
                for timing, reasons in zip(timings, skipped):
                    results[timing.case.name] = reasons | time_workers(timing.case, timing.workers, ROUNDS)
        lines = (args.output / "tests.txt").read_text().splitlines() or [""]
    failures = [line[:160] for line in lines if line.startswith("FAILED")]
    outcome = lines[-1] if " in " in lines[-1] else f"the tests were cut off, after {len(failures)} failures"
    print(*failures[:30], outcome, f"the tests' whole log is {args.output / 'tests.txt'}\n", sep="\n")
    (args.output / "timings.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results), *(f"{name} is skipped: there was no time for it" for name in waiting), sep="\n")
    print(f"{time.time() - began:.0f} s in all")
    sys.exit(bool(tests.result()) or any("ms" not in result["exjax"] for result in results.values()))


if __name__ == "__main__":
    main()
