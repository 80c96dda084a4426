"""Which models run in which mode, and their recordings."""

import hashlib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conformance.modes import case_for, recorded
from tests.conformance.store import CACHE

MODES = ("float32", "decomposed", "bfloat16", "float16")
IN_HALF_PRECISION = ("resnet", "vit", "bert", "gpt2", "llama", "whisper")
# Each kind of architecture, and each mode. The other cases are slow tests.
QUICK = {
    "float32": "resnet vit convnext unet video yolos bert gpt2 llama t5 mixtral whisper lstm gru",
    "decomposed": "resnet llama",
    "bfloat16": "llama",
    "float16": "resnet",
}
_CAN_RECORD = find_spec("torch") is not None


def _root():
    """Named after all that a recording depends on, so that none is ever out of date. Without torch, the latest."""
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("models.py", "record.py"))
    folder = CACHE / "zoo" / hashlib.sha256(sources).hexdigest()[:8]
    if _CAN_RECORD:
        return folder / f"torch-{version('torch')}-transformers-{version('transformers')}"
    return max(folder.glob("torch-*"), key=lambda path: path.stat().st_mtime, default=folder)


ROOT = _root()


def names(mode):
    if mode.endswith("16"):
        return IN_HALF_PRECISION
    if not _CAN_RECORD:
        return tuple(case.name for case in recorded(mode, ROOT))
    from tests.zoo.models import MODELS

    return tuple(MODELS)


def speed_marks(name, mode="float32"):
    return [] if name in QUICK[mode].split() else [pytest.mark.slow]


def recording(name, mode="float32"):
    """The model's case, whose `program` is a `.pt2` file. Only the first call imports torch and exports."""
    case = case_for(name, mode, ROOT)
    if not case.is_recorded:
        from tests.zoo.record import record

        record(case)
    return case
