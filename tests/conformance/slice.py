"""The part of the suite that CI runs: a cover of the kernel functions, layers with weights, and a seeded draw."""

import random
import re
from pathlib import Path

from tests.conformance.kernels_run import functions_of
from tests.conformance.modes import DRAWN_SAMPLES, MODES, ONE_OF_EACH_FORM, case_for, has_checks, recorded
from tests.conformance.results import expected_status, stored_result

LIST = Path(__file__).with_name("slice.txt")
DRAWN_PER_MODE = 8
LAYERS = re.compile(
    r"matmul|addmm|aten._convolution.default|nn.functional.conv2d.as.conv2d"
    r"|nn.functional.(linear|conv(_transpose)?.d|(batch|layer|group|rms)_norm|scaled_dot_product_attention)"
)


def read_slice():
    """`(mode, name)` for each case."""
    return [tuple(line.split()) for line in LIST.read_text().splitlines() if not line.startswith("#")]


def recording(mode, name, root):
    case = case_for(name, mode, root)
    if not case.is_recorded:
        from tests.conformance.record import record

        record(case)
    return case


def recording_in_slice(mode, name):
    """A layer's shapes choose its native kernel, so where it has weights, all the drawn samples run."""
    return recording(mode, name, DRAWN_SAMPLES if mode == "weights" else ONE_OF_EACH_FORM)


def write_slice():
    usable = {m: [c for c in recorded(m) if has_checks(c, m) and expected_status(c, m) == "passed"] for m in MODES}
    chosen = {(m, case.name) for m in MODES for case in random.Random(m).sample(usable[m], DRAWN_PER_MODE)}
    chosen |= {("weights", name) for name in _functions_run(usable["weights"], "weights") if LAYERS.fullmatch(name)}
    runs = {mode: _functions_run(usable[mode], mode) for mode in MODES}
    covered = {function for mode, name in chosen if mode == "weights" for function in runs[mode].get(name, ())}
    for mode in ("float32", "weights", "int64", "float64", "decomposed"):  # the cheapest to record first
        gives = runs[mode]
        while gives and gives[best := max(gives, key=lambda name: len(gives[name] - covered))] - covered:
            chosen.add((mode, best))
            covered |= gives[best]
    lines = ["# Written by `python -m tests.conformance slice`.", *map(" ".join, sorted(chosen))]
    LIST.write_text("\n".join(lines) + "\n")


def _functions_run(cases, mode):
    """For each case that passed its last check, the functions that the check called."""
    results = {case.name: stored_result(case, mode) for case in cases}
    return {name: functions_of(r.kernels) for name, r in results.items() if r and r.status == "passed"}
