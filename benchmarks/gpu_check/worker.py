"""One engine on one case, in a process of its own. It answers each line that it reads with a line of JSON."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

OURS, PEER = "exjax", "torch"
ROUND_SECONDS, ROUND_CALLS = 0.2, 2


@dataclass(frozen=True)
class Engine:
    """`seconds` times one call. The peer has a `judge`, which says if an engine's answer is right, and how close."""

    seconds: Callable[[], float]
    answer: np.ndarray
    judge: Callable[[str, np.ndarray], tuple[bool, str]] | None = None
    figures: Callable[[], dict] = dict


def seconds_of(call, *args):
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def one_round(engine):
    engine.seconds()  # the device has been idle, or has run another engine
    times, end = [], time.time() + ROUND_SECONDS
    while time.time() < end or len(times) < ROUND_CALLS:
        times.append(engine.seconds())
    return times


def main(part, case, name, scratch):
    # Engines print as they like, so replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    began, answers = time.time(), Path(scratch, "answers", case)
    engine = importlib.import_module(part).start(case, name, Path(scratch))
    answers.mkdir(parents=True, exist_ok=True)
    np.save(answers / name, engine.answer)
    print(f"{case}: {name} is ready after {time.time() - began:.0f} s", file=sys.stderr, flush=True)
    requests = {
        "ready": lambda: True,
        "time": lambda: one_round(engine),
        "figures": engine.figures,
        "judge": lambda: {path.stem: engine.judge(path.stem, np.load(path)) for path in answers.iterdir()},
    }
    for line in sys.stdin:
        print(json.dumps(requests[line.strip()]()), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
