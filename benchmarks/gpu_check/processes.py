"""Processes that end by a deadline, with all that they have started."""

import contextlib
import os
import signal
import subprocess
import sys
import time


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def seconds_until(deadline):
    return max(deadline - time.time(), 0)


@contextlib.contextmanager
def started(module, arguments, log, variables, **pipes):
    command, streams = [sys.executable, "-m", module, *map(str, arguments)], {"stdout": log, "stderr": log} | pipes
    process = subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **streams)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_until(deadline, module, arguments, log, variables):
    """Its exit status, or None if it was cut off."""
    with started(module, arguments, log, variables) as process, contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(seconds_until(deadline))
