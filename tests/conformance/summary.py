"""The figures, as Markdown tables, from whatever results are stored."""

import re
import textwrap
from collections import Counter
from importlib.metadata import version

from tests.conformance.modes import DRAWN_SAMPLES, MODES, is_checked, is_pytorchs, recorded
from tests.conformance.results import JAX_VERSION, STATUSES, code_digest, stored_result
from tests.conformance.store import DTYPES, REPOSITORY
from tests.conformance.tolerances import allowances

OUTCOMES = (*STATUSES, "not run")


def summary(modes, root):
    cases = {mode: _cases(mode, root) for mode in modes}
    tables = [_table([row(mode, cases[mode]) for mode in modes]) for row in (_operator_row, _sample_row)]
    results = [stored_result(case, mode) for mode in modes for case in cases[mode] if _compared(case, mode)]
    stale = sum(result.code != code_digest() for result in results if result)
    return "\n\n".join(tables + [f"{stale} of these results are older than the code."] * bool(stale))


def _cases(mode, root):
    """Every entry of `op_db` that the mode applies to, even if none of its samples could be recorded."""
    cases = filter(is_pytorchs, recorded(mode, root))
    if mode == "gradient":
        return [case for case in cases if case.info["is_differentiable"]]
    return list(cases)


def _compared(case, mode):
    """The indices of the samples whose values are compared."""
    return {s["index"] for s in case.info["samples"] if is_checked(s, mode) and not s["undefined"]}


def _outcome(case, mode):
    result = stored_result(case, mode)
    return result.status if result else "not run"


def _operator_count(cases):
    return len({case.info["base"] for case in cases})


def _operator_row(mode, cases):
    entries = [case for case in cases if _compared(case, mode)]
    tally = Counter(_outcome(case, mode) for case in entries)
    strict = sum(_outcome(case, mode) == "passed" and not allowances(case, mode) for case in entries)
    return {
        "Mode": mode,
        "Operators": _operator_count(entries),
        "Entries": len(entries),
        **{outcome.capitalize(): tally[outcome] for outcome in OUTCOMES},
        "Share passed": _share(tally["passed"], len(entries)),
        "Without allowances": _share(strict, len(entries)),
        "Entries not compared": len(cases) - len(entries),
    }


def _sample_row(mode, cases):
    samples = [sample for case in cases for sample in case.info["samples"]]
    available = sum(case.info["available"] for case in cases)
    taken = len(samples) + sum(len(case.info["left_out"]) for case in cases)
    undefined = sum(bool(sample["undefined"]) for sample in samples)
    compared = sum(len(_compared(case, mode)) for case in cases)
    unchecked = len(samples) - undefined - compared
    results = [(case, result) for case in cases if (result := stored_result(case, mode))]
    return {
        "Mode": mode,
        "Samples in `op_db`": available,
        "Taken": taken,
        "Share taken": _share(taken, available),
        "Not recorded": taken - len(samples) + (unchecked if mode == "gradient" else 0),
        "Random": undefined,
        "No weight": 0 if mode == "gradient" else unchecked,
        "Compared": compared,
        "Passed": sum(len(_compared(case, mode).intersection(result.passed)) for case, result in results),
    }


def _share(part, whole):
    return f"{part / max(whole, 1):.1%}"


def _table(rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def update_docs(root):
    """Rewrite what the README and docs/conformance.md hold between the marks `<!-- conformance -->`."""
    versions = f"With torch {version('torch').partition('+')[0]} and JAX {JAX_VERSION}, on an x86-64 CPU."
    _rewrite(REPOSITORY / "docs" / "conformance.md", f"{versions}\n\n{summary(MODES, root)}")
    _rewrite(REPOSITORY / "README.md", _headline(root))


def _headline(root):
    rows = {mode: _operator_row(mode, _cases(mode, root)) for mode in (*DTYPES, "gradient")}
    counts = {mode: row["Operators"] for mode, row in rows.items()}
    others = ", ".join(f"{counts[dtype]} in {dtype}" for dtype in sorted(DTYPES[1:], key=counts.get, reverse=True))
    share = _sample_row("float32", _cases("float32", root))["Share taken"]
    drawn = f" Up to five samples of each are drawn, {share} of all in float32." if root == DRAWN_SAMPLES else ""
    return textwrap.fill(
        f"Its answers are checked against PyTorch's own tests of {counts['float32']} operators in float32, {others} "
        f"and {counts['gradient']} in gradients.{drawn} They are also checked on 40 architectures "
        "([results](docs/conformance.md)).",
        width=120,
    )


def _rewrite(page, text):
    before, _, after = re.split(r"<!-- /?conformance -->", page.read_text("utf-8"))
    page.write_text(f"{before}<!-- conformance -->\n{text}\n<!-- /conformance -->{after}", "utf-8")


def left_out(cases):
    """One line for each sample whose values are not compared, and for each missing gradient, with the reason."""
    for case in cases:
        reasons = list(case.info["left_out"].items())
        for sample in case.info["samples"]:
            missing = [f"no gradient for input {i}: {why}" for i, why in sample["missing_gradients"].items()]
            if sample["undefined"]:
                missing = [sample["undefined"]]
            elif case.info["is_differentiable"] and not (missing or sample["has_gradients"]):
                missing = ["no gradient: it has no float input"]
            reasons += [(sample["index"], reason) for reason in missing]
        for index, reason in reasons:
            yield f"{case.name} [{case.form} {case.dtype}] sample {index}: {reason}"
