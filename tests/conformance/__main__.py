"""Record PyTorch's operator tests, and check exjax against them. See docs/conformance.md."""

import argparse
import re
import subprocess
import sys
import zlib

from tests.conformance.modes import DRAWN_SAMPLES, EVERY_SAMPLE, MODES, case_for, has_checks, recorded
from tests.conformance.results import code_digest, complaint, run_and_store, stored_result
from tests.conformance.store import CACHE
from tests.conformance.summary import left_out, summary, update_docs

CHECKS_BETWEEN_CLEARING_CACHES = 100


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("names", nargs="*", help="OpInfo names, or regular expressions that match them whole")
    parser.add_argument("--mode", "--dtype", dest="modes", type=_modes, default=MODES, help=",".join(MODES))
    parser.add_argument("--every-sample", action="store_true", help="not only the few that are drawn for each case")
    parser.add_argument("--uses", action="append", help="only cases that hold this op: aten.add, or aten.add.Tensor")
    parser.add_argument("--failed", action="store_true", help="only what failed last time")
    parser.add_argument("--again", action="store_true", help="also what is up to date")
    parser.add_argument("--shard", default="0/1", help="K/N: only the K-th of N parts, from 0")
    parser.add_argument("--jobs", type=int, default=2, help="how many shards `all` runs at once")
    parser.add_argument("--verbose", "-v", action="store_true", help="print tracebacks")
    options = parser.parse_intermixed_args()
    options.root = EVERY_SAMPLE if options.every_sample else DRAWN_SAMPLES
    return options


def _modes(text):
    if unknown := set(text.split(",")) - set(MODES):
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not one of {', '.join(MODES)}")
    return text.split(",")


def is_selected(name, options):
    shard, shards = map(int, options.shard.split("/"))
    is_named = not options.names or any(re.fullmatch(pattern, name) for pattern in options.names)
    return is_named and zlib.crc32(name.encode()) % shards == shard


def selected_cases(mode, options):
    def uses(case):
        return any(re.fullmatch(rf"({wanted})(\.\w+)?", op) for wanted in options.uses for op in case.info["ops"])

    cases = recorded(mode, options.root)
    return [case for case in cases if is_selected(case.name, options) and (not options.uses or uses(case))]


def record_command(options):
    from tests.conformance.exporting import prepare_process
    from tests.conformance.record import OPERATORS, is_supported, needs_recording, record

    prepare_process()
    names = [name for name in OPERATORS if is_selected(name, options)]
    cases = [case_for(name, mode, options.root) for mode in options.modes for name in names]
    for case in dict.fromkeys(cases):
        if is_supported(case) and (options.again or needs_recording(case)):
            record(case)


def check_command(options):
    import jax

    from tests.conformance.check import check_bundle

    # XLA's compiler takes two thirds of the time, and many programs recur, between modes and between runs.
    jax.config.update("jax_compilation_cache_dir", str(CACHE / "conformance" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jobs = [(case, mode) for mode in options.modes for case in selected_cases(mode, options) if has_checks(case, mode)]
    if options.failed:
        jobs = [job for job in jobs if stored_result(*job) and complaint(*job, stored_result(*job))]
    failures = 0
    for number, (case, mode) in enumerate(jobs, 1):
        result = stored_result(case, mode)
        if options.again or options.verbose or not result or result.code != code_digest():
            result = run_and_store(check_bundle, case, mode, options.verbose)
        if line := complaint(case, mode, result):
            failures += 1
            print(line, flush=True)
        if number % CHECKS_BETWEEN_CLEARING_CACHES == 0:
            jax.clear_caches()
    print(f"{failures} of {len(jobs)} cases fail")
    return failures > 0 or not (jobs or options.failed)


def summary_command(options):
    print(summary(options.modes, options.root))


def failures_command(options):
    for mode in options.modes:
        for case in selected_cases(mode, options):
            if (result := stored_result(case, mode)) and (line := complaint(case, mode, result)):
                print(line)


def left_out_command(options):
    cases = [case for mode in options.modes for case in selected_cases(mode, options)]
    print(*left_out(dict.fromkeys(cases)), sep="\n")


def slice_command(options):
    from tests.conformance.slice import write_slice

    write_slice()


def all_command(options):
    def fails_in_shards(stage):
        command = [sys.executable, "-m", "tests.conformance", stage, *options.names, "--mode", ",".join(options.modes)]
        command += ["--again"] * options.again + ["--every-sample"] * options.every_sample
        shards = [subprocess.Popen([*command, "--shard", f"{k}/{options.jobs}"]) for k in range(options.jobs)]
        return sum(shard.wait() != 0 for shard in shards) > 0

    failed = fails_in_shards("record") or fails_in_shards("check")
    summary_command(options)
    return failed


COMMANDS = {
    "all": all_command,
    "record": record_command,
    "check": check_command,
    "summary": summary_command,
    "failures": failures_command,
    "left-out": left_out_command,
    "slice": slice_command,
    "docs": lambda options: update_docs(options.root),
}

if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(int(bool(COMMANDS[arguments.command](arguments))))
