"""The tiny forms, and the runner of `make architectures`."""

import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.architectures.configs import WINDOW, tiny_config
from tests.architectures.models import Architecture
from tests.architectures.report import MARK, write_tables
from tests.architectures.trial import MATCH, REFUSED, Result


def test_a_tiny_config_keeps_each_kind_of_layer():
    config = tiny_config(transformers.Gemma3TextConfig)
    assert config.layer_types == ["sliding_attention", "full_attention"]
    assert (config.num_hidden_layers, config.sliding_window) == (2, WINDOW)


def test_the_page_lists_every_class(tmp_path):
    groups = {"A": "causal", "B": "causal", "C": "seq2seq", "D": "speech"}
    results = dict.fromkeys(groups, Result(MATCH)) | {"B": Result(REFUSED, "B reads a | b\nmore")}
    (page := tmp_path / "page.md").write_text(f"# Kept\n{MARK}\nstale")
    write_tables(page, [Architecture(name, name, group) for name, group in groups.items()], results)
    text = page.read_text()
    assert text.startswith("# Kept\n") and "stale" not in text
    assert "| Causal | 2 | 1 (50%) | 1 | 0 | 0 | 0 |" in text and "| `B` | It reads a \\| b |" in text


FAULTS = """
import os, time
from tests.architectures import workers
from tests.architectures.trial import Result

workers._SECONDS = 3
steps = {"dies": lambda: os._exit(7), "hangs": lambda: time.sleep(600), "works": lambda: Result("match")}
for name, result in workers.run_trials(lambda name: steps[name](), steps, jobs=1):
    print(name, result.outcome, result.message)
"""


@pytest.mark.slow
def test_the_runner_survives_a_crash_and_a_hang():
    lines = subprocess.check_output([sys.executable, "-c", FAULTS], cwd=Path(__file__).parents[2], text=True)
    assert lines.splitlines() == [
        "dies crashed the process ended with code 7",
        "hangs crashed no result after 3 seconds",
        "works match ",
    ]
