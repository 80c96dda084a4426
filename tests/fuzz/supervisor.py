"""Runs workers over a range of cases, and starts a new one after each that dies."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

# JAX keeps what it has compiled, so a worker that lived on would fill its cap with that.
CASES_PER_WORKER = 2500
ROOT = Path(__file__).parents[2]


def fuzz(reader, folder, start, stop):
    """Yields (number, outcome, detail) for each case. The outcome is refused, ran, repeated or fault."""
    while start < stop:
        end = min(start + CASES_PER_WORKER, stop)
        command = [sys.executable, "-m", "tests.fuzz.worker", reader, str(folder), str(start), str(end)]
        # Optimizing the machine code would take most of the time, and no damage reaches that far.
        flags = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
        with (
            (folder / "stderr").open("w") as log,
            subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log) as worker,
        ):
            if not worker.stdout.readline():
                raise RuntimeError(f"a sound {reader} file does not run:\n{(folder / 'stderr').read_text()}")
            for line in worker.stdout:
                yield start, *json.loads(line)
                start += 1
        if start < end:
            hung = -worker.returncode in (signal.SIGPROF, signal.SIGALRM)
            last_words = (folder / "stderr").read_text(errors="replace").partition("*** Check failure")[0][-300:]
            yield start, "fault", "hang" if hung else f"crash with status {worker.returncode}: {last_words!a}"
            start += 1
