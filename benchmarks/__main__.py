"""Time exjax and its peers on the same models, in interleaved rounds."""

import argparse
import hashlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tqdm import tqdm

from benchmarks import models, report, serving
from benchmarks.engines import BASELINE, ENGINES
from benchmarks.prepare import Case

OUTPUT = models.CACHE.parent / "benchmark"
SETTLE_SECONDS = 0.15  # thread pools spin for a while after their last call


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--models", nargs="+", choices=ENGINES["exjax"].models, default=[*models.MODELS, models.DECODER]
    )
    chosen.add_argument("--others", action="store_const", dest="models", const=models.OTHERS, help="the other models")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--offline", action="store_true", default=os.environ.get("HF_HUB_OFFLINE") == "1")
    parser.add_argument("--torchax-python", help="another interpreter for torchax, such as one with an older torch")
    parser.add_argument("--baseline", type=Path, help="another checkout of exjax, to compare this one with")
    parser.add_argument("--output", type=Path, default=OUTPUT, help="the folder for the results, the chart and the log")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "src/exjax").is_dir():
        parser.error(f"{args.baseline} is not a checkout of exjax")
    args.engines = [name for name in args.engines if name != BASELINE] + [BASELINE] * bool(args.baseline)
    return args


def prepare(case, suffixes, log):
    """Write the files that are missing. One that cannot be written stops only the engines that need it."""
    for suffix in suffixes:
        if not case.path(suffix).exists():
            subprocess.run([sys.executable, "-m", "benchmarks.prepare", *case.argv, suffix], stdout=log, stderr=log)


def environment(name, caches, baseline):
    """An engine's process starts with empty caches, in the folder `caches`."""
    cache = Path(caches, name)
    variables = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/xla",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
        "EXJAX_CACHE_DIR": str(cache),
        "HF_HUB_OFFLINE": "1",  # so that no peer waits for the network
    }
    if flags := ENGINES[name].xla_flags:
        variables["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    if name == BASELINE:
        variables["PYTHONPATH"] = serving.python_path(baseline)
    return variables


def start_worker(name, case, python, variables, log):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
    return subprocess.Popen([python, "-m", "benchmarks.worker", name, *case.argv], env=variables, **pipes)


def time_workers(case, workers, rounds):
    """The figures of workers that are ready, by engine. This ends them."""
    results, times = {}, {name: [] for name in workers}
    for _ in tqdm(range(rounds), f"{case.name}: timing", leave=False, disable=None):
        for name, worker in workers.items():
            time.sleep(SETTLE_SECONDS)
            print(file=worker.stdin)
            times[name] += json.loads(worker.stdout.readline())["times"]
    for name, worker in workers.items():
        end = json.loads(worker.communicate()[0])
        calls = models.NEW_TOKENS if case.name == models.DECODER else 1
        results[name] = {**end, "ms": 1000 * statistics.median(times[name]) / calls}
        if not end["right"]:
            results[name] = {"skipped": f"its result is wrong: {end['closeness']}"}
    return results


def measure(case, interpreters, args, log):
    """Results by engine: its figures, or why it has none."""
    results, workers = {}, {}
    with tempfile.TemporaryDirectory() as caches:
        for name in tqdm(interpreters, f"{case.name}: starting", leave=False, disable=None):
            for path in filter(Path.exists, map(case.path, ENGINES[name].files)):
                with path.open("rb") as file:  # or the first engine to read a file would wait for the disk
                    hashlib.file_digest(file, "sha1")
            start = time.time()
            worker = start_worker(name, case, interpreters[name], environment(name, caches, args.baseline), log)
            if reply := worker.stdout.readline():
                workers[name], results[name] = worker, {"first": json.loads(reply)["ready"] - start}
            else:
                results[name] = {"skipped": f"it failed to start; see {log.name}"}
        for name, result in time_workers(case, workers, args.rounds).items():
            results[name] = result if "skipped" in result else results[name] | result
    return results


def main():
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    serving.write_bytecode(args.baseline)
    interpreters = {}
    for name in args.engines:
        if name == "torchax" and args.torchax_python:
            interpreters[name] = args.torchax_python
        elif missing := [module for module in ENGINES[name].modules if not importlib.util.find_spec(module)]:
            print(f"{name} is skipped: {missing[0]} is not installed")
        else:
            interpreters[name] = sys.executable
    with (args.output / "log.txt").open("w") as log:
        for batch in args.batch:
            results = {}
            for model in args.models:
                case = Case(model, batch, not args.offline)
                if model == models.DECODER and (args.offline or batch > 1):
                    print(f"{model} is skipped: it runs at batch 1, with its pretrained weights")
                    continue
                prepare(case, [".state"] * models.is_random(model, case.pretrained) + [".npy"], log)
                if not case.path(".npy").exists():
                    sys.exit(f"cannot build {model}; see {log.name}. Without a network, use --offline")
                chosen = {name: python for name, python in interpreters.items() if model in ENGINES[name].models}
                files = dict.fromkeys(suffix for name in chosen for suffix in ENGINES[name].files)
                prepare(case, [".exjax"] if model == models.DECODER else files, log)
                results[model] = measure(case, chosen, args, log)
                (args.output / f"batch{batch}.json").write_text(json.dumps(results, indent=1))
            if results:
                print(f"\n## Batch {batch}{', random weights' * args.offline}\n\n{report.tables(results)}", flush=True)
                report.draw(results, batch, args.output / f"batch{batch}.png")
    if 1 in args.batch and "exjax" in args.engines:
        print("\n## Serving\n", flush=True)
        if cases := [Case(model, 1, not args.offline) for model in args.models if model != models.DECODER]:
            serving.starts(cases, args.baseline)
        if "minilm" in args.models and "onnxruntime" in interpreters:
            serving.texts(not args.offline)


if __name__ == "__main__":
    main()
