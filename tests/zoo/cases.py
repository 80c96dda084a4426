"""Which models run in which mode, and their recordings."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from tests.conformance.modes import case_for
from tests.conformance.store import CACHE

MODES = ("float32", "decomposed", "bfloat16", "float16")
IN_HALF_PRECISION = ("resnet", "vit", "bert", "gpt2", "llama", "whisper")

# Named after all that a recording depends on, so that none is ever out of date.
_SOURCES = "".join(Path(__file__).with_name(name).read_text() for name in ("models.py", "record.py"))
ROOT = CACHE / "zoo" / hashlib.sha256(f"{_SOURCES}{version('torch')}{version('transformers')}".encode()).hexdigest()[:8]


def names(mode):
    from tests.zoo.models import MODELS

    return IN_HALF_PRECISION if mode.endswith("16") else tuple(MODELS)


def recording(name, mode="float32"):
    """The model's case, whose `program` is a `.pt2` file. Only the first call imports torch and exports."""
    case = case_for(name, mode, ROOT)
    if not case.is_recorded:
        from tests.zoo.record import record

        record(case)
    return case
