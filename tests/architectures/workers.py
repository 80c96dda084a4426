"""Trials in processes that may crash or hang. Each takes many classes, since the first export and compile are slow."""

import multiprocessing
import time
from multiprocessing.connection import wait

from tests.architectures.trial import CRASHED, Result

_SECONDS = 600  # for one class
_CLASSES = 40  # for one process, whose memory grows


class _Worker:
    def __init__(self, trial):
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(trial, other_end), daemon=True)
        self.process.start()
        other_end.close()
        self.count = 0

    def begin(self, architecture):
        self.architecture, self.deadline = architecture, time.monotonic() + _SECONDS
        self.count += 1
        self.pipe.send(architecture)

    def result(self):
        """`None` while it is at work."""
        if not self.pipe.poll():
            is_late = time.monotonic() > self.deadline
            return Result(CRASHED, f"no result after {_SECONDS} seconds") if is_late else None
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            return Result(CRASHED, f"the process ended with code {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join()


def _serve(trial, pipe):
    while True:
        pipe.send(trial(pipe.recv()))


def run_trials(trial, architectures, jobs):
    """Yields each class with its result. This process must not have started JAX, which does not survive a fork."""
    waiting, busy, idle = list(architectures), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(trial))
                busy[-1].begin(waiting.pop(0))
            wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if result := worker.result():
                    busy.remove(worker)
                    if result.outcome == CRASHED or worker.count == _CLASSES:
                        worker.stop()
                    else:
                        idle.append(worker)
                    yield worker.architecture, result
    finally:
        for worker in [*busy, *idle]:
            worker.stop()
