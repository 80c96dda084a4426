"""What a service sees: the first and the cached start, their memory, and texts of every length."""

import argparse
import compileall
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import models, report
from benchmarks.prepare import Case, prepare
from benchmarks.worker import MAX_ERROR

SOURCE_FOLDERS = ("src", "ir", "kernels_jax")
ALLOWANCE = 60e6
TEXTS, SHORTEST, LONGEST = 500, 5, 256


def python_path(checkout):
    return os.pathsep.join(str(checkout.resolve() / folder) for folder in SOURCE_FOLDERS)


def write_bytecode(baseline):
    """As pip has for JAX and the peers. Where Python may not, a checkout would be compiled again at every start."""
    for checkout in filter(None, [Path(__file__).parent.parent, baseline]):
        for folder in SOURCE_FOLDERS:
            compileall.compile_dir(checkout / folder, quiet=1)


@contextlib.contextmanager
def started(*argv, **variables):
    """The figures of a process, which stays for the block."""
    command, began = [sys.executable, "-m", "benchmarks.start", *argv], time.time()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
    ) as process:
        figures = json.loads(process.stdout.readline())
        if not figures.get("error", 0) <= MAX_ERROR:
            sys.exit(f"the result of {' '.join(argv)} is wrong, by {figures['error']:.1e}")
        yield figures | {"seconds": figures["ready"] - began, "pid": process.pid}


def once(*argv, **variables):
    with started(*argv, **variables) as figures:
        return figures


def shared_part(pid):
    """How much of what the process holds of the cache's files is in pages that another has too."""
    with contextlib.suppress(OSError, ZeroDivisionError):
        mappings = re.findall(r"\.program\n(.*?)VmFlags", Path(f"/proc/{pid}/smaps").read_text(), re.DOTALL)
        kilobytes = re.findall(r"(Rss|Shared)\w*: +(\d+)", "".join(mappings))
        shared, held = (sum(int(size) for name, size in kilobytes if name == kind) for kind in ("Shared", "Rss"))
        return shared / held
    return None


def one_round(case, baseline):
    with tempfile.TemporaryDirectory() as cache:
        found = {"bare": once("bare"), "first": once("plain", *case.argv)}
        if baseline:
            found["baseline"] = once("plain", *case.argv, PYTHONPATH=python_path(baseline))
        with started("cache", *case.argv, EXJAX_CACHE_DIR=cache) as found["filling"]:  # noqa: SIM117
            with started("cache", *case.argv, EXJAX_CACHE_DIR=cache) as found["cached"]:
                found["cached"]["shared"] = shared_part(found["filling"]["pid"])
    return found


def start_figures(case, baseline, rounds, clock):
    """From each kind of start's quickest round."""
    seconds, call = ("cpu", "call cpu") if clock == "cpu" else ("seconds", "call")
    every = [one_round(case, baseline) for _ in range(rounds)]
    best = {kind: min((found[kind] for found in every), key=lambda figures: figures[seconds]) for kind in every[0]}
    bare, cached, before = best["bare"], best["cached"], best.get("baseline", {}).get(seconds)

    def memory(kind):
        return (best[kind]["peak"] - bare["peak"]) / (cached["weights"] + ALLOWANCE)

    return {
        "A bare process, s": bare[seconds],
        "A first start, s": best["first"][seconds],
        "A cached start, s": cached[seconds],
        "A cached start, less one call, over a bare process": (cached[seconds] - cached[call]) / bare[seconds],
        "A first start, over the baseline's": before and best["first"][seconds] / before,
        "One that fills the cache, over the same": before and best["filling"][seconds] / before,
        "Peak memory, cached, less a bare process's, over the weights and 60 MB": memory("cached"),
        "The same, in a first start": memory("first"),
        "Part of the weights' pages that two processes share": cached["shared"],
    }


def starts(cases, baseline, rounds=1, clock="wall"):
    write_bytecode(baseline)
    results = {
        c.name: start_figures(c, baseline, rounds, clock) for c in tqdm(cases, "Starting", leave=False, disable=None)
    }
    rows = {title: [figures[title] for figures in results.values()] for title in next(iter(results.values()))}
    cells = [
        [title, *(f"{value:.2f}" for value in (*row, statistics.geometric_mean(row)))]
        for title, row in rows.items()
        if all(row)
    ]
    print(report.markdown([f"Starts, by the {clock} clock", *results, "geometric mean"], cells), flush=True)


def texts(pretrained=True, clock="wall"):
    """Each text goes to both engines in turn, in blocks, so that their threads do not meet."""
    import jax
    import onnxruntime

    import exjax

    case, now = Case("minilm", pretrained=pretrained), time.process_time if clock == "cpu" else time.perf_counter
    prepare(case, [suffix for suffix in (".dynamic.pt2", ".dynamic.onnx") if not case.path(suffix).exists()])
    settings = onnxruntime.SessionOptions()
    if clock == "cpu":  # which would count the time that its threads spend waiting for work
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(case.path(".dynamic.onnx"), settings, providers=["CPUExecutionProvider"])
    run = exjax.compile(exjax.load(case.path(".dynamic.pt2")), pad={"x": 0, "mask": 0}, device="cpu")
    began = now()
    run.warm_up()
    warm_up, events = now() - began, []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    engines = {
        "exjax": lambda x, mask: np.asarray(run(x, mask)),
        "onnxruntime": lambda x, mask: session.run(None, {"x": x, "mask": mask})[0],
    }
    random = np.random.default_rng(0)
    inputs = [
        (random.integers(1000, 20000, (1, n)), np.ones((1, n), np.int64))
        for n in random.integers(SHORTEST, LONGEST + 1, TEXTS)
    ]
    seconds, error = dict.fromkeys(engines, 0.0), 0
    for first in tqdm(range(0, TEXTS, 25), "Texts", leave=False, disable=None):
        results = []
        for name, call in engines.items():
            time.sleep(0.15)
            began = now()
            results.append([call(*text) for text in inputs[first : first + 25]])
            seconds[name] += now() - began
        error = max(error, *(abs(ours - theirs).max() / abs(theirs).max() for ours, theirs in zip(*results)))
    if not error <= MAX_ERROR:
        sys.exit(f"a padded text's result is wrong, by {error:.1e}")
    compilations = sum(event.endswith("backend_compile_duration") for event in events)
    print(
        f"MiniLM on {TEXTS} texts of {SHORTEST} to {LONGEST} tokens: {seconds['exjax']:.1f} s, ONNX Runtime "
        f"{seconds['onnxruntime']:.1f} s, ratio {seconds['exjax'] / seconds['onnxruntime']:.2f}, error {error:.0e}, "
        f"{compilations} compilations after a warm-up of {warm_up:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", choices=["starts", "texts"])
    parser.add_argument("--models", nargs="+", choices=models.CATALOGUE, default=models.MODELS)
    parser.add_argument("--baseline", type=Path, help="another checkout of exjax, whose first start is compared")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a machine that is busy")
    args = parser.parse_args()
    if args.only != "texts":
        cases = [Case(name) for name in args.models]
        for case in cases:
            wanted = [".state"] * models.is_random(case.name, True) + [".npy", ".pt2"]
            if missing := [suffix for suffix in wanted if not case.path(suffix).exists()]:
                subprocess.run([sys.executable, "-m", "benchmarks.prepare", *case.argv, *missing], check=True)
        starts(cases, args.baseline, args.rounds, args.clock)
    if args.only != "starts":
        texts(clock=args.clock)


if __name__ == "__main__":
    main()
