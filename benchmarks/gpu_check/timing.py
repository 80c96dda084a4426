"""Runs a part that times engines. They compile side by side, and are then timed one at a time, in interleaved rounds.

Such a part is a module with `cases(args)`, `start(case, engine, scratch)` and `report(results)`. Its `ENGINES` has
each engine's share of the device's memory, or 0 for what it asks for. With `CHECKPOINTS`, a case names a checkpoint.
"""

import contextlib
import json
import select
import statistics
import subprocess

from benchmarks.gpu_check.processes import cores, run_until, seconds_until, started
from benchmarks.gpu_check.results import FAILED, NOT_REACHED, PASSED
from benchmarks.gpu_check.worker import PEER

ROUNDS = 3
_SECONDS_TO_TIME = 25  # kept back from compiling, so that the engines that are ready get their figures


class NoReplyError(Exception):
    """Its arguments are the status and the reason."""


def ask(worker, request, deadline):
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(f"{request}\n".encode())
    if not select.select([worker.stdout], [], [], seconds_until(deadline))[0]:
        raise NoReplyError(NOT_REACHED, "there was no time for it")
    if not (reply := worker.stdout.readline()):
        raise NoReplyError(FAILED, "its process ended; see timings.log")
    return json.loads(reply)


def run(part, args, results, scratch, deadline):
    done = results.having(PASSED)
    waiting = [case for case in part.cases(args) if case not in done]
    for case in waiting:
        results.add(case, NOT_REACHED, reason="there was no time for it")
    count = max(cores() // len(part.ENGINES), 1)
    with (args.output / "timings.log").open("a") as log:
        while waiting and seconds_until(deadline - _SECONDS_TO_TIME):
            cases, waiting = waiting[:count], waiting[count:]
            for case in cases if part.CHECKPOINTS else ():
                if run_until(deadline, "benchmarks.checkpoints", [case, "--folder", scratch], log, {}):
                    results.add(case, FAILED, reason="its checkpoint was not written; see timings.log")
                    return
            _run_together(part, cases, results, scratch, log, deadline)


def _run_together(part, cases, results, scratch, log, deadline):
    threads = str(max(cores() // (len(cases) * len(part.ENGINES)), 1))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}

    def start(case, engine):
        variables = {"OMP_NUM_THREADS": threads, "TORCHINDUCTOR_COMPILE_THREADS": str(max(cores() // len(cases), 1))}
        if share := part.ENGINES[engine]:  # JAX's pool would grow by doubling, and leave the others too little
            variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": str(share)}
        return started("benchmarks.gpu_check.worker", [part.__name__, case, engine, scratch], log, variables, **pipes)

    with contextlib.ExitStack() as stack:
        trials = {
            case: Trial({name: stack.enter_context(start(case, name)) for name in part.ENGINES}) for case in cases
        }
        for trial in trials.values():
            trial.ask("ready", deadline - _SECONDS_TO_TIME)
        for case, trial in trials.items():
            results.add(case, **trial.measure(deadline))


class Trial:
    """A case's workers. One that does not reply is left out from then on."""

    def __init__(self, workers):
        self.workers, self.faults = workers, {}

    def ask(self, request, deadline, only=None):
        replies = {}
        for name, worker in self.workers.items():
            if name not in self.faults and only in (None, name):
                try:
                    replies[name] = ask(worker, request, deadline)
                except NoReplyError as error:
                    self.faults[name] = error.args
                    worker.kill()
        return replies

    def measure(self, deadline):
        """An engine's figures count only if the peer finds its answer right."""
        rounds = [self.ask("time", deadline) for _ in range(ROUNDS)]
        figures = self.ask("figures", deadline)
        verdicts = self.ask("judge", deadline, only=PEER).get(PEER, {})
        engines = {}
        for name in figures.keys() & verdicts.keys():
            is_right, closeness = verdicts[name]
            if is_right:
                median = statistics.median(seconds for times in rounds for seconds in times[name])
                engines[name] = {"ms": 1000 * median, "closeness": closeness, **figures[name]}
            else:
                self.faults[name] = FAILED, f"its answer is wrong: {closeness}"
        statuses = {status for status, _ in self.faults.values()}
        status = FAILED if FAILED in statuses else NOT_REACHED if statuses else PASSED
        reason = "; ".join(f"{name}: {reason}" for name, (_, reason) in self.faults.items())
        return {"status": status, "engines": engines, "reason": reason}
