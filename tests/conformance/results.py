"""The outcome of a check: how it is named, stored beside its case, and judged against the known failures."""

import hashlib
import json
import traceback
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.conformance.compare import MismatchError
from tests.conformance.modes import is_checked
from tests.conformance.store import REPOSITORY, write_json

STATUSES = ("passed", "refused", "wrong", "crashed")  # from best to worst
JAX_VERSION = version("jax")


class Result(NamedTuple):
    status: str  # the worst of the case's bundles
    detail: str
    passed: list  # the indices of the samples that passed
    kernels: list  # those that ran for them
    code: str  # the digest of the sources that gave this result


@cache
def code_digest():
    roots = [path.parent for path in REPOSITORY.glob("*/exjax*/")] + [REPOSITORY / "tests" / "conformance"]
    files = {path for root in roots for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    sources = sorted(path for path in files if path.name != "slice.txt")
    return hashlib.sha256(b"".join([version("jaxlib").encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]


def _result_path(case, mode):
    return case.folder / f"result.{mode}.jax-{JAX_VERSION}.json"


def stored_result(case, mode):
    path = _result_path(case, mode)
    return Result(*json.loads(path.read_text())) if path.exists() else None


def status_of(error):
    from exjax import ExjaxError  # recording and summaries do not import JAX

    if isinstance(error, MismatchError) or "its kernel gave" in str(error):
        return "wrong"
    # The evaluator wraps whatever a kernel raises, so only the first cause tells a refusal from an accident.
    while error.__cause__:
        error = error.__cause__
    return "refused" if isinstance(error, ExjaxError) else "crashed"


def bundles_of(case, mode):
    checked = {sample["index"] for sample in case.info["samples"] if is_checked(sample, mode)}
    return [bundle for bundle in case.info["bundles"] if checked.intersection(bundle)]


def run_and_store(check_bundle, case, mode, verbose=False):
    code, passed, kernels, outcomes = code_digest(), [], set(), [("passed", "")]
    for bundle in bundles_of(case, mode):
        try:
            kernels |= check_bundle(case, mode, bundle)
            passed += bundle
        except Exception as error:
            if verbose:
                traceback.print_exc()
            outcomes.append((status_of(error), str(error) or repr(error)))
    status, detail = max(outcomes, key=lambda outcome: STATUSES.index(outcome[0]))
    result = Result(status, " ".join(detail.split())[:400], passed, sorted(kernels), code)
    write_json(_result_path(case, mode), result)
    return result


@cache
def known_failures():
    """`(operator, modes, reason)` for each line of the list."""
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    rows = [line.split("|", 2) for line in lines if line.strip() and not line.startswith("#")]
    return [(name.strip(), modes.split(), reason.strip()) for name, modes, reason in rows]


def has_known_failure(case):
    return any(name == case.operator for name, _, _ in known_failures())


def expected_status(case, mode):
    for name, modes, reason in known_failures():
        if name == case.operator and {"*", mode}.intersection(modes):
            return "wrong" if reason.startswith("PyTorch errs:") else "refused"
    return "passed"


def complaint(case, mode, result):
    """Why this result fails the suite, in one line, or `None`."""
    if result.status == expected_status(case, mode):
        return None
    detail = "but it is listed in known_failures.txt" if result.status == "passed" else result.detail
    return f"{result.status:7} {case.name} [{mode}] {detail}"
