"""The figures, as a Markdown table, from whatever results are stored."""

import re
from collections import Counter

from tests.conformance.modes import MODES, counts, has_checks, recorded
from tests.conformance.results import code_digest, stored_result
from tests.conformance.store import REPOSITORY
from tests.conformance.tolerances import allowances

STATUSES = ("passed", "refused", "wrong", "crashed", "not run")


def summary(modes):
    rows = [("Mode", "Samples", "Operators", *map(str.capitalize, STATUSES), "Share passed", "Without allowances")]
    rows.append(("---",) * len(rows[0]))
    stale = 0
    for mode in modes:
        cases = [case for case in recorded(mode) if counts(case) and has_checks(case, mode)]
        if mode == "gradient":
            cases = [case for case in cases if _status(case, "float32") == "passed"]
        tally = Counter(_status(case, mode) for case in cases)
        samples = [sample for case in cases for sample in case.info["samples"] if not sample["undefined"]]
        counted = sum(mode != "gradient" or sample["has_gradients"] for sample in samples)
        strict = sum(_status(case, mode) == "passed" and not allowances(case, mode) for case in cases)
        shares = [f"{passed / max(len(cases), 1):.1%}" for passed in (tally["passed"], strict)]
        rows.append((mode, counted, len(cases), *(tally[status] for status in STATUSES), *shares))
        stale += sum(bool(r := stored_result(case, mode)) and r.code != code_digest() for case in cases)
    table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
    return f"{table}\n\n{stale} of these results are older than the code." if stale else table


def update_docs():
    page = REPOSITORY / "docs" / "conformance.md"
    figures = re.compile(r"^\| Mode \| Samples .*?(?=\n\n#)", re.DOTALL | re.MULTILINE)
    page.write_text(figures.sub(summary(MODES), page.read_text()))


def _status(case, mode):
    result = stored_result(case, mode)
    return result.status if result else "not run"


def left_out(cases):
    """One line for each sample that is in no figure, with the reason."""
    for case in cases:
        undefined = {sample["index"]: sample["undefined"] for sample in case.info["samples"] if sample["undefined"]}
        for index, reason in (case.info["left_out"] | undefined).items():
            yield f"{case.name} [{case.form} {case.dtype}] sample {index}: {reason}"
