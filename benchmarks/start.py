"""One start, in a process of its own: `python -m benchmarks.start bare`, or `... cache|plain MODEL BATCH PRETRAINED`.

It prints its figures, and stays until its input ends.
"""

import json
import resource
import sys
import time

import numpy as np


def start(mode, argv):
    """A call, and the bytes of the weights."""
    if mode == "bare":
        import jax

        add = jax.jit(lambda x: x + 1)
        return lambda: np.asarray(add(np.ones(4, np.float32))), 0
    import exjax
    from benchmarks.prepare import Case

    case = Case.from_argv(*argv)
    run, inputs = (
        exjax.compile(exjax.load(case.path(".pt2")), **{"cache": True} if mode == "cache" else {}),
        case.inputs,
    )
    return lambda: np.asarray(run(*inputs)), sum(weight.nbytes for weight in run.program.weights.values())


def main(mode, *argv):
    call, weights = start(mode, argv)
    result = call()
    figures = {"ready": time.time(), "cpu": time.process_time(), "weights": weights}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    calls = []
    for _ in range(2):
        began, cpu = time.perf_counter(), time.process_time()
        call()
        calls.append((time.perf_counter() - began, time.process_time() - cpu))
    figures["call"], figures["call cpu"] = min(calls)
    if argv:
        from benchmarks.prepare import Case

        expected = np.load(Case.from_argv(*argv).path(".npy"))
        figures["error"] = float(abs(result - expected).max() / abs(expected).max())
    print(json.dumps(figures), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
