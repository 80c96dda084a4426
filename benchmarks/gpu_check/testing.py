"""The part that runs tests. tests/on_gpu.py chooses them."""

import importlib.util
import os
from collections import Counter

from benchmarks.gpu_check.processes import cores, run_until
from benchmarks.gpu_check.results import FAILED, NOT_REACHED, PASSED, SKIPPED
from benchmarks.report import markdown

TINY = ["tests/kernels/test_cache.py"]
# A result of its own, so that a run that never gets as far as its tests does not count as complete.
COLLECTING = "collecting the tests"
_SHOWN_FAILURES = 25


def run(args, results, scratch, deadline):
    done = results.having(PASSED, SKIPPED)
    done.pop(COLLECTING, None)
    results.keep(done)
    results.add(COLLECTING, NOT_REACHED)
    (scratch / "done.txt").write_text("\n".join(done))
    options = ["-p", "tests.without_torch", "--skip-missing", "-p", "tests.on_gpu", "-m", "", *["--slow"] * args.slow]
    options += ["-p", "tests.in_time", f"--results={results.path}", f"--done={scratch / 'done.txt'}"]
    options += ["-q", "--tb=short", "--show-capture=no", "-W", "ignore", "-p", "no:cacheprovider", "-p", "no:logging"]
    if importlib.util.find_spec("xdist"):
        # Each worker gets tests that are neighbours, and so share their exports.
        options += ["-p", "xdist", "-n", cores(), "--dist", "worksteal"]
    options += ["--continue-on-collection-errors", *(args.tests or TINY * args.tiny)]
    variables = {
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # Timing a dozen kernels for each product takes far longer than the test. The other parts do so.
        "XLA_FLAGS": f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}".strip(),
        # Or each worker would compile the same small functions.
        "JAX_COMPILATION_CACHE_DIR": str(scratch / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with (args.output / "tests.log").open("a" if args.resume else "w") as log:
        status = run_until(deadline, "pytest", options, log, variables)
    if status is not None and COLLECTING in results.having(NOT_REACHED):
        results.add(COLLECTING, FAILED, reason=f"pytest ended with status {status}; see {log.name}")


def report(results):
    tests = [result for name, result in results.items() if (name, result["status"]) != (COLLECTING, PASSED)]
    counts, statuses = Counter(test["status"] for test in tests), (PASSED, FAILED, NOT_REACHED, SKIPPED)
    row = ["", *(str(counts[status]) for status in statuses), "None fails, and all are reached"]
    skips = Counter(test["reason"] for test in tests if test["status"] == SKIPPED)
    failures = [f"- Failed: {test['name']}: {test['reason']}"[:200] for test in tests if test["status"] == FAILED]
    lines = [markdown(["Tests", *statuses, "Goal"], [row]), *failures[:_SHOWN_FAILURES]]
    lines += ["- More have failed; see tests.log"] * (len(failures) > _SHOWN_FAILURES)
    return "\n".join([*lines, *(f"- {count} skipped: {reason}"[:120] for reason, count in skips.most_common())])
