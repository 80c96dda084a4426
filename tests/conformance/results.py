"""The outcome of a check: how it is named, stored beside its case, and judged against the known failures."""

import hashlib
import json
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.conformance.compare import MismatchError
from tests.conformance.store import REPOSITORY, write_json


class Result(NamedTuple):
    status: str  # passed, refused, wrong or crashed
    detail: str = ""
    code: str = ""  # the digest of the sources that gave this result


@cache
def code_digest():
    roots = ("src", "ir", "kernels_jax", "tests/conformance", "tests/zoo")
    sources = sorted(path for root in roots for path in (REPOSITORY / root).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def stored_result(case, mode):
    path = case.folder / f"result.{mode}.json"
    return Result(*json.loads(path.read_text())) if path.exists() else None


def _status_of(error):
    from exjax import ExjaxError  # recording and summaries need no JAX

    if isinstance(error, MismatchError) or "its kernel gave" in str(error):
        return "wrong"
    # The evaluator wraps whatever a kernel raises, so only the first cause tells a refusal from an accident.
    while error.__cause__:
        error = error.__cause__
    return "refused" if isinstance(error, ExjaxError) else "crashed"


def run_and_store(check, case, mode, verbose=False):
    code, status, detail = code_digest(), "passed", ""
    try:
        check(case, mode)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        status, detail = _status_of(error), str(error) or repr(error)
    result = Result(status, " ".join(detail.split())[:400], code)
    write_json(case.folder / f"result.{mode}.json", result)
    return result


@cache
def known_failures():
    """`(operator, modes, reason)` for each line of the list."""
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    rows = [line.split("|", 2) for line in lines if line.strip() and not line.startswith("#")]
    return [(name.strip(), modes.split(), reason.strip()) for name, modes, reason in rows]


def expected_status(case, mode):
    wanted = {"*", mode, "float32"} if mode == "gradient" else {"*", mode}
    for name, modes, reason in known_failures():
        if name == case.operator and wanted.intersection(modes):
            return "wrong" if reason.startswith("PyTorch errs:") else "refused"
    return "passed"


def complaint(case, mode, result):
    """Why this result fails the suite, in one line, or `None`."""
    if result.status == expected_status(case, mode):
        return None
    detail = "but it is listed in known_failures.txt" if result.status == "passed" else result.detail
    return f"{result.status:7} {case.name} [{mode}] {detail}"
