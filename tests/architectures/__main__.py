"""Tries the classes, keeps their results, and once all have one writes the tables of docs/architectures.md."""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.architectures.models import architectures
from tests.architectures.report import write_tables
from tests.architectures.trial import CRASHED, MATCH, STAGES, UNFINISHED, WRONG, Result, try_class
from tests.architectures.workers import run_trials
from tests.conftest import XLA_OPTIONS

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / ".cache/architectures" / transformers.__version__


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="classes or model types, such as LlamaForCausalLM or t5; default: all")
    parser.add_argument("--resume", action="store_true", help="skip the classes that have a result")
    parser.add_argument("--failures", action="store_true", help="skip the classes that matched")
    parser.add_argument("--until", choices=STAGES, default=STAGES[-1], help="stop each trial after this stage")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the results")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the traceback of each failure")
    options = parser.parse_args()
    known = {name for found in architectures().values() for name in (found.name, found.kind)}
    if unknown := set(options.names) - known:
        parser.error(f"transformers has no class that generates for {', '.join(sorted(unknown))}")
    return options


def prepare_process():
    flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in XLA_OPTIONS.items()]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    gc.set_threshold(50_000, 20, 100)
    gc.freeze()


def main():
    options, found = parse_arguments(), architectures()
    prepare_process()
    options.results.mkdir(parents=True, exist_ok=True)
    results = {path.stem: Result(**json.loads(path.read_text())) for path in options.results.glob("*.json")}

    def is_wanted(architecture):
        outcome = results.get(architecture.name, Result(UNFINISHED)).outcome
        is_skipped = (options.resume and outcome != UNFINISHED) or (options.failures and outcome == MATCH)
        return not is_skipped and (not options.names or {architecture.name, architecture.kind} & set(options.names))

    outcomes, trial = Counter(), partial(try_class, last_stage=options.until)
    with tempfile.TemporaryDirectory() as os.environ["EXJAX_CACHE_DIR"]:
        for architecture, result in run_trials(trial, filter(is_wanted, found.values()), options.jobs):
            results[architecture.name] = result
            (options.results / f"{architecture.name}.json").write_text(json.dumps(asdict(result)))
            outcomes[result.outcome] += 1
            summary = " ".join(result.message.split())[:200]
            print(
                f"{architecture.name} ({architecture.kind}): {result.outcome}, {result.seconds} s. {summary}",
                flush=True,
            )
            if options.verbose:
                print(result.trace, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    if all(name in results and results[name].outcome != UNFINISHED for name in found):
        write_tables(ROOT / "docs/architectures.md", list(found.values()), results)
    return 1 if outcomes[WRONG] or outcomes[CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
