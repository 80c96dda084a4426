import json
import subprocess
import sys
from pathlib import Path

import pytest

RECORDING = Path(__file__).parents[2] / ".cache/extras/recording"


@pytest.mark.parametrize(("form", "options"), [("chat", []), ("raw", ["--raw"])])
def test_the_command_gives_transformers_answer(form, options):
    answers = json.loads((RECORDING / "answers.json").read_text())
    command = [Path(sys.executable).with_name("exjax"), "generate", RECORDING / "chat.exjax", answers["question"]]
    printed = subprocess.check_output([*command, "-n", str(answers["count"]), *options], encoding="utf-8")
    assert printed == answers[form] + "\n"
