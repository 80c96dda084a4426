"""A mode is a column of the results: one of the dtypes, or float32 `decomposed`, or the float32 `gradient`."""

from tests.conformance.store import CACHE, DTYPES, Case

MODES = (*DTYPES, "decomposed", "gradient")
ROOT = CACHE / "conformance"


def case_for(name, mode, root=ROOT):
    return Case(root, "decomposed" if mode == "decomposed" else "exported", mode if mode in DTYPES else "float32", name)


def recorded(mode):
    return [case_for(path.parent.name, mode) for path in sorted(case_for("", mode).folder.glob("*/case.json"))]


def has_checks(case, mode):
    return any(mode != "gradient" or sample["has_gradients"] for sample in case.info["samples"])


def counts(case):
    """Aliases, our own samples, and random or uninitialised results, are checked but are in no figure."""
    is_pytorchs = case.name == case.operator and not case.name.startswith("aten.")
    return is_pytorchs and any(not sample["undefined"] for sample in case.info["samples"])
