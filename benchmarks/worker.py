"""One engine on one model, in a process of its own. It times a round of calls for each line that it reads."""

import json
import os
import resource
import sys
import time

import numpy as np

from benchmarks import models
from benchmarks.engines import ENGINES
from benchmarks.prepare import Case

ROUND_SECONDS, ROUND_CALLS = 0.4, 2
MAX_ERROR, MIN_COSINE = 1e-4, 0.9


def agreement(case, engine, result):
    """Whether the result counts, and how close it is to eager PyTorch's."""
    expected = np.load(case.path(".npy"))
    if case.name == models.DECODER:
        same = int((result == expected).cumprod().sum())
        return same == len(expected) or (not engine.exact and same > 0), f"first {same} tokens equal"
    if engine.exact:
        error = abs(result - expected).max() / abs(expected).max()
        return bool(error <= MAX_ERROR), f"error {error:.1e}"
    cosine = np.vdot(result, expected) / np.linalg.norm(result) / np.linalg.norm(expected)
    return bool(cosine >= MIN_COSINE), f"cosine {cosine:.4f}"


def main(engine, case):
    # Engines print as they like, so replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    call, inputs = engine.start(case), case.inputs
    result = call(*inputs)
    print(json.dumps({"ready": time.time()}), file=replies)
    for _ in sys.stdin:
        call(*inputs)  # the other engines have had the caches
        times = []
        while sum(times) < ROUND_SECONDS or len(times) < ROUND_CALLS:
            start = time.perf_counter()
            call(*inputs)
            times.append(time.perf_counter() - start)
        print(json.dumps({"times": times}), file=replies)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    right, closeness = agreement(case, engine, result)
    print(json.dumps({"peak": peak, "right": right, "closeness": closeness}), file=replies)


if __name__ == "__main__":
    main(ENGINES[sys.argv[1]], Case.from_argv(*sys.argv[2:]))
