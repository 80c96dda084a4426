"""The part of the suite that CI runs: few cases that together hold every kernel, and a seeded draw from each mode."""

import random
from pathlib import Path

from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema
from exjax_kernels.registry import default_registry
from tests.conformance.modes import MODES, has_checks, recorded
from tests.conformance.results import expected_status

LIST = Path(__file__).with_name("slice.txt")
DRAWN_PER_MODE = 8


def read_slice():
    """`(mode, name)` for each case."""
    return [tuple(line.split()) for line in LIST.read_text().splitlines() if not line.startswith("#")]


def write_slice():
    usable = {m: [c for c in recorded(m) if has_checks(c, m) and expected_status(c, m) == "passed"] for m in MODES}
    chosen = {(m, case.name) for m in MODES for case in random.Random(m).sample(usable[m], DRAWN_PER_MODE)}
    covered = set()
    for mode in ("float32", "int64", "float64", "decomposed"):  # the cheapest to record first
        holds = {case.name: functions_in(case) for case in usable[mode]}
        while holds[best := max(holds, key=lambda name: len(holds[name] - covered))] - covered:
            chosen.add((mode, best))
            covered |= holds[best]
    lines = ["# Written by `python -m tests.conformance slice`.", *map(" ".join, sorted(chosen))]
    LIST.write_text("\n".join(lines) + "\n")


def functions_of(op):
    """Overloads and aliases often share one function, and then one case serves them all."""
    return {kernel.fn for kernel in default_registry.kernels(op)}


def functions_in(case):
    ops = [op.removeprefix("_") for op in case.info["ops"]]  # the file says `_operator.ge`
    return {fn for op in ops for fn in functions_of(op) or functions_of(_functional(op))}


def _functional(op):
    schema = find_schema(op)
    functional = schema and functional_schema(schema)
    return functional.op if functional else op
