"""A mode is a row of the results: one of the dtypes, or another way to run the float32 samples."""

from tests.conformance.store import CACHE, DTYPES, Case

MODES = (*DTYPES, "decomposed", "weights", "constants", "gradient")
SAMPLES_DRAWN = 5
DRAWN_SAMPLES, EVERY_SAMPLE = CACHE / "conformance" / "drawn", CACHE / "conformance" / "every"
# Those of the drawn samples that `make test` runs.
ONE_OF_EACH_FORM = CACHE / "conformance" / "forms"
# With fewer tensors than this, a sample has no weight, and the float32 mode has already run it.
_LEAST_TENSORS = {"weights": 2, "constants": 1}


def case_for(name, mode, root=DRAWN_SAMPLES):
    return Case(root, "decomposed" if mode == "decomposed" else "exported", mode if mode in DTYPES else "float32", name)


def recorded(mode, root=DRAWN_SAMPLES):
    paths = sorted(case_for("", mode, root).folder.glob("*/case.json"))
    return [case_for(path.parent.name, mode, root) for path in paths]


def is_checked(sample, mode):
    return sample["has_gradients"] if mode == "gradient" else sample["inputs"] >= _LEAST_TENSORS.get(mode, 0)


def has_checks(case, mode):
    return any(is_checked(sample, mode) for sample in case.info["samples"])


def is_pytorchs(case):
    """Aliases and our own samples are checked, but are in no figure."""
    return case.name == case.operator and not case.name.startswith("aten.")
